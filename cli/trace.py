"""`tokenbus trace`: what a request asked, where its time went, and each sample's rows at each boundary."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from rich.text import Text

from tokenbus.cli.display import counted, plain, print_json, terminal, without_image_bytes
from tokenbus.cli.escape import json_line
from tokenbus.cli.lookup import history_of, list_recent, local_time, status_of
from tokenbus.cli.settings_parser import Target
from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS
from tokenbus.infra.diagnostics.history import Entry, History, Output, Row, Token, outputs, rows_of, tokens_of
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import AbortReq, Claim, EndThinkingReq, HolderNote
from tokenbus.schemas.images import named_texts
from tokenbus.schemas.outputs import Finish
from tokenbus.schemas.pooling import BatchEmbeddingOutput, InputGroup, TextPair, TokenizedEmbeddingReqInput
from tokenbus.schemas.requests import ChatPrompt, EmbedsPrompt, TextPrompt, TokenPrompt, images_of
from tokenbus.schemas.timeline import Timeline

BAR_WIDTH = 48
PROMPT_CHARACTERS = 300
"""Characters that are shown of a prompt's end. --json has all of it."""
MAX_INPUTS_SHOWN = 8
"""Inputs that are shown of a group that is embedded together."""
TOKENS_PER_LINE = 12
"""Tokens on a line."""
LINE_GAP = 1.0
"""Seconds between two rows that put them on lines of their own."""
TITLES = {
    SAMPLED.name: "sampled: executor to output processor",
    TOKENS.name: "tokens: output processor to detokenizer",
    TEXT.name: "text: detokenizer to gateway",
}
STYLES = {"reasoning": "blue", "forced": "magenta", "answer": "", "sampled": ""}
COLUMNS = "  {:>9} {:>10} {:>8} {:>11}  {:10} "
NOTES = {
    "running": "the executor begins to run it",
    "released": "the executor gave the job back",
    "alone": "the executor runs it alone, as it is suspected of crashes",
    "survived": "it ran alone without a crash",
}


def run_trace(name: str | None, target: Target, *, every_row: bool, as_json: bool) -> None:
    if name is None:
        list_recent(target, as_json=as_json)
    else:
        show_trace(history_of(name, target, as_json=as_json), every_row=every_row, as_json=as_json)


def show_trace(history: History, *, every_row: bool, as_json: bool) -> None:
    timeline, table = history.timeline(history.read_time), RowTable(history)
    if as_json:
        print_json(_document(history, timeline, table))
        return
    lines = [*_heading(history, timeline), Text(), *_waterfall(timeline)]
    if any(history.logs.values()):
        for index, rid in enumerate(history.record.sample_ids()):
            pace = table.tokens_per_step(rid)
            drafted = f", {pace:.2f} tokens a step" if pace and pace > 1 else ""
            lines += [
                Text(),
                plain(f"sample {index}{drafted}", "bold"),
                *table.lines(rid, timeline, every_row),
            ]
    console = terminal()
    for line in lines:
        console.print(line, soft_wrap=True)


def _document(history: History, timeline: Timeline, table: "RowTable") -> dict[str, object]:
    samples = [
        {
            "index": index,
            "rid": rid,
            "reasoning": "".join(row.reasoning for row in table.sent[rid].rows),
            "text": "".join(row.text for row in table.sent[rid].rows),
            "finish": table.sent[rid].finish,
            "tokens": table.tokens(rid),
            "tokens_per_step": table.tokens_per_step(rid),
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
    elif record.erased:
        counts = (record.prompt_tokens, record.outcome.completion_tokens if record.outcome else None)
        prompt_size, output_size = (
            "" if count is None else f" of {counted(count, 'token')}" for count in counts
        )
        yield plain(f"Its prompt{prompt_size} and its output{output_size} have been erased.", "yellow")
    elif status_of(record) != "refused":
        yield plain("The prompts log does not have this request's prompt.", "yellow")


def _prompt_lines(label: str, prompt: object) -> Iterator[Text]:
    if isinstance(prompt, TextPrompt | TokenPrompt) and prompt.history:
        label += f", {len(prompt.history)} of them from earlier turns"
    if not isinstance(prompt, InputGroup):
        yield plain(f"{label}: {_ending(prompt)}")
        return
    yield plain(f"{label}, {counted(len(prompt.inputs), 'input')}:")
    yield from (plain(f"  {_ending(one)}") for one in prompt.inputs[:MAX_INPUTS_SHOWN])
    if len(prompt.inputs) > MAX_INPUTS_SHOWN:
        yield plain(f"  and {len(prompt.inputs) - MAX_INPUTS_SHOWN} more")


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
        left = min(max(int((one.start - start) / span * BAR_WIDTH), 0), BAR_WIDTH - 1)
        width = min(max(round(one.duration / span * BAR_WIDTH), 1), BAR_WIDTH - left)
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


@dataclass
class _Run:
    label: str
    rows: list[Row]

    def takes(self, label: str, row: Row) -> bool:
        last = self.rows[-1]
        follows = (label, row.attempt, row.offset) == (self.label, last.attempt, last.end)
        near = row.end - self.rows[0].offset <= TOKENS_PER_LINE and row.time - last.time < LINE_GAP
        return follows and near and not _remarks_on(last) and not _remarks_on(row)


class RowTable:
    """A sample's messages at each boundary, as lines. Rows that only carry on from each other share one."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.processed, self.sent = outputs(history.logs[TOKENS.name]), outputs(history.logs[TEXT.name])
        self._items: defaultdict[tuple[str, str], list[Row | Entry]] = defaultdict(list)
        for log in TITLES:
            for entry in history.logs[log]:
                for row in (rows := list(rows_of([entry]))):
                    self._items[log, row.rid].append(row)
                for rid in () if rows else getattr(entry.message, "rids", ()):
                    self._items[log, rid].append(entry)

    def tokens(self, rid: str) -> list[Token]:
        return tokens_of(self._history, rid, self.sent[rid])

    def tokens_per_step(self, rid: str) -> float | None:
        """Each step of a sample makes one row of the sampled log."""
        rows = [item for item in self._items[SAMPLED.name, rid] if isinstance(item, Row) and item.token_ids]
        return sum(len(row.token_ids) for row in rows) / len(rows) if rows else None

    def lines(self, rid: str, timeline: Timeline, every_row: bool) -> Iterator[Text]:
        tokens = {token.offset: token for token in self.tokens(rid)}
        for log, title in TITLES.items():
            yield plain(title, "underline")
            if not self._items[log, rid]:
                yield plain("  nothing", "dim")
                continue
            yield plain(COLUMNS.format("position", "ms", "attempt", "offset", "").rstrip(), "dim")
            for item in self._runs(log, rid, tokens, every_row):
                first = item if isinstance(item, Entry) else item.rows[0]
                when = first.position, f"{(first.time - timeline.received_time) * 1000:,.1f}"
                if isinstance(item, Entry):
                    attempt, label, text = _event_of(item)
                    yield plain(COLUMNS.format(*when, attempt, "", label) + text, "yellow")
                else:
                    head = COLUMNS.format(*when, item.rows[0].attempt, _offsets(item.rows), item.label)
                    body = _text(item.rows, tokens) if log == TEXT.name else _ids(item.rows)
                    line = plain(f"{head}{body}  ", STYLES.get(item.label, "dim"))
                    line.append_text(plain("; ".join(_remarks_on(item.rows[-1])), "yellow")).rstrip()
                    yield line

    def _runs(self, log: str, rid: str, tokens: dict[int, Token], every_row: bool) -> list[_Run | Entry]:
        taken = self.sent[rid] if log == TEXT.name else self.processed[rid]
        labels = _SampledLabels(taken) if log == SAMPLED.name else _OutputLabels(taken, tokens)
        runs: list[_Run | Entry] = []
        for item in self._items[log, rid]:
            if isinstance(item, Entry):
                runs.append(item)
                continue
            label, last = labels.of(item), runs[-1] if runs else None
            if not every_row and isinstance(last, _Run) and last.takes(label, item):
                last.rows.append(item)
            else:
                runs.append(_Run(label, [item]))
        return runs


class _SampledLabels:
    """What the output processor made of each row, in turn."""

    def __init__(self, processed: Output) -> None:
        self._attempts = {at: row.attempt for row in processed.rows for at in range(row.offset, row.end)}
        self._end = processed.rows[-1].end if processed.finish is not None else None
        self._seen = 0

    def of(self, row: Row) -> str:
        if not row.token_ids:
            return "sampled"
        if self._end is not None and row.offset >= self._end:
            return "overrun"
        if self._attempts.get(row.end - 1, row.attempt) != row.attempt:
            return "void"
        if row.end <= self._seen:
            return "repeat"
        self._seen = row.end
        return "sampled"


class _OutputLabels:
    def __init__(self, output: Output, tokens: dict[int, Token]) -> None:
        self._counted, self._tokens = {(row.position, row.end) for row in output.rows}, tokens

    def of(self, row: Row) -> str:
        if (row.position, row.end) not in self._counted:
            return "repeat"
        known = (self._tokens[at] for at in range(row.offset, row.end) if at in self._tokens)
        return "+".join(dict.fromkeys(token.kind for token in known))


def _offsets(rows: list[Row]) -> str:
    first, last = rows[0].offset, rows[-1].end - 1
    return f"{first}-{last}" if last > first else str(first)


def _ids(rows: list[Row]) -> str:
    return " ".join(str(token) for row in rows for token in row.token_ids)


def _text(rows: list[Row], tokens: dict[int, Token]) -> str:
    calls = [call for row in rows for call in row.extras.tool_calls]
    parts = [json_line("".join(row.reasoning + row.text for row in rows))]
    parts += [f"[call {call.index}: {json_line(call.name)}]" for call in calls if call.name is not None]
    if arguments := "".join(call.arguments for call in calls):
        parts.append(f"[arguments {json_line(arguments)}]")
    markers = (tokens[at].marker for at in range(rows[0].offset, rows[-1].end) if at in tokens)
    return " ".join([*parts, *(f"[{marker} marker]" for marker in dict.fromkeys(markers) if marker)])


def _event_of(entry: Entry) -> tuple[int | str, str, str]:
    """For a message that is no row: the attempt that it is about, a label, and a description."""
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


def _remarks_on(row: Row) -> list[str]:
    extras, remarks = row.extras, []
    if stats := extras.stats:
        remarks.append(f"{stats.cached_tokens} cached tokens, {stats.preemptions} preemptions")
        if moved := stats.transfer:
            size, took = f"{moved.bytes / 2**20:.1f} MiB", _milliseconds(moved.seconds)
            remarks.append(f"prefilled by {moved.executor}, {size} fetched in {took}")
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
