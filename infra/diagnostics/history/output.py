"""A sample's output at a boundary, as the next stage takes it: each token once, however it was sent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from tokenbus.infra.diagnostics.history.request import Entry
from tokenbus.schemas.outputs import BatchOutput, BatchStrOutput, Extras, Finish
from tokenbus.schemas.params import INT32_MAX

_NO_EXTRAS = Extras()


class Row(NamedTuple):
    rid: str
    position: int
    time: float
    attempt: int
    offset: int
    token_ids: list[int]
    extras: Extras
    reasoning_tokens: int | None
    """None in the sampled log."""
    reasoning: str
    text: str

    @property
    def end(self) -> int:
        return self.offset + len(self.token_ids)


@dataclass
class Output:
    rows: list[Row] = field(default_factory=list)
    """Those that count, without the tokens that they repeat."""
    token_ids: list[int] = field(default_factory=list)
    finish: Finish | None = None
    gap: bool = False
    """A row began ahead of those before it."""

    @property
    def close_thinking_at(self) -> int:
        """The position of prompt plus output at which `end_thinking` took effect, if it ever did."""
        asked = (row.extras.close_thinking_at for row in self.rows)
        return min((position for position in asked if position is not None), default=INT32_MAX)

    def add(self, row: Row) -> None:
        seen, extras = (self.rows[-1].end if self.rows else 0) - row.offset, row.extras
        spent = seen > 0 and seen >= len(row.token_ids) and extras.finish is None
        if self.finish is not None or spent:
            return
        self.gap |= seen < 0
        if seen > 0:
            extras = replace(extras, logprobs=extras.logprobs[seen:])
            row = row._replace(offset=row.offset + seen, token_ids=row.token_ids[seen:], extras=extras)
        self.rows.append(row)
        self.token_ids += row.token_ids
        self.finish = extras.finish


def rows_of(entries: Iterable[Entry]) -> Iterator[Row]:
    """Every row, as it was stored."""
    for entry in entries:
        if isinstance(batch := entry.message, BatchOutput):
            counts = getattr(batch, "reasoning_tokens", None)
            texts = batch if isinstance(batch, BatchStrOutput) else None
            for index, rid in enumerate(batch.rids):
                yield Row(
                    rid=rid,
                    position=entry.position,
                    time=entry.time,
                    attempt=batch.attempts[index],
                    offset=batch.offsets[index],
                    token_ids=batch.token_ids[index],
                    extras=batch.extras[index] or _NO_EXTRAS,
                    reasoning_tokens=counts[index] if counts else None,
                    reasoning=texts.reasonings[index] if texts else "",
                    text=texts.texts[index] if texts else "",
                )


def outputs(entries: Iterable[Entry]) -> defaultdict[str, Output]:
    """By sample, for the tokens log or the text log. In the sampled log, claims decide what counts."""
    found: defaultdict[str, Output] = defaultdict(Output)
    for row in rows_of(entries):
        found[row.rid].add(row)
    return found
