"""`logit_bias`, `min_tokens`, and the repetition, frequency and presence penalties."""

import numpy as np
import torch

from tokenbus.kernels.layout import SampleRows
from tokenbus.kernels.sampling.logits import penalize
from tokenbus.stages.executor.sampling.processor import LogitsProcessor
from tokenbus.stages.executor.worker.device import SlotColumn, upload, zeros
from tokenbus.stages.executor.worker.inputs import SlotState, StepInputs, StepRows

_HELD_BACK = -1e9
"""Finite, so that a grammar that allows nothing but EOS can still end."""
_NO_PENALTIES = (1, 0, 0)


class LogitBias(LogitsProcessor):
    """It also holds back stop tokens until `min_tokens` are out."""

    def applies_to(self, state: SlotState) -> bool:
        return bool(state.job.sampling.logit_bias or state.job.stop.min_tokens)

    def apply(self, logits: torch.Tensor, rows: StepRows) -> None:
        indices: list[int] = []
        amounts: list[float] = []
        for state, row, samples in self.targets(rows):
            stop = state.job.stop
            for draft in range(samples):
                bias = dict(state.job.sampling.logit_bias)
                if len(state.output) + draft < stop.min_tokens:
                    bias |= dict.fromkeys([*stop.token_ids, *stop.eos_token_ids], _HELD_BACK)
                indices += [(row + draft) * logits.shape[1] + token for token in bias]
                amounts += bias.values()
        if indices:
            added = upload(amounts, logits.device, np.float32).to(logits.dtype)
            logits.view(-1).index_add_(0, upload(indices, logits.device, np.int64), added)


class Penalties(LogitsProcessor):
    def __init__(self, inputs: StepInputs, vocab_size: int) -> None:
        slots, device = len(inputs.tokens), inputs.tokens.device
        super().__init__(slots)
        self._inputs = inputs
        self._amounts = SlotColumn((slots, 3), np.float32, device)
        self._amounts.host[:] = _NO_PENALTIES
        self._amounts.push()
        self._seen = zeros((slots, vocab_size), torch.int32, device)
        """For each slot and token: 1 if the prompt has it, plus 2 for each time that the output has."""
        self._counted = SlotColumn(slots, np.int32, device)
        """The length of each sequence, as far as `_seen` has it."""

    def applies_to(self, state: SlotState) -> bool:
        return _penalties(state) != _NO_PENALTIES

    def admit(self, states: list[SlotState]) -> list[SlotState]:
        for state in states:
            self._amounts.host[state.slot] = _penalties(state)
        was_used = self._used.any()
        penalized = super().admit(states)
        for state in penalized:
            prompt = self._inputs.tokens[state.slot, : 0 if state.job.input_embeds else state.prompt_len]
            self._seen[state.slot].zero_().index_fill_(0, prompt.long(), 1)
            self._counted.host[state.slot] = state.prompt_len
        if was_used or penalized:
            self._amounts.push()
        return penalized

    def apply(self, logits: torch.Tensor, rows: StepRows) -> None:
        if not (targets := self.targets(rows)):
            return
        indices: list[int] = []
        counted = self._counted.host
        for state, _, _ in targets:
            new = state.output[counted[state.slot] - state.prompt_len :]
            indices += [state.slot * logits.shape[1] + token for token in new]
            counted[state.slot] = state.prompt_len + len(state.output)
        self._counted.push()
        if indices:
            twos = self._seen.new_full([len(indices)], 2)
            self._seen.view(-1).index_add_(0, upload(indices, logits.device, np.int64), twos)
        inputs = self._inputs
        penalize(logits, inputs.sample_rows(len(logits)), self._amounts.device, self._seen, inputs.tokens)

    def apply_to_drafts(self, logits: torch.Tensor, rows: SampleRows) -> None:
        """Needs nothing from the host. The tokens that it has yet to read count as drafts."""
        unread = rows.positions + 1 - self._counted.device[rows.slots]
        penalize(logits, rows._replace(drafts=unread), self._amounts.device, self._seen, self._inputs.tokens)


def _penalties(state: SlotState) -> tuple[float, float, float]:
    params = state.job.sampling
    return params.repetition_penalty, params.frequency_penalty, params.presence_penalty
