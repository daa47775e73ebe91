"""Forces the closing phrase when a sequence's thinking is out of budget.

It exists only for a model with markers. A sequence without a limit is never scanned, unless
`end_thinking` gives it one.
"""

from collections import abc

import torch

from tokenbus.kernels.budget import force_phrase, scan_history
from tokenbus.kernels.budget_state import Field, MarkerTable
from tokenbus.schemas.model import Markers
from tokenbus.stages.executor.device import upload
from tokenbus.stages.executor.inputs import StepInputs
from tokenbus.stages.executor.sampling.concern import Concern
from tokenbus.stages.executor.sequence import Sequence

_NO_LIMIT = [-1] * len(Field)


class ThinkingBudget(Concern):
    def __init__(self, inputs: StepInputs, markers: Markers, pieces: abc.Sequence[bytes]) -> None:
        slots, device = len(inputs.tokens), inputs.tokens.device
        super().__init__(slots)
        self.phrase = markers.force
        self._inputs = inputs
        self._markers = MarkerTable.build(
            markers.start, markers.end, markers.tool, markers.force, pieces, device
        )
        self._states = upload([_NO_LIMIT] * slots, device)

    def wanted_by(self, sequence: Sequence) -> bool:
        thinking = sequence.job.thinking
        return thinking is not None and (
            min(thinking.budget, thinking.close_at, sequence.close_thinking_at) < sequence.max_len
        )

    def admit(self, sequences: list[Sequence]) -> list[Sequence]:
        was_used = [sequence for sequence in sequences if self._used[sequence.slot]]
        users = super().admit(sequences)
        states = {sequence.slot: _NO_LIMIT for sequence in was_used}
        states |= {sequence.slot: _unscanned(sequence) for sequence in users}
        device = self._states.device
        if states:
            self._states[upload(list(states), device)] = upload(list(states.values()), device)
        if users:
            slots = upload([sequence.slot for sequence in users], device)
            scan_history(self._states, slots, self._inputs.tokens, self._markers)
        return users

    def apply(self, logits: torch.Tensor) -> None:
        """Needs nothing from the host, so it runs inside the sampler's graph."""
        inputs = self._inputs
        force_phrase(logits, inputs.sample_rows(len(logits)), self._states, inputs.tokens, self._markers)


def _unscanned(sequence: Sequence) -> list[int]:
    thinking = sequence.job.thinking
    assert thinking is not None
    known = {
        Field.SCAN_FROM: thinking.scan_from,
        Field.PROMPT_LEN: sequence.prompt_len,
        Field.BUDGET: thinking.budget,
        Field.CLOSE_AT: min(thinking.close_at, sequence.close_thinking_at),
        Field.SCANNED: sequence.length,
    }
    return [known.get(field, 0) for field in Field]
