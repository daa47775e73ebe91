"""The adapters on the device, and the linears that apply them.

Buffers are stacked by place and never move, so captured graphs serve whatever adapters come later. A step
in which no row has an adapter runs the base model's kernels and nothing else.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tokenbus.kernels.lora import (
    BASE,
    Groups,
    Update,
    add_update,
    group_rows,
    padded_rank,
    swiglu_update,
    tile_shape,
)
from tokenbus.kernels.matmul import Epilogue
from tokenbus.stages.executor.device import upload_into, zeros
from tokenbus.stages.executor.inputs import StepRows
from tokenbus.stages.executor.limits import Limits
from tokenbus.stages.executor.lora.library import Library
from tokenbus.stages.executor.lora.peft import AdapterWeights, Factors, sites_of
from tokenbus.stages.executor.models.decoder import Decoder, Linear
from tokenbus.stages.executor.sequence import Sequence


class Stack:
    def __init__(self, model: Decoder, limits: Limits, library: Library, places: int, max_rank: int) -> None:
        """Puts its own linears in place of the model's."""
        self.library, self.places = library, places
        self.groups: Groups | None = None
        """The rows of the forward pass that is being launched, if any has an adapter."""
        self._digests: list[str | None] = [None] * places
        self._place_of = np.full(limits.slots, BASE, np.int32)
        most = max(math.prod(tile_shape(rows, places)) for rows in range(1, limits.step_tokens + 1))
        self._tiles = zeros([most], torch.int32, model.device).fill_(BASE)
        self._sites: dict[str, Factors] = {}
        rank, layers = padded_rank(max_rank), len(model.layers)
        for key, site in sites_of(model.shape).items():
            sizes = tuple(site.outputs.values())
            a = zeros((places, layers, len(sizes), rank, site.inputs), model.dtype, model.device)
            b = zeros((places, layers, sum(sizes), rank), model.dtype, model.device)
            self._sites[key] = Factors(a, b)
            for index, layer in enumerate(model.layers):
                update = Update(a[:, index], b[:, index], sizes)
                setattr(layer, key, AdaptedLinear(getattr(layer, key), update, self))

    def stage(self, admitted: list[Sequence], step: StepRows, rows: int) -> bool:
        """Whether any row has an adapter. `rows` counts the padding too."""
        for sequence in admitted:
            self._place_of[sequence.slot] = sequence.place if sequence.adapter else BASE
            if sequence.adapter and self._digests[sequence.place] != sequence.adapter.digest:
                self._fill(sequence.place, sequence.adapter)
        of_chunks = self._place_of[step.slots]
        if (of_chunks == BASE).all():
            return False
        of_rows = np.full(rows, BASE, np.int32)
        of_rows[: step.row_count] = np.repeat(of_chunks, np.diff(step.first_rows, append=step.row_count))
        tiles = group_rows(of_rows, self.places).ravel()
        upload_into(self._tiles[: len(tiles)], tiles)
        return True

    @contextmanager
    def applied(self, rows: int) -> Iterator[None]:
        count, width = tile_shape(rows, self.places)
        self.groups = Groups(self._tiles[: count * width].view(count, width))
        try:
            yield
        finally:
            self.groups = None

    def _fill(self, place: int, weights: AdapterWeights) -> None:
        """The copies follow the steps that are in flight, which may still read the place."""
        self._digests[place] = weights.digest
        for key, (a, b) in weights.sites.items():
            rank, stacked = b.shape[-1], self._sites[key]
            stacked.a[place].zero_()[:, :, :rank].copy_(a, non_blocking=True)
            stacked.b[place].zero_()[:, :, :rank].copy_(b, non_blocking=True)


class AdaptedLinear:
    """The base product is whatever it was, dense or FP8, so a row without an adapter keeps its bits."""

    def __init__(self, base: Linear, update: Update, stack: Stack) -> None:
        self._base, self._update, self._stack = base, update, stack

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        out = self._base(x)
        if groups := self._stack.groups:
            add_update(x, self._update, groups, out)
        return out

    def swiglu(self, x: torch.Tensor) -> torch.Tensor:
        if not (groups := self._stack.groups):
            return self._base.swiglu(x)
        # The fused kernel activates its accumulator, which is not rounded. Its twin has no wider type.
        product = x.new_empty(len(x), sum(self._update.sizes), dtype=torch.float32 if x.is_cuda else x.dtype)
        self._base.multiply(x, product, Epilogue.STORE)
        return swiglu_update(x, self._update, groups, product)

    def add_to(self, residual: torch.Tensor, x: torch.Tensor) -> None:
        self._base.add_to(residual, x)
        if groups := self._stack.groups:
            add_update(x, self._update, groups, residual)
