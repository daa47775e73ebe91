"""Drafts: guesses at a sequence's next tokens, which one forward pass then checks.

A draft is accepted when it equals the token sampled at its position. Sampling is seeded by position,
so the output is the same whatever is proposed: a proposer changes only the speed.

Drafts are proposed and accepted on the device, so steps overlap as they do without them. The host learns a
step late whether a sequence's drafts look good, and only then gives them rows.
"""

from typing import Protocol

import torch

from tokenbus.kernels.layout import SampleRows
from tokenbus.kernels.sampling.ngram import propose_ngrams
from tokenbus.stages.executor.worker.inputs import StepInputs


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
