"""Turns delivery at least once into exactly once: how far each sample has come, and which have finished."""

import logging
from collections import OrderedDict
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import Extras, Finish, unseen

MAX_LIVE = 1 << 16
"""The most live samples in one partition of a stage."""
MAX_RECENT = 1 << 12
"""How many finished samples a partition remembers. They are in every snapshot."""
EARLY_FACTOR = 4
"""A partition remembers this many times as many aborts, and ends of thinking, for samples still queued."""

NO_EXTRAS = Extras()
OVERLOADED = Failure(
    message="The server has too many live streams. Try again.", status=503, code="overloaded"
)
UNKNOWN = Failure(message="The server has lost track of this stream.", status=500, code="stream_lost")

logger = logging.getLogger(__name__)


class Offsets(msgspec.Struct):
    offset: int = 0
    """How many output tokens have been read."""
    prompt_offset: int = 0
    """The prompt position after the last logprob read, or 0 before any."""

    def trim(self, offset: int, tokens: list[int], extras: Extras | None) -> tuple[list[int], Extras | None]:
        """Return what is new in a row, and move past it."""
        if extras is not None and extras.logprobs and len(extras.logprobs) != len(tokens):
            raise ValueError(f"a row has {len(tokens)} tokens and {len(extras.logprobs)} logprobs")
        if offset != self.offset:
            tokens = unseen(tokens, offset, self.offset)
            if extras is not None:
                forced = [position for position in extras.forced if position >= self.offset]
                extras = replace(extras, logprobs=unseen(extras.logprobs, offset, self.offset), forced=forced)
        if extras is not None and extras.prompt_logprobs:
            extras = self._trim_prompt(extras)
        self.offset += len(tokens)
        return tokens, extras

    def _trim_prompt(self, extras: Extras) -> Extras:
        start = self.prompt_offset or extras.prompt_offset
        new = unseen(extras.prompt_logprobs, extras.prompt_offset, start, "prompt logprobs")
        self.prompt_offset = start + len(new)
        return replace(extras, prompt_logprobs=new, prompt_offset=start if new else 0)


class RecentIds:
    """A set that forgets its oldest members."""

    def __init__(self, rids: Iterable[str] = (), times: int = 1) -> None:
        self._rids = OrderedDict.fromkeys(rids)
        self._times = times

    def __contains__(self, rid: str) -> bool:
        return rid in self._rids

    def __iter__(self) -> Iterator[str]:
        return iter(self._rids)

    @property
    def full(self) -> bool:
        """A set that is not full has forgotten nothing."""
        return len(self._rids) >= self._times * MAX_RECENT

    def add(self, rid: str) -> None:
        self._rids[rid] = None
        if len(self._rids) > self._times * MAX_RECENT:
            self._rids.popitem(last=False)

    def pop(self, rid: str) -> bool:
        """Remove `rid`, and return whether it was there."""
        return self._rids.pop(rid, True) is None


def failed(failure: Failure) -> Finish:
    return Finish(reason="error", failure=failure)


def bad_row(rid: str, error: Exception) -> Finish:
    """The finish of a sample whose row could not be read."""
    logger.error("Sample %s failed on a bad row: %r", rid, error)
    return failed(Failure(message=f"The output stream broke: {error}.", status=500, code="bad_row"))
