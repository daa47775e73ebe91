"""Drafts from a network: a checkpoint's own head, or a smaller model.

A network has a KV cache with the model's blocks, so that prefixes, preemption and the memory budget need
nothing more. `observe` fills it for every row of every step. `propose` then runs a pass for each draft, with
one row a sequence, and draws with the noise that the model will have at that position.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tokenbus.kernels.layout import KVCache, Layout, SampleRows
from tokenbus.kernels.lengths import accept_tokens, place_rows
from tokenbus.stages.executor.kv_cache.specs import CacheSpec
from tokenbus.stages.executor.models.decoder import Decoder
from tokenbus.stages.executor.models.mtp import MtpHead
from tokenbus.stages.executor.sampling.sampler import Sampler
from tokenbus.stages.executor.scheduler.plan import StepPlan
from tokenbus.stages.executor.speculation.drafter import Drafter
from tokenbus.stages.executor.worker.device import Allocator, upload_into, zeros
from tokenbus.stages.executor.worker.inputs import scatter
from tokenbus.stages.executor.worker.runner import Footprint, Forward, Runner


class NetworkDrafter(Drafter):
    def attach(self, runner: Runner, sampler: Sampler) -> None:
        super().attach(runner, sampler)
        limits, device = runner.limits, runner.model.device
        self._ladder = runner.graphs.ladder(min(limits.slots, limits.sample_rows))
        self._lengths = torch.ones_like(runner.inputs.lengths)
        """With the drafts so far."""
        # As long as the step's sampled rows, so that `place_rows` is compiled only once.
        self._host_buffer = np.zeros((4, -(-limits.sample_rows // 16) * 16), np.int32)
        self._buffer = zeros(self._host_buffer.shape, torch.int32, device)
        self._sizes, self._rows = self._buffer[0], SampleRows(*self._buffer[1:, : limits.sample_rows])
        """A pass's sizes and rows. In place of its drafts, a row has its offset from the latest token."""
        self._stage([])

    def warm_up(self, scores: torch.Tensor) -> None:
        graphs = self._runner.graphs
        for rows, prefill in self._runner.step_shapes:
            graphs.prepare(("observe", rows, prefill), partial(self._observe, rows, prefill))
        for rows in reversed(self._ladder.sizes):
            graphs.prepare(("draft", rows), partial(self._draft, rows))

    def propose(self, plan: StepPlan) -> None:
        if plan.guesses:
            self._lengths.copy_(self._runner.inputs.lengths)
        for drafted in range(plan.guesses):
            if slots := [chunk.slot for chunk in plan.decodes if chunk.samples > 1 + drafted]:
                if slots != self._staged:
                    self._stage(slots)
                rows = self._ladder.fit(len(slots))
                self._runner.graphs.run(("draft", rows), partial(self._draft, rows))

    def observe(self, forward: Forward, scores: torch.Tensor) -> None:
        self._runner.graphs.run(("observe", *forward.shape), partial(self._observe, *forward.shape))

    @abstractmethod
    def _follow(self, layout: Layout, token_ids: torch.Tensor) -> None:
        """Store the KV of a step's rows."""

    @abstractmethod
    def _predict(self, layout: Layout, token_ids: torch.Tensor) -> torch.Tensor:
        """The logits of what follows each token."""

    def _stage(self, slots: list[int]) -> None:
        self._staged = slots
        sizes, row_slots, _, offsets = self._host_buffer
        sizes[0], row_slots[:], offsets[:] = len(slots), -1, 0
        row_slots[: len(slots)], offsets[: len(slots)] = slots, -self.footprint.lookahead
        upload_into(self._buffer, self._host_buffer)

    def _observe(self, rows: int, prefill: bool) -> None:
        inputs = self._runner.inputs
        layout = inputs.layout(rows, prefill=prefill)
        self._follow(layout, inputs.tokens[layout.slots, layout.positions + self.footprint.lookahead])

    def _draft(self, rows: int) -> None:
        inputs, slots, positions = self._runner.inputs, self._rows.slots[:rows], self._rows.positions[:rows]
        layout = replace(
            inputs.layout(rows, prefill=False), slots=slots, positions=positions, sizes=self._sizes
        )
        place_rows(self._lengths, self._rows, layout)
        latest = SampleRows(slots, positions + self.footprint.lookahead, torch.zeros_like(slots))
        logits = self._predict(layout, inputs.tokens[slots, latest.positions])
        drawn, counts = torch.empty_like(slots), torch.empty_like(slots)
        self._sampler.draw_drafts(logits, latest, drawn)
        accept_tokens(drawn, latest, inputs.tokens, self._lengths, counts)


class HeadDrafter(NetworkDrafter):
    """Its row at a position joins the model's state there with the next token."""

    def __init__(self, head: MtpHead) -> None:
        self._head = head
        self.footprint = Footprint(cache_specs=(head.cache_spec,), lookahead=1, reads_states=True)

    def attach(self, runner: Runner, sampler: Sampler) -> None:
        super().attach(runner, sampler)
        model = runner.model
        self._states = zeros((runner.limits.slots + 1, model.shape.hidden_size), model.dtype, model.device)
        """For each slot, the state that its latest token or draft was drawn from. Slot -1 takes the rest."""

    def _follow(self, layout: Layout, token_ids: torch.Tensor) -> None:
        runner = self._runner
        states = runner.model.last_states(runner.hidden[: len(token_ids)])
        is_latest = layout.positions + 2 == runner.inputs.lengths[layout.slots]
        self._states[layout.slots.where(is_latest, -1)] = states
        self._head.store(states, token_ids, runner.caches[-1], layout)

    def _predict(self, layout: Layout, token_ids: torch.Tensor) -> torch.Tensor:
        runner = self._runner
        logits = runner.logits[: len(token_ids)]  # The last step is done with them.
        states = self._head.predict(self._states[layout.slots], token_ids, runner.caches[-1], layout, logits)
        self._states[layout.slots] = states
        return logits


class ModelDrafter(NetworkDrafter):
    """Its layers have another shape than the model's, so their KV lies in tensors of their own."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._specs = [spec for spec in model.cache_specs if isinstance(spec, CacheSpec)]
        self.footprint = Footprint.of_draft_model(model, model.dtype)

    def attach(self, runner: Runner, sampler: Sampler) -> None:
        super().attach(runner, sampler)
        model, width = self._model, runner.model.shape.vocab_size
        self._tables = torch.zeros_like(runner.inputs.block_tables)
        self._logits = zeros(
            (self._ladder.sizes[-1], model.shape.vocab_size), model.logits_dtype, model.device
        )
        self._shared_ids = min(width, model.shape.vocab_size)
        """Models pad one vocabulary to different sizes."""

    def allocate_cache(self, blocks: int, allocate: Allocator) -> None:
        model, block_size = self._model, self._runner.limits.block_size
        sizes = [(2, blocks, spec.kv_heads, block_size, spec.head_size) for spec in self._specs]
        pools = [allocate(size, model.dtype, model.device) for size in sizes]
        self._caches = [KVCache(pool[0], pool[1], self._tables[0]) for pool in pools]

    def cache_tensors(self) -> list[torch.Tensor]:
        return [tensor for cache in self._caches for tensor in cache[:2]]

    def propose(self, plan: StepPlan) -> None:
        scatter(self._tables, plan.new_blocks)
        super().propose(plan)

    def _follow(self, layout: Layout, token_ids: torch.Tensor) -> None:
        self._run(layout, token_ids)

    def _predict(self, layout: Layout, token_ids: torch.Tensor) -> torch.Tensor:
        own, logits = self._logits[: len(token_ids)], self._runner.logits[: len(token_ids)]
        self._model.project(self._run(layout, token_ids), own)
        if own.shape == logits.shape:
            return own
        logits[:, : self._shared_ids], logits[:, self._shared_ids :] = own[:, : self._shared_ids], -torch.inf
        return logits

    def _run(self, layout: Layout, token_ids: torch.Tensor) -> torch.Tensor:
        model = self._model
        hidden = token_ids.new_empty(len(token_ids), model.shape.hidden_size, dtype=model.dtype)
        model.embed(token_ids.clamp(max=self._shared_ids - 1), hidden)
        model.run_layers(self._caches, layout, hidden)
        return hidden
