"""Drafts that repeat what followed the last few tokens, where a sequence has had those before."""

from functools import partial

import torch

from tokenbus.kernels.sampling.ngram import propose_ngrams
from tokenbus.stages.executor.scheduler.plan import StepPlan
from tokenbus.stages.executor.speculation.drafter import Drafter
from tokenbus.stages.executor.worker.runner import Forward


class NgramDrafter(Drafter):
    least_score = 3
    """The score is the length of the match. Two tokens often recur by chance."""

    def warm_up(self, scores: torch.Tensor) -> None:
        for rows in self._runner.sample_ladder.sizes:
            self._runner.graphs.prepare(("ngram", rows), partial(self._search, rows, scores))

    def propose(self, plan: StepPlan) -> None:
        """The search that scored a sequence has also written its drafts."""

    def observe(self, forward: Forward, scores: torch.Tensor) -> None:
        if rows := len(forward.logits):
            self._runner.graphs.run(("ngram", rows), partial(self._search, rows, scores))

    def _search(self, rows: int, scores: torch.Tensor) -> None:
        inputs, count = self._runner.inputs, self._runner.limits.drafts
        propose_ngrams(inputs.tokens, inputs.lengths, inputs.sample_rows(rows), count, scores)
