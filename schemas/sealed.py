"""How the messages of a private request are stored: encrypted, under a key that is erased soon after it ends.

What is left in the clear says when and how much, but never what. A reader that comes after the key has gone
gets only that.
"""

from msgspec.structs import replace

from tokenbus.schemas.archive import EraseReq, ErasureNote
from tokenbus.schemas.base import BaseReq, Failure
from tokenbus.schemas.control import AbortReq, ClaimVerdict, EndThinkingReq, HolderNote
from tokenbus.schemas.conversations import ResponseDeletion
from tokenbus.schemas.records import LabelRecord, RequestRecord
from tokenbus.schemas.requests import GenerateOptions

WITHOUT_CONTENT = (
    ClaimVerdict,
    EndThinkingReq,
    EraseReq,
    ErasureNote,
    HolderNote,
    LabelRecord,
    ResponseDeletion,
)
"""The messages about a request that say nothing of its prompt or output."""

ERASED = Failure(message="The request's prompt and output have been erased.", status=410, code="erased")


class Sealed(BaseReq, frozen=True, kw_only=True, tag="Sealed"):
    """Stands in for a message about a private request. A batch's rows are sealed one by one instead."""

    data: bytes
    outline: RequestRecord | AbortReq | None = None
    """The message without its content, if that is still of use."""


def outline_of(message: BaseReq) -> RequestRecord | AbortReq | None:
    if isinstance(message, AbortReq):
        return replace(message, failure=_unquoted(message.failure))
    return without_content(message) if isinstance(message, RequestRecord) else None


def without_content(record: RequestRecord) -> RequestRecord:
    """A record's times and counts."""
    given, outcome = record.options, record.outcome
    return replace(
        record,
        options=GenerateOptions(max_tokens=given.max_tokens, adapter=given.adapter),
        view={},
        secret=b"",
        outcome=outcome and replace(outcome, failure=_unquoted(outcome.failure)),
        erased=True,
    )


def _unquoted(failure: Failure | None) -> Failure | None:
    """An error's message may quote the request."""
    return failure and replace(failure, message="The error's message has been erased.")
