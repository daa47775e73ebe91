"""Which of a job's image tiles a range of positions has, and how many of them a step takes on."""

from bisect import bisect_left, bisect_right
from operator import attrgetter

from tokenbus.schemas.images import Tile


def tiles_within(tiles: list[Tile], start: int, end: int) -> list[Tile]:
    first = bisect_right(tiles, start, key=attrgetter("end"))
    return tiles[first : bisect_left(tiles, end, first, key=attrgetter("start"))]


def tile_keys(tiles: list[Tile], start: int, end: int) -> bytes:
    """What the KV of those positions depends on, besides their tokens."""
    return "".join(f"{tile.start}:{tile.digest}" for tile in tiles_within(tiles, start, end)).encode()


class TileAllowance:
    """A tile costs far more than its tokens, and every stream waits while a step encodes it."""

    def __init__(self, per_step: int) -> None:
        self._per_step = per_step
        self._left = 0
        self._step: object = None

    def fit(self, step: object, tiles: list[Tile], start: int, rows: int) -> int:
        """How many of those rows the step can still run."""
        if step is not self._step:
            self._step, self._left = step, self._per_step
        wanted = tiles_within(tiles, start, start + rows)
        if len(wanted) > self._left:
            rows = max(wanted[self._left].start - start, 0)
        self._left -= min(len(wanted), self._left)
        return rows
