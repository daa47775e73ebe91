"""The arithmetic of waits: from when each piece of work came and went, how deep and old a lane was."""

import math
from collections.abc import Iterable
from itertools import accumulate
from statistics import median
from typing import NamedTuple


class Wait(NamedTuple):
    since: float
    until: float = math.inf
    served: bool = True
    """False if it ended some other way, which does not show that the stage had got so far."""
    counts: bool = True
    """Toward the rate."""


class Span(NamedTuple):
    start: float
    end: float


class Tally(NamedTuple):
    depth: int
    """The most that waited at once."""
    longest: float
    usual: float
    """The median wait."""
    done: int
    area: float
    """The age of the oldest, integrated over time."""


def in_order(waits: Iterable[Wait]) -> list[Wait]:
    """For a lane that is served in order: whatever came before one that was served waited no longer."""
    capped, bound = [], math.inf
    for wait in sorted(waits, reverse=True):
        capped.append(wait._replace(until=min(wait.until, bound)))
        if wait.served:
            bound = min(bound, wait.until)
    return capped[::-1]


def tally(waits: Iterable[Wait], span: Span) -> Tally:
    inside = sorted(wait for wait in waits if wait.since < span.end and wait.until >= span.start)
    area, covered = 0.0, span.start
    for wait in inside:  # each is the oldest from when all earlier ones have gone
        begin, end = max(wait.since, covered), min(wait.until, span.end)
        if end > begin:
            area += ((end - wait.since) ** 2 - (begin - wait.since) ** 2) / 2
            covered = end
    waiting = [wait for wait in inside if wait.until > span.start]
    changes = sorted(change for wait in waiting for change in ((wait.since, 1), (wait.until, -1)))
    lengths = [min(wait.until, span.end) - wait.since for wait in inside] or [0.0]
    return Tally(
        depth=max(accumulate((step for _, step in changes), initial=0)),
        longest=max(lengths),
        usual=median(lengths),
        done=sum(wait.counts and wait.until < span.end for wait in inside),
        area=area,
    )


def busy_time(waits: Iterable[Wait], span: Span) -> float:
    """For how long anything waited."""
    total, covered = 0.0, span.start
    for wait in sorted(waits):
        begin, end = max(wait.since, covered), min(wait.until, span.end)
        if end > begin:
            total, covered = total + end - begin, end
    return total
