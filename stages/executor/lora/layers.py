"""The adapters on the device, and the linears that apply them.

Buffers are stacked by LoRA slot and never move, so captured graphs serve whatever adapters come later. A step
in which no row has an adapter runs the base model's kernels and nothing else.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tokenbus.kernels.gemm.lora import (
    BASE,
    Groups,
    Update,
    add_update,
    gated_update,
    group_rows,
    padded_rank,
    tile_shape,
)
from tokenbus.kernels.gemm.matmul import Epilogue
from tokenbus.kernels.latent.head_matmul import add_head_update
from tokenbus.stages.executor.layers.latent import LatentUp
from tokenbus.stages.executor.layers.linear import Linear
from tokenbus.stages.executor.lora.cache import AdapterCache
from tokenbus.stages.executor.lora.peft import AdapterWeights, Factors, sites_of
from tokenbus.stages.executor.models.decoder import Decoder
from tokenbus.stages.executor.scheduler.plan import Limits
from tokenbus.stages.executor.worker.device import upload_into, zeros
from tokenbus.stages.executor.worker.inputs import StepRows


class LoraLayers:
    def __init__(
        self, model: Decoder, limits: Limits, cache: AdapterCache, slots: int, max_rank: int
    ) -> None:
        """Puts its own linears in place of the model's."""
        self.cache, self.slots = cache, slots
        self.groups: Groups | None = None
        """The rows of the forward pass that is being launched, if any has an adapter."""
        self._digests: list[str | None] = [None] * slots
        self._lora_slot_of = np.full(limits.slots, BASE, np.int32)
        most = max(math.prod(tile_shape(rows, slots)) for rows in range(1, limits.step_tokens + 1))
        self._tiles = zeros([most], torch.int32, model.device).fill_(BASE)
        self._sites: dict[str, Factors] = {}
        rank = padded_rank(max_rank)
        for key, (site, name, owners) in sites_of(model).items():
            sizes, layers = tuple(site.outputs.values()), len(owners)
            a = zeros((slots, layers, len(sizes), rank, site.inputs), model.dtype, model.device)
            b = zeros((slots, layers, sum(sizes), rank), model.dtype, model.device)
            self._sites[key] = Factors(a, b)
            for index, owner in enumerate(owners.values()):
                update = Update(a[:, index], b[:, index], sizes)
                adapted = AdaptedLatentUp if isinstance(site, LatentUp) else AdaptedLinear
                setattr(owner, name, adapted(getattr(owner, name), update, self))

    def admit(self, slot: int, lora_slot: int, adapter: AdapterWeights | None) -> None:
        self._lora_slot_of[slot] = lora_slot if adapter else BASE
        if adapter and self._digests[lora_slot] != adapter.digest:
            self._fill(lora_slot, adapter)

    def stage(self, step: StepRows, rows: int) -> bool:
        """Whether any row has an adapter. `rows` counts the padding too."""
        of_chunks = self._lora_slot_of[step.slots]
        if (of_chunks == BASE).all():
            return False
        of_rows = np.full(rows, BASE, np.int32)
        of_rows[: step.row_count] = np.repeat(of_chunks, np.diff(step.first_rows, append=step.row_count))
        tiles = group_rows(of_rows, self.slots).ravel()
        upload_into(self._tiles[: len(tiles)], tiles)
        return True

    @contextmanager
    def applied(self, rows: int) -> Iterator[None]:
        count, width = tile_shape(rows, self.slots)
        self.groups = Groups(self._tiles[: count * width].view(count, width))
        try:
            yield
        finally:
            self.groups = None

    def _fill(self, lora_slot: int, weights: AdapterWeights) -> None:
        """The copies follow the steps that are in flight, which may still read the slot."""
        self._digests[lora_slot] = weights.digest
        for key, (a, b) in weights.sites.items():
            rank, stacked = b.shape[-1], self._sites[key]
            stacked.a[lora_slot].zero_()[:, :, :rank].copy_(a, non_blocking=True)
            stacked.b[lora_slot].zero_()[:, :, :rank].copy_(b, non_blocking=True)


class AdaptedLinear(Linear):
    """The base product is whatever it was, dense or FP8, so a row without an adapter keeps its bits."""

    def __init__(self, base: Linear, update: Update, loras: LoraLayers) -> None:
        super().__init__(base.inputs, base.outputs, base.has_bias, base.interleaved)
        self.weight, self.bias = base.weight, base.bias
        self._update, self._loras = update, loras

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        out = super().__call__(x)
        if groups := self._loras.groups:
            add_update(x, self._update, groups, out)
        return out

    def gated(self, x: torch.Tensor, end: Epilogue) -> torch.Tensor:
        if not (groups := self._loras.groups):
            return super().gated(x, end)
        # The fused kernel activates its accumulator, which is not rounded. Its reference has no wider type.
        product = x.new_empty(len(x), self.width, dtype=torch.float32 if x.is_cuda else x.dtype)
        return gated_update(x, self._update, groups, self.multiply(x, product, Epilogue.STORE), end)

    def add_to(self, residual: torch.Tensor, x: torch.Tensor) -> None:
        super().add_to(residual, x)
        if groups := self._loras.groups:
            add_update(x, self._update, groups, residual)


class AdaptedLatentUp(LatentUp):
    """The cache holds latents from before this projection, so the update is absorbed like the weight."""

    def __init__(self, base: LatentUp, update: Update, loras: LoraLayers) -> None:
        super().__init__(base.inputs, base.heads, base.key_size, base.value_size)
        self._base, self._loras = base, loras
        self._a = update.a.expand(-1, base.heads, -1, -1)
        self._key_b, self._value_b = torch.unflatten(update.b, 1, (base.heads, -1)).tensor_split(
            [base.key_size], 2
        )

    def absorb(self, queries: torch.Tensor) -> torch.Tensor:
        out = self._base.absorb(queries)
        if groups := self._loras.groups:
            add_head_update(queries, self._key_b.mT, self._a.mT, groups, out)
        return out

    def expand(self, latents: torch.Tensor) -> torch.Tensor:
        out = self._base.expand(latents)
        if groups := self._loras.groups:
            add_head_update(latents, self._a, self._value_b, groups, out)
        return out
