"""Forces the closing phrase when a sequence's thinking is out of budget.

It exists only for a model with markers. A sequence without a limit is never scanned, unless
`end_thinking` gives it one.
"""

from collections import abc

import torch

from tokenbus.kernels.budget import force_phrase, scan_history
from tokenbus.kernels.budget_state import Field, RuleTable
from tokenbus.schemas.model import Markers
from tokenbus.schemas.thinking import Rule, State, first_position
from tokenbus.stages.executor.device import upload
from tokenbus.stages.executor.inputs import StepInputs
from tokenbus.stages.executor.sampling.concern import Concern
from tokenbus.stages.executor.sequence import Sequence

_NO_LIMIT = [-1] * len(Field)


class ThinkingBudget(Concern):
    def __init__(self, inputs: StepInputs, markers: Markers, pieces: abc.Sequence[bytes]) -> None:
        slots, device = len(inputs.tokens), inputs.tokens.device
        super().__init__(slots)
        self.markers = markers
        self._inputs = inputs
        self._rule = RuleTable.build(Rule(markers, pieces), device)
        self._scans = upload([_NO_LIMIT] * slots, device)

    def wanted_by(self, sequence: Sequence) -> bool:
        thinking = sequence.job.thinking
        return thinking is not None and (
            min(thinking.budget, thinking.close_at, sequence.close_thinking_at) < sequence.max_len
        )

    def admit(self, sequences: list[Sequence]) -> list[Sequence]:
        was_used = [sequence for sequence in sequences if self._used[sequence.slot]]
        users = super().admit(sequences)
        scans = {sequence.slot: _NO_LIMIT for sequence in was_used}
        scans |= {sequence.slot: self._new_scan(sequence) for sequence in users}
        device = self._scans.device
        if scans:
            self._scans[upload(list(scans), device)] = upload(list(scans.values()), device)
        if users:
            histories = upload([[sequence.slot, sequence.length] for sequence in users], device)
            longest = max(sequence.length - scans[sequence.slot][Field.POSITION] for sequence in users)
            scan_history(self._scans, histories, longest, self._inputs.tokens, self._rule)
        return users

    def apply(self, logits: torch.Tensor) -> None:
        """Needs nothing from the host, so it runs inside the sampler's graph."""
        inputs = self._inputs
        force_phrase(logits, inputs.sample_rows(len(logits)), self._scans, inputs.tokens, self._rule)

    def _new_scan(self, sequence: Sequence) -> list[int]:
        job, thinking = sequence.job, sequence.job.thinking
        assert thinking is not None
        scan = {
            Field.STATE: self._rule.numbers[State(job.text.parse_tools, thinking.phrase)],
            Field.POSITION: first_position(self.markers, job.input_ids, thinking),
            Field.SPENT: 0,
            Field.BUDGET: thinking.budget,
            Field.CLOSE_AT: min(thinking.close_at, sequence.close_thinking_at),
        }
        return [scan[field] for field in Field]
