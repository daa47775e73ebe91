"""Guesses at a sequence's next tokens, which one forward pass then checks.

A draft is accepted when it equals the token sampled at its position. Sampling is seeded by position,
so the output is the same whatever is proposed: a proposer changes only the speed.
"""

from array import array
from itertools import cycle, islice
from typing import Protocol
from weakref import WeakKeyDictionary

from tokenbus.stages.executor.sequence import Sequence

_WIDTH = array("i").itemsize
_MATCH_LENGTHS = (4, 3, 2)
_LOOK_BACK = 16384


class Proposer(Protocol):
    def propose(self, sequence: Sequence, most: int) -> tuple[int, ...]:
        """Up to `most` drafts. The sequence has no token in flight."""


class NgramProposer:
    """Finds the latest earlier place where the last few tokens occurred, and proposes what followed."""

    def __init__(self, drafts: int) -> None:
        self._drafts = drafts
        self._packed: WeakKeyDictionary[Sequence, bytearray] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, most: int) -> tuple[int, ...]:
        packed = self._packed.setdefault(sequence, bytearray())
        packed += array("i", sequence.tokens(len(packed) // _WIDTH))
        count = min(most, self._drafts)
        for length in _MATCH_LENGTHS:
            if (after := _end_of_earlier_match(packed, length)) is not None:
                # A match near the end means that the text repeats with a short period.
                return tuple(islice(cycle(sequence.tokens(after, after + count)), count))
        return ()


def _end_of_earlier_match(packed: bytearray, length: int) -> int | None:
    pattern = packed[-length * _WIDTH :]
    first, end = max(len(packed) - _LOOK_BACK * _WIDTH, 0), len(packed) - _WIDTH
    while (at := packed.rfind(pattern, first, end)) >= 0:
        if at % _WIDTH == 0:
            return at // _WIDTH + length
        end = at + len(pattern) - 1
    return None


def accepted(drafts: tuple[int, ...], sampled: list[int], stop_ids: frozenset[int]) -> list[int]:
    """The sampled tokens that stand, given that each was sampled after the drafts before it."""
    for index, draft in enumerate(drafts):
        if draft != sampled[index] or draft in stop_ids:
            return sampled[: index + 1]
    return sampled
