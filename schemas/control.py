"""Messages that start, steer and stop samples."""

from tokenbus.schemas.base import BaseReq, Failure, Message, Record
from tokenbus.schemas.params import StopParams, TextParams, ThinkingParams


class OutputSpec(Record, frozen=True, kw_only=True):
    """All that the output stages need to know about a job."""

    prompt_len: int
    context_from: int
    context: list[int]
    """The prompt from position `context_from` on: enough to decode after it and to find its markers."""
    stop: StopParams
    thinking: ThinkingParams | None
    text: TextParams


class Claim(BaseReq, frozen=True, kw_only=True):
    """An executor takes a job. Logged in its partition before any row; the position is the attempt."""

    rids: list[str]
    executor: str
    spec: OutputSpec


class AbortReq(BaseReq, frozen=True, kw_only=True):
    """Ends a request's samples, even those not yet claimed. Logged in its partition."""

    rids: list[str]
    failure: Failure | None = None
    """None when the client asked for it or left."""


class EndThinkingReq(BaseReq, frozen=True, kw_only=True):
    """Closes the thinking of a request's samples now. Logged in its partition, and passed to executors."""

    rids: list[str]


class StopReq(Message, frozen=True, kw_only=True):
    """Output processor to executors: these samples have finished, and their finish is stored."""

    rids: list[str]
