"""The image tiles or input vectors that a range of a job's positions has, and a step's budget of tiles."""

from bisect import bisect_left, bisect_right
from operator import attrgetter

from tokenbus.schemas.images import Tile
from tokenbus.schemas.requests import TokenizedGenerateReqInput


def tiles_within(tiles: list[Tile], start: int, end: int) -> list[Tile]:
    first = bisect_right(tiles, start, key=attrgetter("end"))
    return tiles[first : bisect_left(tiles, end, first, key=attrgetter("start"))]


def tile_keys(tiles: list[Tile], start: int, end: int) -> bytes:
    """What the KV of those positions depends on, besides their tokens."""
    return "".join(f"{tile.start}:{tile.digest}" for tile in tiles_within(tiles, start, end)).encode()


def embeds_within(job: TokenizedGenerateReqInput, start: int, end: int) -> bytes:
    """The vectors that the caller gave for those positions, if any."""
    size = len(job.input_embeds) // len(job.input_ids)
    return job.input_embeds[start * size : end * size]


class TileBudget:
    """A tile costs far more than its tokens, and every stream waits while a step encodes it."""

    def __init__(self, per_step: int) -> None:
        self._per_step = self._left = per_step

    def reset(self) -> None:
        self._left = self._per_step

    def fit(self, tiles: list[Tile], start: int, rows: int) -> int:
        """How many of those rows the step can still run."""
        wanted = tiles_within(tiles, start, start + rows)
        if len(wanted) > self._left:
            rows = max(wanted[self._left].start - start, 0)
        self._left -= min(len(wanted), self._left)
        return rows
