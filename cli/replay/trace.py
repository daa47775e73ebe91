"""A request's trace: what was asked, where its time went, and each sample's rows at each boundary."""

from collections.abc import Iterator

import msgspec
from rich.text import Text

from tokenbus.cli.debug.escape import json_line
from tokenbus.cli.debug.images import without_image_bytes
from tokenbus.cli.debug.output import counted, plain, print_json, terminal
from tokenbus.cli.replay.lookup import local_time, status_of
from tokenbus.cli.replay.rows import Ledger
from tokenbus.infra.diagnostics.history import History
from tokenbus.schemas.images import named_texts
from tokenbus.schemas.pooling import InputGroup, TextPair, TokenizedEmbeddingReqInput
from tokenbus.schemas.requests import ChatPrompt, EmbedsPrompt, TextPrompt, TokenPrompt, images_of
from tokenbus.schemas.timeline import Timeline

BAR = 48
PROMPT_CHARACTERS = 300
"""Of a prompt's end. --json has all of it."""
INPUTS = 8
"""Shown of a group that is embedded together."""


def show_trace(history: History, *, every_row: bool, as_json: bool) -> None:
    timeline, ledger = history.timeline(history.read_time), Ledger(history)
    if as_json:
        print_json(_document(history, timeline, ledger))
        return
    lines = [*_heading(history, timeline), Text(), *_waterfall(timeline)]
    if any(history.logs.values()):
        for index, rid in enumerate(history.record.sample_ids()):
            lines += [Text(), plain(f"sample {index}", "bold"), *ledger.lines(rid, timeline, every_row)]
    console = terminal()
    for line in lines:
        console.print(line, soft_wrap=True)


def _document(history: History, timeline: Timeline, ledger: Ledger) -> dict[str, object]:
    samples = [
        {
            "index": index,
            "rid": rid,
            "reasoning": "".join(row.reasoning for row in ledger.sent[rid].rows),
            "text": "".join(row.text for row in ledger.sent[rid].rows),
            "finish": ledger.sent[rid].finish,
            "tokens": ledger.tokens(rid),
        }
        for index, rid in enumerate(history.record.sample_ids())
    ]
    figures = {"queue_time": timeline.queue_time, "time_to_first_token": timeline.time_to_first_token}
    return {
        "id": history.response_id,
        "status": status_of(history.record),
        "timeline": msgspec.structs.asdict(timeline) | figures | {"e2e_latency": timeline.e2e_latency},
        "samples": samples,
        **msgspec.structs.asdict(history),
        "prompts": without_image_bytes(history.prompts),
    }


def _heading(history: History, timeline: Timeline) -> Iterator[Text]:
    record, prompts = history.record, history.prompts
    yield plain(f"{history.response_id}  {status_of(record)}  {history.model}", "bold")
    facts = f"seed {record.seed}, priority {record.priority}, {record.lifetime}, partition {record.partition}"
    yield plain(f"received {local_time(record.received_time)}, {facts}")
    if record.outcome is not None and (failure := record.outcome.failure) is not None:
        yield plain(f"{failure.status}: {failure.message}", "red")
    if record.outcome is None and timeline.finished_time is not None:
        yield plain(
            "Its output has ended, but no gateway has recorded that. Its own may have died.", "yellow"
        )
    for log in history.discarded:
        yield plain(f"The {log} log has discarded some or all of this request's rows.", "yellow")
    if prompts is not None:
        for index, (prompt, job) in enumerate(zip(prompts.request.prompts, prompts.jobs, strict=False)):
            count = job.num_tokens if isinstance(job, TokenizedEmbeddingReqInput) else len(job.input_ids)
            yield from _prompt_lines(f"prompt {index}, {counted(count, 'token')}", prompt)
            yield from (plain(f"  {image.name}") for image in images_of(prompt))
    elif status_of(record) != "refused":
        yield plain("The prompts log does not have this request's prompt.", "yellow")


def _prompt_lines(label: str, prompt: object) -> Iterator[Text]:
    if isinstance(prompt, TextPrompt | TokenPrompt) and prompt.history:
        label += f", {len(prompt.history)} of them from earlier turns"
    if not isinstance(prompt, InputGroup):
        yield plain(f"{label}: {_ending(prompt)}")
        return
    yield plain(f"{label}, {counted(len(prompt.inputs), 'input')}:")
    yield from (plain(f"  {_ending(one)}") for one in prompt.inputs[:INPUTS])
    if len(prompt.inputs) > INPUTS:
        yield plain(f"  and {len(prompt.inputs) - INPUTS} more")


def _ending(prompt: object) -> str:
    if isinstance(prompt, TextPair):
        return f"query {_ending(prompt.query)}, document {_ending(prompt.document)}"
    text = _text_of(prompt)
    return "..." * (len(text) > PROMPT_CHARACTERS) + json_line(text[-PROMPT_CHARACTERS:])


def _text_of(prompt: object) -> str:
    match prompt:
        case ChatPrompt():
            texts = zip(prompt.messages, named_texts(prompt.messages, prompt.images), strict=True)
            return "\n".join(f"{turn.get('role')}: {text}" for turn, text in texts)
        case TextPrompt():
            return prompt.text
        case TokenPrompt():
            return " ".join(map(str, prompt.token_ids))
        case EmbedsPrompt():
            return f"vectors of {prompt.width} numbers"
        case str():
            return prompt
        case list():
            return " ".join(map(str, prompt))
    return ""


def _waterfall(timeline: Timeline) -> Iterator[Text]:
    start = timeline.received_time
    span = max((one.end - start for one in timeline.slices), default=0.0) or 1.0
    for one in timeline.slices:
        left = min(max(int((one.start - start) / span * BAR), 0), BAR - 1)
        width = min(max(round(one.duration / span * BAR), 1), BAR - left)
        bar = plain(" " * left + "█" * width, "cyan")
        going = "  so far" if timeline.finished_time is None and one is timeline.slices[-1] else ""
        yield plain(f"{one.stage:18}{_milliseconds(one.duration):>13}  ") + bar + plain(going)
    sent = timeline.response_sent_to_client_time
    figures = {
        "queue time": timeline.queue_time,
        "first token": timeline.time_to_first_token,
        "first sent": sent and sent - start,
        "finished": timeline.e2e_latency,
    }
    yield plain(
        ", ".join(f"{name} {_milliseconds(value)}" for name, value in figures.items() if value is not None)
    )


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"
