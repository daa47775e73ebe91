"""One request's messages at every boundary, with nobody else's, and each sample's output among them.

A `History` is plain data, which a recording stores. An `Output` is a sample's rows as the next stage takes
them: each token once, however often it was sent.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Union

from msgspec.structs import replace

from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS
from tokenbus.schemas.base import Message, Record
from tokenbus.schemas.outputs import BatchOutput, BatchStrOutput, Extras, Finish, unseen
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.records import PromptRecord, RequestRecord
from tokenbus.schemas.timeline import Timeline
from tokenbus.schemas.timestamps import timeline_from_logs

BOUNDARIES = (SAMPLED, TOKENS, TEXT)
_NO_EXTRAS = Extras()

if TYPE_CHECKING:
    Logged = Message
else:
    Logged = Union[*(kind for log in BOUNDARIES for kind in log.carries)]


class Entry(Record, frozen=True, kw_only=True):
    position: int
    time: float
    """When it was stored, on the broker's clock."""
    message: Logged


class History(Record, frozen=True, kw_only=True):
    model: str
    read_time: float
    """When the logs were read, on the reader's clock."""
    identity: dict[str, str] = {}
    """Fingerprints of the tokenizer, the weights and so on, as the workers last agreed on them."""
    record: RequestRecord
    """The request's record, without its secret."""
    prompts: PromptRecord | None = None
    """None for a refused request, and once the prompts log has discarded it."""
    logs: dict[str, list[Entry]]
    """By the name of the log. Rows are as they were stored, repeats and void ones included."""
    discarded: list[str] = []
    """The logs that have lost some of the request's messages."""
    handled: dict[str, int] = {}
    """For a stage's input log: a position up to which all of the stage's output was stored."""

    @property
    def response_id(self) -> str:
        return self.record.response_id

    def timeline(self, now: float) -> Timeline:
        """`now` is on the gateway's clock, or one as good, and matters only while the request runs."""
        stored = ((entry.time, entry.message) for log in BOUNDARIES for entry in self.logs[log.name])
        return timeline_from_logs(self.record, stored, now + self.record.clock_offset)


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
    """The rows that brought something new, without the tokens that they repeat."""
    token_ids: list[int] = field(default_factory=list)
    finish: Finish | None = None
    gap: bool = False
    """Whether a row began beyond the end of the one before, so that tokens are missing."""

    @property
    def close_thinking_at(self) -> int:
        """The position of prompt plus output at which `end_thinking` took effect, if it ever did."""
        asked = (row.extras.close_thinking_at for row in self.rows)
        return min((position for position in asked if position is not None), default=INT32_MAX)

    def add(self, row: Row) -> None:
        if self.finish is not None:
            return
        received = self.rows[-1].end if self.rows else 0
        self.gap |= row.offset > received
        if row.offset < received:
            token_ids = unseen(row.token_ids, row.offset, received)
            if not token_ids and row.extras.finish is None:
                return
            extras = replace(row.extras, logprobs=unseen(row.extras.logprobs, row.offset, received))
            row = row._replace(offset=received, token_ids=token_ids, extras=extras)
        self.rows.append(row)
        self.token_ids += row.token_ids
        self.finish = row.extras.finish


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
