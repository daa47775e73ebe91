"""The model runner: it launches a step's forward pass. It never waits for the device."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from tokenbus.kernels.delta.state import StateCache
from tokenbus.kernels.layout import KVCache, LatentCache
from tokenbus.kernels.lengths import place_rows
from tokenbus.schemas.prefixes import embeds_within
from tokenbus.stages.executor.kv_cache.specs import CacheGroups, CacheSpec, StateSpec
from tokenbus.stages.executor.lora.layers import LoraLayers
from tokenbus.stages.executor.models.model import Model, Shape
from tokenbus.stages.executor.scheduler.plan import Limits, StepPlan
from tokenbus.stages.executor.vision.encoder import TileEncoder
from tokenbus.stages.executor.worker.device import Allocator, upload, zeros
from tokenbus.stages.executor.worker.graphs import Graphs
from tokenbus.stages.executor.worker.inputs import SlotState, StepInputs, StepRows
from tokenbus.stages.executor.worker.states import RecurrentStates

Embeds = list[tuple[int, torch.Tensor]]
"""A row of the forward pass, and the vectors that replace its tokens' embeddings from there on."""


class Footprint(NamedTuple):
    """What a drafter adds to the model's needs."""

    cache_specs: tuple[CacheSpec | StateSpec, ...] = ()
    """Layers that join the model's in its blocks."""
    token_bytes: int = 0
    """Of a cache of its own, which has room for every block."""
    shapes: tuple[Shape, ...] = ()
    """Of networks that run on the model's rows."""
    lookahead: int = 0
    """How many later tokens the KV of a position depends on."""
    reads_states: bool = False
    """Whether it needs the model's last state of every row."""

    @staticmethod
    def of_draft_model(model: Model, dtype: torch.dtype) -> "Footprint":
        values = sum(spec.values_per_token for spec in model.cache_specs if isinstance(spec, CacheSpec))
        return Footprint(shapes=(model.shape,), token_bytes=values * dtype.itemsize)


class Forward(NamedTuple):
    """A launched forward pass. Its tensors are valid until the next one."""

    rows: StepRows
    hidden: torch.Tensor
    logits: torch.Tensor
    """One row for each sample, and padding after them."""
    picks: torch.Tensor
    """For each row of `logits`, its row of `hidden`."""
    shape: tuple[int, bool]
    """Its rows with padding, and whether any are of a prefill."""


class Runner:
    def __init__(
        self,
        model: Model,
        limits: Limits,
        graphs: Graphs,
        loras: LoraLayers | None = None,
        images: TileEncoder | None = None,
        cache_dtype: torch.dtype | None = None,
        footprint: Footprint | None = None,
    ) -> None:
        shape, device = model.shape, model.device
        self.model, self.limits, self.loras, self.images = model, limits, loras, images
        self.cache_dtype = cache_dtype or model.dtype
        self.graphs, self.footprint = graphs, footprint or Footprint()
        self._cache_specs = [*model.cache_specs, *self.footprint.cache_specs]
        self.groups = CacheGroups(self._cache_specs)
        self.states = (
            RecurrentStates(self.groups, limits, device, model.dtype, self.cache_dtype)
            if self.groups.states
            else None
        )
        self.caches: list[KVCache | LatentCache | StateCache] = []
        """The model's layers', and then the drafter's."""
        block_pages = self.states.block_pages if self.states else self.groups.packs
        self.inputs = StepInputs(
            [shape, *self.footprint.shapes], len(self.groups), limits, device, block_pages
        )
        self.logits = zeros((limits.sample_rows, shape.vocab_size), model.logits_dtype, device)
        self.sample_ladder = graphs.ladder(limits.sample_rows)
        self._step_ladder = graphs.ladder(limits.step_tokens)
        self.hidden = zeros((limits.step_tokens, shape.hidden_size), model.dtype, device)
        self._picks = self.inputs.picks(limits.sample_rows)
        self._sample_rows = self.inputs.sample_rows(limits.sample_rows)
        self._prunes = limits.step_tokens >= 4 * limits.sample_rows and not self.footprint.reads_states
        self._has_embeds = np.zeros(limits.slots, bool)

    def allocate_cache(self, blocks: int, allocate: Allocator = zeros) -> None:
        """The layers that have the same room in their groups share one tensor of blocks."""
        model, groups = self.model, self.groups
        if self.states:
            paged, recurrent = self.states.allocate(blocks, self.inputs.block_tables[0], allocate)
            self.caches = [
                (recurrent if isinstance(one, StateSpec) else paged).pop(0) for one in self._cache_specs
            ]
            return
        block_size, tables = self.limits.block_size, list(self.inputs.block_tables)
        if groups.specs[0].is_latent:

            def pages(width: int) -> torch.Tensor:
                return allocate((blocks, block_size, width), self.cache_dtype, model.device)

            self.caches = [
                LatentCache(pages(spec.head_size + spec.rotary_size), pages(spec.index_size), tables[0])
                for spec in groups.specs
            ]
            return
        size = (2, blocks * block_size * groups.room // 2)
        pools = [allocate(size, self.cache_dtype, model.device) for _ in range(groups.layers_per_group)]
        self.caches = []
        for spec, (group, index) in zip(groups.specs, groups.places, strict=True):
            room, first = divmod(index, groups.packs[group])
            keys, values = pools[room].view(2, -1, spec.kv_heads, block_size, spec.head_size)[:, first:]
            self.caches.append(KVCache(keys, values, tables[group]))

    def cache_tensors(self) -> list[torch.Tensor]:
        """All of the cache's memory, once. Each tensor has an equal part for each block."""
        if self.states:
            return [self.states.blocks]
        latent = [tensor for one in self.caches if isinstance(one, LatentCache) for tensor in one[:2]]
        rooms = {}  # A room's first layer has a view of all of it.
        for cache, (group, index) in zip(self.caches, self.groups.places, strict=True):
            room, first = divmod(index, self.groups.packs[group])
            if isinstance(cache, KVCache) and first == 0:
                rooms[room] = cache[:2]
        return latent or [tensor for room in rooms.values() for tensor in room]

    @property
    def step_shapes(self) -> list[tuple[int, bool]]:
        """Every `Forward.shape`, the largest first so that the others' graphs fit in its memory."""
        ladders = {True: self._step_ladder, False: self.sample_ladder}
        return [(rows, prefill) for prefill, ladder in ladders.items() for rows in reversed(ladder.sizes)]

    def warm_up(self) -> None:
        """Compile and capture every size."""
        if self._prunes:
            rows = self.limits.step_tokens
            self.graphs.prepare(("pruned", rows, True), partial(self._pruned_body, rows, True))
        for rows, prefill in self.step_shapes:
            self._prepare_body(rows, prefill)
        for rows in reversed(self.sample_ladder.sizes):
            self.graphs.prepare(("head", rows), partial(self._head, rows))

    def stage(self, plan: StepPlan, admitted: list[SlotState], states: Mapping[int, SlotState]) -> StepRows:
        staged = self.inputs.stage(plan, admitted, states)
        if self.states:
            self.states.stage(plan, staged)
        for state in admitted:
            self._has_embeds[state.slot] = bool(state.job.input_embeds or state.job.tiles)
        return staged

    def forward(self, staged: StepRows, prefill: bool) -> Forward:
        rows = (self._step_ladder if prefill else self.sample_ladder).fit(staged.row_count)
        name, body = self._choose_body(staged, rows)
        if embeds := self._embeds(staged):
            body(rows, prefill, embeds)  # the same kernels, outside their graph
        else:
            self.graphs.run((name, rows, prefill), partial(body, rows, prefill))
        samples = staged.sample_count and self.sample_ladder.fit(staged.sample_count)
        if samples:
            self.graphs.run(("head", samples), partial(self._head, samples))
        return Forward(staged, self.hidden, self.logits[:samples], self._picks, (rows, prefill))

    def _choose_body(self, staged: StepRows, rows: int) -> tuple[str, Callable[..., None]]:
        """A long prefill is made of full steps, so only those have a pruned graph too."""
        if self.loras and self.loras.stage(staged, rows):
            return "adapted", self._adapted_body
        is_full = rows == self.limits.step_tokens
        if self._prunes and is_full and not any(state.scores_prompt for state in staged.states):
            return "pruned", self._pruned_body
        return "body", self._body

    def _embeds(self, rows: StepRows) -> Embeds:
        """Those of images, and those that a caller gave in place of a prompt."""
        embeds: Embeds = []
        for index in self._has_embeds[rows.slots].nonzero()[0].tolist():
            chunk, job, row = rows.chunks[index], rows.states[index].job, int(rows.first_rows[index])
            count = min(chunk.length, len(job.input_ids) - chunk.start)
            if self.images and job.tiles:
                embeds += self.images.embeds(job, chunk, row)
            elif count > 0:
                vectors = np.frombuffer(embeds_within(job, chunk.start, chunk.start + count), "<f4")
                embeds.append((row, upload(vectors.reshape(count, -1), self.model.device, np.float32)))
        return embeds

    def _prepare_body(self, rows: int, prefill: bool) -> None:
        if self.loras:
            self.graphs.prepare(("adapted", rows, prefill), partial(self._adapted_body, rows, prefill))
        self.graphs.prepare(("body", rows, prefill), partial(self._body, rows, prefill))

    def _adapted_body(self, rows: int, prefill: bool, embeds: Embeds | None = None) -> None:
        assert self.loras is not None
        with self.loras.applied(rows):
            self._body(rows, prefill, embeds)

    def _pruned_body(self, rows: int, prefill: bool, embeds: Embeds | None = None) -> None:
        """It finishes only the rows that are sampled."""
        self._body(rows, prefill, embeds, self._picks)

    def _body(
        self, rows: int, prefill: bool, embeds: Embeds | None = None, wanted: torch.Tensor | None = None
    ) -> None:
        layout = self.inputs.layout(rows, prefill=prefill, wanted=wanted)
        place_rows(self.inputs.lengths, self._sample_rows, layout)
        if self.states:
            layout = replace(layout, scans=self.states.scans(layout))
        token_ids = self.inputs.tokens[layout.slots, layout.positions]
        hidden = self.hidden[:rows]
        self.model.embed(token_ids, hidden)
        for row, vectors in embeds or ():
            hidden[row : row + len(vectors)] = vectors
        self.model.run_layers(self.caches[: len(self.model.cache_specs)], layout, hidden)

    def _head(self, rows: int) -> None:
        self.model.project(self.hidden.index_select(0, self.inputs.picks(rows)), self.logits[:rows])
