"""Encodes each tile when a chunk first reaches it, and keeps the latest ones' vectors.

A tile always runs alone, on the same buffers, so its bits do not depend on what else is in the step.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from tokenbus.schemas.images import Tile, Vision, tiles_within
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.stages.executor.scheduler.plan import Chunk
from tokenbus.stages.executor.sharing.sharing import Sharing
from tokenbus.stages.executor.weights import Weights, read_hf_config
from tokenbus.stages.executor.worker.device import upload_into, zeros
from tokenbus.stages.executor.worker.graphs import Graphs
from tokenbus.stages.multimodal.registry import read_processor

CACHED_TILES = 256
"""More than a step uses, so that none of a step's is overwritten before it is read."""

M = TypeVar("M", bound=torch.nn.Module)


class Tower(ABC):
    """What differs between vision models."""

    @abstractmethod
    def __init__(self, config: Any, weights: Weights, tile_size: int) -> None:
        """`config` is transformers', of the whole model."""

    @abstractmethod
    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """From one normalized tile, [1, 3, size, size], to [tile tokens, the decoder's width].

        It is captured in a CUDA graph, so it must never wait for the device.
        """


def load_module(build: Callable[[], M], weights: Weights, prefix: str) -> M:
    with torch.device("meta"):
        module = build()
    state = {name: weights.get(f"{prefix}.{name}", *one.shape) for name, one in module.state_dict().items()}
    module.load_state_dict(state, assign=True)
    return module.eval().requires_grad_(False)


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
        self._indices: OrderedDict[tuple[str | None, str], int] = OrderedDict()  # the next to go comes first
        if device.type == "cuda":
            graphs.prepare("tile", self._encode)
            graphs.capture()

    def embeds(
        self, job: TokenizedGenerateReqInput, chunk: Chunk, first_row: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """The rows of the forward pass at which its tiles begin, and their vectors from there on."""
        end = chunk.start + chunk.length
        for tile in tiles_within(job.tiles, chunk.start, end):
            start = max(tile.start, chunk.start)
            vectors = self._vectors_of(tile, job.cache_salt)
            yield first_row + start - chunk.start, vectors[start - tile.start : end - tile.start]

    def _vectors_of(self, tile: Tile, salt: str | None) -> torch.Tensor:
        """The salt keeps one caller from learning, by the time taken, what another has sent."""
        key, indices = (salt, tile.digest), self._indices
        if key not in indices:
            upload_into(self._pixels.view(-1), np.frombuffer(bytearray(tile.pixels), np.uint8))
            self._graphs.run("tile", self._encode)
            indices[key] = len(indices) if len(indices) < CACHED_TILES else indices.popitem(last=False)[1]
            self._vectors[indices[key]] = self._encoded
        indices.move_to_end(key)
        return self._vectors[indices[key]]

    def _encode(self) -> None:
        planes = self._levels.gather(1, self._pixels.view(-1, 3).T.long()).contiguous()
        self._encoded.copy_(self._tower(planes.view(1, 3, *self._pixels.shape[:2])))


def load_encoder(
    vision: Vision, folder: Path, weights: Weights, graphs: Graphs, sharing: Sharing
) -> TileEncoder:
    """Call it before the KV cache is sized, so that the cache leaves the encoder its memory."""
    config = read_hf_config(folder)
    tower = sharing.part("vision tower", lambda: _towers()[vision.family](config, weights, vision.tile_size))
    levels = _levels(read_processor(folder)).to(weights.device, weights.dtype)
    return TileEncoder(tower, vision, levels, config.text_config.hidden_size, graphs)


def _towers() -> dict[str, type[Tower]]:
    from tokenbus.stages.executor.vision.idefics3 import Idefics3Tower  # slow to import

    return {"Idefics3ForConditionalGeneration": Idefics3Tower}


def _levels(processor: dict[str, Any]) -> torch.Tensor:
    """Rounded where transformers' processors round."""
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    levels = np.tile(np.arange(256.0) * scale, (3, 1)).astype(np.float32)
    if processor.get("do_normalize", True):
        mean, std = (np.array(processor.get(key, 0.5), np.float32) for key in ("image_mean", "image_std"))
        levels = (levels - mean.reshape(-1, 1)) / std.reshape(-1, 1)
    return torch.from_numpy(levels)
