"""Rules out the tokens that a sequence's grammar does not allow."""

from weakref import WeakKeyDictionary

import numpy as np
import torch

from tokenbus.kernels.logits import mask_tokens
from tokenbus.schemas.base import Failure
from tokenbus.stages.executor.device import upload
from tokenbus.stages.executor.grammar import Constraint
from tokenbus.stages.executor.inputs import StepRows
from tokenbus.stages.executor.sampling.concern import Concern
from tokenbus.stages.executor.sequence import Sequence
from tokenbus.stages.grammar import GrammarError


class GrammarMask(Concern):
    def __init__(self, slots: int) -> None:
        super().__init__(slots)
        self.constraints: WeakKeyDictionary[Sequence, Constraint] = WeakKeyDictionary()

    def wanted_by(self, sequence: Sequence) -> bool:
        return sequence in self.constraints

    def apply(self, logits: torch.Tensor, rows: StepRows) -> dict[Sequence, Failure]:
        """Returns the sequences whose grammars failed."""
        failures: dict[Sequence, Failure] = {}
        if not (users := self.users(rows)):
            return failures
        targets = [row + draft for row, chunk in users for draft in range(chunk.samples)]
        masks, at = np.full((len(targets), -(-logits.shape[1] // 32)), -1, np.int32), 0
        for row, chunk in users:
            sequence = chunk.sequence
            try:
                constraint = self.constraints[sequence]
                doubtful = constraint.fill(sequence.output, chunk.drafts, masks[at : at + chunk.samples])
                for draft, tokens in enumerate(doubtful):
                    if tokens:
                        _drop_unless_meant(logits[row + draft], tokens, sequence)
            except GrammarError as error:
                failures[sequence] = grammar_failure(error)
            at += chunk.samples
        mask_tokens(logits, upload(targets, logits.device), upload(masks, logits.device))
        return failures


def _drop_unless_meant(logits: torch.Tensor, tokens: list[int], sequence: Sequence) -> None:
    """Keep a token only if it is the model's likeliest, or the caller has favoured it."""
    favoured = {token for token, bias in sequence.job.sampling.logit_bias if bias > 0}
    if unfavoured := [token for token in tokens if token not in favoured]:
        ids = upload(unfavoured, logits.device)
        logits[ids] = logits[ids].masked_fill(logits[ids] < logits.max(), -torch.inf)


def grammar_failure(error: BaseException) -> Failure:
    return Failure(message=f"The output format could not be enforced: {error}", code="grammar_error")
