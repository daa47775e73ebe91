"""Launches a step's sampling: grammar mask, bias, penalties, budget, then the draw.

The budget comes after everything that could outvote it. It and the draw replay as one graph. Sampled
tokens stay on the device for the next step, and a copy sets out for the host.
"""

import itertools
from collections import abc
from dataclasses import dataclass
from functools import partial

import torch

from tokenbus.schemas.base import Failure
from tokenbus.schemas.model import Markers
from tokenbus.schemas.outputs import PositionLogprobs
from tokenbus.stages.executor.device import Fence, Graphs, download, zeros
from tokenbus.stages.executor.inputs import StepRows
from tokenbus.stages.executor.runner import Forward, Runner
from tokenbus.stages.executor.sampling.bias import Bias
from tokenbus.stages.executor.sampling.budget import ThinkingBudget
from tokenbus.stages.executor.sampling.draw import Draw
from tokenbus.stages.executor.sampling.logprobs import Logprobs, PromptScores, Scores
from tokenbus.stages.executor.sampling.mask import GrammarMask
from tokenbus.stages.executor.sampling.penalties import Penalties
from tokenbus.stages.executor.sequence import Sequence


@dataclass(frozen=True)
class Sampled:
    """A step in flight."""

    rows: StepRows
    tokens: torch.Tensor
    scored_rows: list[int]
    scores: Scores | None
    prompt_scores: dict[Sequence, PromptScores]
    failures: dict[Sequence, Failure]
    fence: Fence

    def read(self) -> tuple[list[int], dict[int, PositionLogprobs]]:
        """Wait for the device. Returns the token of each row, and the logprobs of those that want them."""
        self.fence.wait()
        logprobs = self.scores.read() if self.scores else []
        return self.tokens.tolist(), dict(zip(self.scored_rows, logprobs, strict=True))


class Sampler:
    def __init__(
        self, runner: Runner, graphs: Graphs, markers: Markers | None, pieces: abc.Sequence[bytes]
    ) -> None:
        inputs, (rows, vocab_size) = runner.inputs, runner.logits.shape
        self.mask = GrammarMask(len(inputs.tokens))
        self.budget = ThinkingBudget(inputs, markers, pieces) if markers else None
        self._bias = Bias(len(inputs.tokens))
        self._penalties = Penalties(inputs, vocab_size)
        self._draw = Draw(inputs, vocab_size)
        self._logprobs = Logprobs(runner.model, inputs.tokens)
        self._tokens = zeros([rows], torch.int32, runner.logits.device)
        self._runner = runner
        self._graphs = graphs

    def warm_up(self) -> None:
        budgets = [False, True] if self.budget else [False]
        for variant in itertools.product(reversed(self._runner.sample_ladder.sizes), budgets, [False, True]):
            self._graphs.prepare(("sample", *variant), partial(self._finish, *variant))

    def admit(self, sequences: list[Sequence]) -> None:
        for concern in (self.mask, self._bias, self._penalties, self.budget, self._draw, self._logprobs):
            if concern and sequences:
                concern.admit(sequences)

    def sample(self, forward: Forward) -> Sampled:
        """The previous step must be settled: grammars and penalties need its tokens."""
        rows, logits = forward.rows, forward.logits
        raw = self._logprobs.keep_raw(forward)
        failures = self.mask.apply(logits, rows)
        self._bias.apply(logits, rows)
        self._penalties.apply(logits, rows)
        if len(logits):
            variant = (len(logits), bool(self.budget and self.budget.used_in(rows)), self._draw.used_in(rows))
            self._graphs.run(("sample", *variant), partial(self._finish, *variant))
        return Sampled(
            rows=rows,
            tokens=download(self._tokens[: rows.sample_count]),
            scored_rows=raw.rows if raw else [],
            scores=raw.score(self._tokens) if raw else None,
            prompt_scores=self._logprobs.score_prompts(forward),
            failures=failures,
            fence=Fence(logits.device),
        )

    def _finish(self, rows: int, budgeted: bool, filtered: bool) -> None:
        logits = self._runner.logits[:rows]
        if self.budget and budgeted:
            self.budget.apply(logits)
        self._draw.apply(logits, self._tokens[:rows], filtered=filtered)
