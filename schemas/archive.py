"""What is kept of one request apart from the shared logs, so that it need not pin them."""

import msgspec

from tokenbus.schemas.base import BaseReq, Message
from tokenbus.schemas.outputs import Extras
from tokenbus.schemas.records import LabelRecord, RequestRecord
from tokenbus.schemas.requests import TokenizerVerdict

CHECKPOINT_SHARE = 1 / 8
"""A request is archived, and its rows saved, when the logs move on by this share of their size or age."""


class ArchiveEntry(BaseReq, frozen=True, kw_only=True, tag="ArchiveEntry"):
    """Asks the archiver to keep a request's output, and holds what a reader needs before any of that."""

    record: RequestRecord
    verdict: TokenizerVerdict | None
    """None if the text log had discarded it by then."""
    labels: list[LabelRecord] = []


class TextRow(msgspec.Struct, frozen=True, array_like=True):
    """A row of `BatchStrOutput`, and where and when the text log stored it."""

    position: int
    time: float
    sample: str
    """What follows the request's id in the sample's."""
    attempt: int
    offset: int
    token_ids: list[int]
    text: str
    reasoning: str
    reasoning_tokens: int
    extras: Extras | None


class Transcript(BaseReq, frozen=True, kw_only=True, tag="Transcript"):
    """A request's rows in the text log, from the end of its last transcript up to the position `end`."""

    end: int
    rows: list[TextRow]


class EraseReq(BaseReq, frozen=True, kw_only=True, tag="EraseReq"):
    """Asks the archiver to erase a request's prompt and output. It is deleted once that is done."""

    record: RequestRecord
    """Without its content. Its log may have discarded the record by the time that the order is read."""


class ErasureNote(BaseReq, frozen=True, kw_only=True, tag="ErasureNote"):
    """Follows an `EraseReq` for half a minute, in which the archiver erases whatever is written late."""


class Part(Message, frozen=True, kw_only=True, tag="Part"):
    """A slice of an archived message that is too large for the broker. All are on its subject, in order."""

    whole: str
    """A random name for the message."""
    count: int
    data: bytes
