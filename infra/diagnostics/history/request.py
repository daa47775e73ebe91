"""One request's messages at every boundary, with nobody else's. Plain data, which a recording stores."""

from typing import TYPE_CHECKING, Union

from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS
from tokenbus.schemas.base import Message, Record
from tokenbus.schemas.records import PromptRecord, RequestRecord
from tokenbus.schemas.stamping import timeline_from_logs
from tokenbus.schemas.timeline import Timeline

BOUNDARIES = (SAMPLED, TOKENS, TEXT)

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
    """Without its secret."""
    prompts: PromptRecord | None = None
    """None for a refused request, and once it has been discarded."""
    logs: dict[str, list[Entry]]
    """By the name of the log. Rows are as they were stored, repeats and void ones included."""
    discarded: list[str] = []
    """The logs that have lost some of its messages."""
    handled: dict[str, int] = {}
    """For a stage's input log: a position up to which the stage had stored all that it made of it."""

    @property
    def response_id(self) -> str:
        return self.record.response_id

    def timeline(self, now: float) -> Timeline:
        """`now` is on the gateway's clock, or one as good, and matters only while the request runs."""
        stored = ((entry.time, entry.message) for log in BOUNDARIES for entry in self.logs[log.name])
        return timeline_from_logs(self.record, stored, now + self.record.clock_offset)
