"""The repetition, frequency and presence penalties, from running counts of each slot's tokens."""

import numpy as np
import torch

from tokenbus.kernels.logits import penalize
from tokenbus.stages.executor.device import SlotColumn, upload, zeros
from tokenbus.stages.executor.inputs import StepInputs, StepRows
from tokenbus.stages.executor.sampling.concern import Concern
from tokenbus.stages.executor.sequence import Sequence


def _penalties(sequence: Sequence) -> tuple[float, float, float]:
    params = sequence.job.sampling
    return params.repetition_penalty, params.frequency_penalty, params.presence_penalty


class Penalties(Concern):
    def __init__(self, inputs: StepInputs, vocab_size: int) -> None:
        slots, device = len(inputs.tokens), inputs.tokens.device
        super().__init__(slots)
        self._inputs = inputs
        self._amounts = SlotColumn((slots, 3), np.float32, device)
        self._seen = zeros((slots, vocab_size), torch.int32, device)
        self._counted = [0] * slots

    def wanted_by(self, sequence: Sequence) -> bool:
        return _penalties(sequence) != (1, 0, 0)

    def admit(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence in sequences:
            self._amounts.host[sequence.slot] = _penalties(sequence)
        users = super().admit(sequences)
        for sequence in users:
            prompt = self._inputs.tokens[
                sequence.slot, : 0 if sequence.job.input_embeds else sequence.prompt_len
            ]
            self._seen[sequence.slot].zero_().index_fill_(0, prompt.long(), 1)
            self._counted[sequence.slot] = 0
        if self._used.any():
            self._amounts.push()
        return users

    def apply(self, logits: torch.Tensor, rows: StepRows) -> None:
        if not (users := self.users(rows)):
            return
        places: list[int] = []
        for _, chunk in users:
            output = chunk.sequence.output
            places += [chunk.slot * logits.shape[1] + token for token in output[self._counted[chunk.slot] :]]
            self._counted[chunk.slot] = len(output)
        if places:
            twos = self._seen.new_full([len(places)], 2)
            self._seen.view(-1).index_add_(0, upload(places, logits.device, np.int64), twos)
        inputs = self._inputs
        penalize(logits, inputs.sample_rows(len(logits)), self._amounts.device, self._seen, inputs.tokens)
