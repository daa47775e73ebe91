"""The interface of a kind of drafts, and the part of a step that all kinds share.

    propose → the model's forward pass → sampling and acceptance → observe

Drafts are written after a sequence's tokens on the device, so steps overlap as they do without them.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch

from tokenbus.stages.executor.sampling.sampler import Sampler
from tokenbus.stages.executor.scheduler.plan import Outlook, StepPlan
from tokenbus.stages.executor.worker.device import Allocator, Fence, download, zeros
from tokenbus.stages.executor.worker.inputs import StepRows
from tokenbus.stages.executor.worker.runner import Footprint, Forward, Runner


class Drafter(ABC):
    footprint = Footprint()
    least_score = 0
    """A sequence that `observe` scores lower gets no drafts. 0 is for a drafter that gives no scores."""

    def attach(self, runner: Runner, sampler: Sampler) -> None:
        """Make buffers. The runner was built for `footprint`, and has no cache yet."""
        self._runner, self._sampler = runner, sampler

    def allocate_cache(self, blocks: int, allocate: Allocator) -> None:  # noqa: B027
        """Called after the runner's."""

    def cache_tensors(self) -> list[torch.Tensor]:
        """Like the runner's, for a cache of its own."""
        return []

    @abstractmethod
    def warm_up(self, scores: torch.Tensor) -> None:
        """Compile and capture."""

    @abstractmethod
    def propose(self, plan: StepPlan) -> None:
        """Write up to `plan.guesses` drafts for each decode that has rows for them. Every step calls it."""

    @abstractmethod
    def observe(self, forward: Forward, scores: torch.Tensor) -> None:
        """Follow a step whose tokens have been accepted. A sequence's score goes at its first sampled row."""


class Speculation:
    """Runs a drafter, replaces its guesses where the thinking budget makes a token certain, and reports."""

    def __init__(self, drafter: Drafter, runner: Runner, sampler: Sampler) -> None:
        drafter.attach(runner, sampler)
        self.drafter = drafter
        self._inputs, self._sampler, self._most = runner.inputs, sampler, runner.limits.most_drafts
        self._outlook = zeros((2, runner.limits.sample_rows), torch.int32, runner.model.device)
        """At each sequence's first sampled row: its score, and its number of certain tokens."""
        self._in_flight: tuple[torch.Tensor, Fence, bool] | None = None
        self._drafts: tuple[torch.Tensor, Fence] | None = None

    def warm_up(self) -> None:
        self.drafter.warm_up(self._outlook[0])

    def propose(self, plan: StepPlan, rows: StepRows) -> None:
        """Call it before the forward pass, with the step staged."""
        self.drafter.propose(plan)
        if rows.sample_count == len(rows.sampled):
            return
        self._draft_phrases(rows, sum(chunk.samples for chunk in plan.decodes))
        if self._sampler.mask.used_in(rows):
            slots, _, drafts = self._inputs.sample_rows(rows.sample_count)
            tokens = self._inputs.tokens[slots, self._inputs.lengths[slots] - 1 + drafts]
            self._drafts = download(tokens), Fence(tokens.device)

    def show_drafts(self, rows: StepRows) -> None:
        """Tell the grammars this step's drafts. The device has the forward pass to run meanwhile."""
        if self._drafts:
            (tokens, fence), self._drafts = self._drafts, None
            fence.wait()
            for state, row, samples in self._sampler.mask.targets(rows):
                state.drafts = tokens[row + 1 : row + samples].tolist()

    def observe(self, forward: Forward) -> None:
        """Call it after the sampling."""
        self.drafter.observe(forward, self._outlook[0])
        budgeted = self._draft_phrases(forward.rows, forward.rows.sample_count)
        if budgeted or self.drafter.least_score:
            self._in_flight = download(self._outlook), Fence(self._outlook.device), budgeted

    def read(self, rows: StepRows) -> list[Outlook]:
        """For each sampled chunk of the step that was observed last."""
        if self._in_flight is None:
            return [Outlook(promising=True, certain=0)] * len(rows.sampled)
        (outlook, fence, budgeted), self._in_flight = self._in_flight, None
        fence.wait()
        scores, certain = np.take(outlook.numpy(), rows.first_samples, 1)
        return list(
            map(Outlook, (scores >= self.drafter.least_score).tolist(), (certain * budgeted).tolist())
        )

    def _draft_phrases(self, rows: StepRows, count: int) -> bool:
        """For the first `count` sampled rows. Returns whether any sequence has a budget."""
        budget = self._sampler.budget
        if budget is None or not budget.used_in(rows):
            return False
        budget.draft(count, self._most, self._outlook[1])
        return True
