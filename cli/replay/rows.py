"""A sample's messages at each boundary, as lines. Rows that only carry on from each other share a line."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text

from tokenbus.cli.debug.escape import json_line
from tokenbus.cli.debug.output import plain
from tokenbus.cli.replay.events import event_of, remarks_on
from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS
from tokenbus.infra.diagnostics.history import Entry, History, Output, Row, Token, outputs, tokens_of
from tokenbus.infra.diagnostics.history.output import rows_of
from tokenbus.schemas.timeline import Timeline

RUN = 12
"""Tokens on a line."""
PAUSE = 1.0
"""Seconds between two rows that put them on lines of their own."""
TITLES = {
    SAMPLED.name: "sampled: executor to output processor",
    TOKENS.name: "tokens: output processor to detokenizer",
    TEXT.name: "text: detokenizer to gateway",
}
STYLES = {"reasoning": "blue", "forced": "magenta", "answer": "", "sampled": ""}
COLUMNS = "  {:>9} {:>10} {:>8} {:>11}  {:10} "


@dataclass
class _Run:
    label: str
    rows: list[Row]

    def takes(self, label: str, row: Row) -> bool:
        last = self.rows[-1]
        follows = (label, row.attempt, row.offset) == (self.label, last.attempt, last.end)
        near = row.end - self.rows[0].offset <= RUN and row.time - last.time < PAUSE
        return follows and near and not remarks_on(last) and not remarks_on(row)


class Ledger:
    def __init__(self, history: History) -> None:
        self._history = history
        self.judged, self.sent = outputs(history.logs[TOKENS.name]), outputs(history.logs[TEXT.name])
        self._items: defaultdict[tuple[str, str], list[Row | Entry]] = defaultdict(list)
        for log in TITLES:
            for entry in history.logs[log]:
                for row in (rows := list(rows_of([entry]))):
                    self._items[log, row.rid].append(row)
                for rid in () if rows else getattr(entry.message, "rids", ()):
                    self._items[log, rid].append(entry)

    def tokens(self, rid: str) -> list[Token]:
        return tokens_of(self._history, rid, self.sent[rid])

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
                place = first.position, f"{(first.time - timeline.received_time) * 1000:,.1f}"
                if isinstance(item, Entry):
                    attempt, label, text = event_of(item)
                    yield plain(COLUMNS.format(*place, attempt, "", label) + text, "yellow")
                else:
                    head = COLUMNS.format(*place, item.rows[0].attempt, _offsets(item.rows), item.label)
                    body = _text(item.rows, tokens) if log == TEXT.name else _ids(item.rows)
                    line = plain(f"{head}{body}  ", STYLES.get(item.label, "dim"))
                    line.append_text(plain("; ".join(remarks_on(item.rows[-1])), "yellow")).rstrip()
                    yield line

    def _runs(self, log: str, rid: str, tokens: dict[int, Token], every_row: bool) -> list[_Run | Entry]:
        taken = self.sent[rid] if log == TEXT.name else self.judged[rid]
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

    def __init__(self, judged: Output) -> None:
        self._attempts = {at: row.attempt for row in judged.rows for at in range(row.offset, row.end)}
        self._end = judged.rows[-1].end if judged.finish is not None else None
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
