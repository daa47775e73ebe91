"""Words for what a trace shows besides tokens: claims, orders, and what a row carries now and then."""

from tokenbus.cli.debug.escape import json_line
from tokenbus.infra.diagnostics.history import Entry, Row
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import AbortReq, Claim, EndThinkingReq, HolderNote
from tokenbus.schemas.outputs import Finish
from tokenbus.schemas.pooling import BatchEmbeddingOutput

NOTES = {
    "released": "the executor gave the job back",
    "alone": "the executor runs it alone, as it is suspected of crashes",
    "survived": "it ran alone without a crash",
}


def event_of(entry: Entry) -> tuple[int | str, str, str]:
    """The attempt that it is about, a word for it, and the rest."""
    match message := entry.message:
        case Claim():
            return (
                entry.position,
                "claim",
                f"by {message.executor}{'' if message.optimistic else ', resuming'}",
            )
        case HolderNote():
            return message.attempt, "note", NOTES[message.event]
        case AbortReq():
            return (
                "",
                "abort",
                _failure(message.failure) if message.failure else "asked for, or the client left",
            )
        case EndThinkingReq():
            return "", "order", "end thinking"
        case BatchEmbeddingOutput():
            return "", "vectors", f"{sum(map(len, message.vectors)) // 4} numbers"
    return "", "", type(message).__name__


def remarks_on(row: Row) -> list[str]:
    extras, remarks = row.extras, []
    if stats := extras.stats:
        remarks.append(f"{stats.cached_tokens} cached tokens, {stats.preemptions} preemptions")
    if extras.prompt_logprobs:
        remarks.append(f"{len(extras.prompt_logprobs)} prompt logprobs from position {extras.prompt_offset}")
    if extras.close_thinking_at is not None:
        remarks.append("end_thinking takes effect")
    if extras.failure is not None:
        remarks.append(_failure(extras.failure))
    if extras.finish is not None:
        remarks.append(_finish(extras.finish, row.reasoning_tokens))
    return remarks


def _finish(finish: Finish, reasoning_tokens: int | None) -> str:
    words = [f"finish: {finish.reason}"]
    if finish.matched is not None:
        words.append(f"matched {json_line(finish.matched)}")
    if reasoning_tokens:
        words.append(f"{reasoning_tokens} reasoning tokens")
    if finish.reasoning_end is not None:
        words.append(f"reasoning end: {finish.reasoning_end}")
    if finish.failure is not None:
        words.append(_failure(finish.failure))
    return ", ".join(words)


def _failure(failure: Failure) -> str:
    return f"{failure.status} {failure.message}"
