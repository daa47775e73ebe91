"""Adds `logit_bias`, and holds back stop tokens until `min_tokens` are out."""

import numpy as np
import torch

from tokenbus.stages.executor.device import upload
from tokenbus.stages.executor.inputs import StepRows
from tokenbus.stages.executor.sampling.concern import Concern
from tokenbus.stages.executor.sequence import Sequence

_HELD_BACK = -1e9
"""Finite, so that a grammar that allows nothing but EOS can still end."""


class Bias(Concern):
    def wanted_by(self, sequence: Sequence) -> bool:
        return bool(sequence.job.sampling.logit_bias or (sequence.job.stop.min_tokens and sequence.stop_ids))

    def apply(self, logits: torch.Tensor, rows: StepRows) -> None:
        places: list[int] = []
        amounts: list[float] = []
        for row, chunk in self.users(rows):
            sequence = chunk.sequence
            for draft in range(chunk.samples):
                bias = dict(sequence.job.sampling.logit_bias)
                if len(sequence.output) + draft < sequence.job.stop.min_tokens:
                    bias |= dict.fromkeys(sequence.stop_ids, _HELD_BACK)
                places += [(row + draft) * logits.shape[1] + token for token in bias]
                amounts += bias.values()
        if places:
            added = upload(amounts, logits.device, np.float32).to(logits.dtype)
            logits.view(-1).index_add_(0, upload(places, logits.device, np.int64), added)
