"""Encodes each tile when a chunk first reaches it, and keeps the latest ones' vectors.

A tile always runs alone, on the same buffers, so its bits do not depend on what else is in the step.
"""

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
import torch

from tokenbus.schemas.images import Tile, Vision
from tokenbus.stages.executor.device import Graphs, upload_into, zeros
from tokenbus.stages.executor.plan import Chunk
from tokenbus.stages.executor.tiles import tiles_within
from tokenbus.stages.executor.vision.tower import Tower

CACHED_TILES = 256
"""More than a step uses, so that none of a step's is overwritten before it is read."""


class TileEncoder:
    def __init__(
        self, tower: Tower, vision: Vision, levels: torch.Tensor, width: int, graphs: Graphs
    ) -> None:
        """`levels` is [3, 256]: each channel's bytes as the tower takes them, on its device."""
        device, size = levels.device, vision.tile_size
        self.tiles_per_step = 8 if device.type == "cuda" else 1
        self._tower, self._graphs = tower, graphs
        self._levels = levels
        self._pixels = zeros((size, size, 3), torch.uint8, device)
        self._encoded = zeros((vision.tile_tokens, width), levels.dtype, device)
        self._vectors = zeros((CACHED_TILES, vision.tile_tokens, width), levels.dtype, device)
        self._places: OrderedDict[tuple[str | None, str], int] = OrderedDict()  # the next to go comes first
        if device.type == "cuda":
            graphs.prepare("tile", self._encode)

    def given(self, chunk: Chunk, first_row: int) -> Iterator[tuple[int, torch.Tensor]]:
        """The rows of the forward pass at which its tiles begin, and their vectors from there on."""
        job, end = chunk.sequence.job, chunk.start + chunk.length
        for tile in tiles_within(job.tiles, chunk.start, end):
            start = max(tile.start, chunk.start)
            vectors = self._vectors_of(tile, job.cache_salt)
            yield first_row + start - chunk.start, vectors[start - tile.start : end - tile.start]

    def _vectors_of(self, tile: Tile, salt: str | None) -> torch.Tensor:
        """The salt keeps one caller from learning, by the time taken, what another has sent."""
        key, places = (salt, tile.digest), self._places
        if key not in places:
            upload_into(self._pixels.view(-1), np.frombuffer(bytearray(tile.pixels), np.uint8))
            self._graphs.run("tile", self._encode)
            places[key] = len(places) if len(places) < CACHED_TILES else places.popitem(last=False)[1]
            self._vectors[places[key]] = self._encoded
        places.move_to_end(key)
        return self._vectors[places[key]]

    def _encode(self) -> None:
        planes = self._levels.gather(1, self._pixels.view(-1, 3).T.long()).contiguous()
        self._encoded.copy_(self._tower(planes.view(1, 3, *self._pixels.shape[:2])))
