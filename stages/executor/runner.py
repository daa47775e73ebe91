"""Launches a step's forward pass. It never waits for the device."""

from functools import partial
from typing import NamedTuple

import torch

from tokenbus.kernels.layout import KVCache
from tokenbus.stages.executor.device import Graphs, zeros
from tokenbus.stages.executor.embeds import Given, InputEmbeds
from tokenbus.stages.executor.inputs import StepInputs, StepRows
from tokenbus.stages.executor.limits import Limits
from tokenbus.stages.executor.lora.stack import Stack
from tokenbus.stages.executor.models.model import Model
from tokenbus.stages.executor.plan import StepPlan
from tokenbus.stages.executor.vision.encoder import TileEncoder


class Forward(NamedTuple):
    """A launched forward pass. Its tensors are valid until the next one."""

    rows: StepRows
    hidden: torch.Tensor
    logits: torch.Tensor
    """One row for each sample, and padding after them."""
    picks: torch.Tensor
    """For each row of `logits`, its row of `hidden`."""


class Runner:
    def __init__(
        self,
        model: Model,
        limits: Limits,
        graphs: Graphs,
        stack: Stack | None = None,
        images: TileEncoder | None = None,
    ) -> None:
        shape, device = model.shape, model.device
        self.model, self.limits, self.stack = model, limits, stack
        self.inputs = StepInputs(shape, limits, device, model.dtype)
        self.logits = zeros((limits.sample_rows, shape.vocab_size), model.logits_dtype, device)
        self.sample_ladder = graphs.ladder(limits.sample_rows)
        self._step_ladder = graphs.ladder(limits.step_tokens)
        self._hidden = zeros((limits.step_tokens, shape.hidden_size), model.dtype, device)
        self._picks = self.inputs.picks(limits.sample_rows)
        self._embeds = InputEmbeds(limits.slots, device, images)
        self._block_size = limits.block_size
        self._graphs = graphs
        self._caches: list[KVCache] = []

    def allocate_cache(self, blocks: int) -> None:
        model = self.model
        size = (blocks, model.shape.kv_heads, self._block_size, model.shape.head_size)
        self._caches = [KVCache(*zeros((2, *size), model.dtype, model.device)) for _ in model.layers]

    def warm_up(self) -> None:
        """Compile and capture every size, the largest first so that the others fit in its memory."""
        for rows in reversed(self._step_ladder.sizes):
            self._prepare_body(rows, True)
        for rows in reversed(self.sample_ladder.sizes):
            self._prepare_body(rows, False)
            self._graphs.prepare(("head", rows), partial(self._head, rows))

    def forward(self, plan: StepPlan) -> Forward:
        staged, prefill = self.inputs.stage(plan), bool(plan.prefills)
        rows = (self._step_ladder if prefill else self.sample_ladder).fit(staged.row_count)
        adapted = self.stack and self.stack.stage(plan.admitted, staged, rows)
        name, body = ("adapted", self._adapted_body) if adapted else ("body", self._body)
        if given := self._embeds.given(plan.admitted, staged):
            body(rows, prefill, given)  # the same kernels, outside their graph
        else:
            self._graphs.run((name, rows, prefill), partial(body, rows, prefill))
        samples = staged.sample_count and self.sample_ladder.fit(staged.sample_count)
        if samples:
            self._graphs.run(("head", samples), partial(self._head, samples))
        return Forward(staged, self._hidden, self.logits[:samples], self._picks)

    def _prepare_body(self, rows: int, prefill: bool) -> None:
        if self.stack:
            self._graphs.prepare(("adapted", rows, prefill), partial(self._adapted_body, rows, prefill))
        self._graphs.prepare(("body", rows, prefill), partial(self._body, rows, prefill))

    def _adapted_body(self, rows: int, prefill: bool, given: Given | None = None) -> None:
        assert self.stack is not None
        with self.stack.applied(rows):
            self._body(rows, prefill, given)

    def _body(self, rows: int, prefill: bool, given: Given | None = None) -> None:
        layout = self.inputs.layout(rows, prefill=prefill)
        token_ids = self.inputs.tokens[layout.slots, layout.positions]
        hidden = self._hidden[:rows]
        self.model.embed(token_ids, hidden)
        for row, vectors in given or ():
            hidden[row : row + len(vectors)] = vectors
        self.model.run_layers(self._caches, layout, hidden)

    def _head(self, rows: int) -> None:
        self.model.project(self._hidden.index_select(0, self.inputs.picks(rows)), self.logits[:rows])
