"""Drafts: guesses at a sequence's next tokens, which one forward pass then checks.

A draft is accepted when it equals the token sampled at its position. Sampling is seeded by position,
so the output is the same whatever is proposed: a proposer changes only the speed.

Drafts are proposed and accepted on the device, so steps overlap as they do without them. The host learns a
step late what a sequence's drafts are likely to gain, and gives them rows only if that pays for the step.
"""

from typing import Protocol

import torch
from numpy import int32
from numpy.typing import NDArray

from tokenbus.kernels.layout import SampleRows
from tokenbus.kernels.sampling.ngram import propose_ngrams
from tokenbus.stages.executor.worker.inputs import SlotState, StepInputs

HIT_RATE_MEMORY = 32
"""The hit rate is a moving average over about this many steps."""


class Proposer(Protocol):
    least_score: int
    """Drafts that score less are not worth their rows."""

    def propose(self, inputs: StepInputs, rows: SampleRows, proposals: torch.Tensor) -> None:
        """Write each sequence's drafts after its tokens. This runs inside the sampler's graph.

        At the sequence's first row, `proposals` gets a score, and then the drafts.
        """


class NgramProposer:
    least_score = 3
    """The score is the length of the match. Two tokens often recur by chance."""

    def propose(self, inputs: StepInputs, rows: SampleRows, proposals: torch.Tensor) -> None:
        propose_ngrams(inputs.tokens, inputs.lengths, rows, proposals)


class Speculation:
    """A proposer, and how often its drafts have been right."""

    def __init__(self, proposer: Proposer) -> None:
        self.proposer = proposer
        self._hit_rate = 0.5

    def review(
        self, states: list[SlotState], tokens: list[list[int]], proposals: NDArray[int32]
    ) -> list[float]:
        """Take a step's new tokens and next proposals. Returns how many tokens each proposal should gain.

        A first draft is compared with the sampled token even if it had no row, which costs nothing.
        """
        hits = [
            new[0] == state.drafts[0]
            for state, new in zip(states, tokens, strict=True)
            if state.trusts_drafts
        ]
        if hits:
            self._hit_rate += (sum(hits) / len(hits) - self._hit_rate) / HIT_RATE_MEMORY
        for state, (score, *drafts) in zip(states, proposals.tolist(), strict=True):
            state.drafts, state.trusts_drafts = drafts, score >= self.proposer.least_score
        gain = sum(self._hit_rate**depth for depth in range(1, proposals.shape[1]))
        return [gain * state.trusts_drafts for state in states]
