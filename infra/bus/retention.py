"""Works out the streams' limits in bytes, so that the default retention fits the room that there is. No I/O.

A limit is *automatic* while it is the stream's default, or one that was fitted here. Any other is the
operator's. Automatic limits are all scaled alike, across models, and none goes below what its stream holds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nats.js import api

from tokenbus.infra.bus.streams import MIB
from tokenbus.infra.settings import MIN_RETENTION_BYTES

FILE_SLACK = 8 * MIB
"""The broker frees a stream's disk a file at a time, so each may take this much more than it holds."""
DISK_SHARE = 0.5
"""The streams' share of what they hold plus what is free. A model's download may need the rest."""
STEP = 0.8
FITTED = 4321
"""A fitted limit is this many bytes over a whole number of MiB. A stream has no other place for a mark."""


@dataclass(frozen=True)
class Allotment:
    """One stream's claim on the broker's storage."""

    default: api.StreamConfig
    found: api.StreamConfig | None = None
    """The stream's config on the broker, unless it has yet to be created."""
    held: int = 0

    @property
    def limit(self) -> int:
        return (self.found or self.default).max_bytes or 0

    @property
    def automatic(self) -> bool:
        return self.limit == self.default.max_bytes or self.limit % MIB == FITTED

    def scaled(self, scale: float) -> int:
        """The limit at a scale of the default."""
        default = self.default.max_bytes or 0
        fitted = max(int(default * scale) // MIB, -(-self.held // MIB), 1) * MIB + FITTED
        return min(fitted, max(default, self.held))


def scale_for(retention_bytes: int, defaults: Sequence[api.StreamConfig]) -> float:
    """The scale of their default limits at which one model's streams take that much disk."""
    return (retention_bytes - FILE_SLACK * len(defaults)) / sum(one.max_bytes or 0 for one in defaults)


def scales(defaults: Sequence[api.StreamConfig]) -> Iterator[float]:
    """Ever smaller scales, down to the smallest retention."""
    scale, smallest = 1.0, scale_for(MIN_RETENTION_BYTES, defaults)
    while scale > smallest:
        yield scale
        scale *= STEP
    yield smallest


def scale_for_disk(allotments: Sequence[Allotment], defaults: Sequence[api.StreamConfig], free: int) -> float:
    """The largest scale at which all streams keep to their share of the disk, or else the smallest."""
    budget = DISK_SHARE * (free + sum(one.held for one in allotments))
    for scale in scales(defaults):
        limits = (one.scaled(scale) if one.automatic else max(one.limit, one.held) for one in allotments)
        if sum(limits) + FILE_SLACK * len(allotments) <= budget:
            break
    return scale


def least_room(allotments: Sequence[Allotment], defaults: Sequence[api.StreamConfig]) -> int:
    """The free disk that the automatic limits need at the smallest retention."""
    smallest = scale_for(MIN_RETENTION_BYTES, defaults)
    return sum(one.scaled(smallest) - one.held + FILE_SLACK for one in allotments if one.automatic)
