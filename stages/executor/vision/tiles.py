"""A step's budget of image tiles."""

from tokenbus.schemas.images import Tile, tiles_within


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
