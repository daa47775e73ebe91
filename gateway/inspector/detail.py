"""One request as the page shows it. Times within it are seconds since it was received."""

from collections import Counter

from msgspec.structs import asdict

from tokenbus.gateway.inspector.listing import state_of
from tokenbus.gateway.inspector.prompts import size_of, turns_of
from tokenbus.infra.bus import SAMPLED, TEXT
from tokenbus.infra.diagnostics.history import History, Output, outputs, tokens_of
from tokenbus.schemas.control import Claim
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.pooling import EmbeddingReqInput
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import TokenizedGenerateReqInput

MAX_SHOWN = 16
"""Of its prompts, of its samples, and of the requests that share its label."""


def detail_of(history: History, namesakes: list[RequestRecord], now: float) -> dict[str, object]:
    record, stored, timeline = history.record, history.prompts, history.timeline(now)
    failure = record.outcome and record.outcome.failure
    pooled = stored is not None and isinstance(stored.request, EmbeddingReqInput)
    rids = [] if pooled or record.accepted_time is None else record.sample_ids()
    texts, start = outputs(history.logs[TEXT.name]), timeline.received_time
    return {
        "id": history.response_id,
        "model": history.model,
        "state": state_of(record),
        "failure": failure and failure.message,
        "caveats": _caveats(history),
        "namesakes": [
            {"id": one.response_id, "received": one.received_time} for one in namesakes[-MAX_SHOWN:]
        ],
        "received": record.received_time,
        "queue_time": timeline.queue_time,
        "time_to_first_token": timeline.time_to_first_token,
        "latency": timeline.e2e_latency,
        "slices": [
            {"stage": one.stage, "start": one.start - start, "end": one.end - start}
            for one in timeline.slices
        ],
        "seed": str(record.seed),  # JavaScript's numbers would round it.
        "thinking_budget": _budget(history),
        "num_prompts": record.num_prompts,
        "prompt_tokens": stored and size_of(stored),
        "prompts": [turns_of(prompt) for prompt in stored.request.prompts[:MAX_SHOWN]] if stored else [],
        "num_samples": len(rids),
        "samples": [_sample(history, rid, texts[rid], start) for rid in rids[:MAX_SHOWN]],
    }


def _sample(history: History, rid: str, output: Output, start: float) -> dict[str, object]:
    tokens = tokens_of(history, rid, output)
    sent = Counter(token.attempt for token in tokens)
    return {
        "tokens": [asdict(token) | {"after": max(token.time - start, 0)} for token in tokens],
        "attempts": [
            {"executor": entry.message.executor, "tokens": sent[entry.position]}
            for entry in history.logs[SAMPLED.name]
            if isinstance(entry.message, Claim) and rid in entry.message.rids
        ],
        "finish": output.finish,
    }


def _budget(history: History) -> int | None:
    """As the tokenizer resolved it, for the first prompt."""
    job = history.prompts and history.prompts.jobs[0]
    if not isinstance(job, TokenizedGenerateReqInput) or job.thinking is None:
        return None
    return -1 if job.thinking.budget == INT32_MAX else job.thinking.budget


def _caveats(history: History) -> list[str]:
    caveats, record = [], history.record
    if history.discarded:
        logs = ", ".join(history.discarded)
        caveats.append(f"Part of this request has expired from the logs ({logs}), so this is incomplete.")
    if len(record.sample_ids()) > MAX_SHOWN:
        caveats.append(f"Only the first {MAX_SHOWN} prompts and outputs are shown. tokenbus trace has all.")
    return caveats
