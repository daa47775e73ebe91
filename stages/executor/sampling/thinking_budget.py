"""Forces the closing phrase when a sequence's thinking is out of budget.

It exists only for a model with markers. A sequence without a limit is never scanned, unless
`end_thinking` gives it one.
"""

from collections.abc import Sequence

import torch

from tokenbus.kernels.sampling.thinking_budget import draft_phrase, force_phrase, scan_history
from tokenbus.kernels.sampling.thinking_budget_table import Field, RuleTable
from tokenbus.schemas.model import Markers
from tokenbus.schemas.thinking import Rule, State, first_position
from tokenbus.stages.executor.sampling.processor import LogitsProcessor
from tokenbus.stages.executor.worker.device import upload
from tokenbus.stages.executor.worker.inputs import SlotState, StepInputs

_NO_LIMIT = [-1] * len(Field)


class ThinkingBudget(LogitsProcessor):
    def __init__(self, inputs: StepInputs, markers: Markers, pieces: Sequence[bytes]) -> None:
        slots, device = len(inputs.tokens), inputs.tokens.device
        super().__init__(slots)
        self._markers = markers
        self._inputs = inputs
        self._rule = RuleTable.build(Rule(markers, pieces), device)
        self._scans = upload([_NO_LIMIT] * slots, device)

    def applies_to(self, state: SlotState) -> bool:
        thinking = state.job.thinking
        max_len = state.prompt_len + state.job.stop.max_tokens
        return (
            thinking is not None
            and min(thinking.budget, thinking.close_at, state.close_thinking_at) < max_len
        )

    def admit(self, states: list[SlotState]) -> list[SlotState]:
        was_used = [state for state in states if self._used[state.slot]]
        limited = super().admit(states)
        scans = {state.slot: _NO_LIMIT for state in was_used}
        scans |= {state.slot: self._new_scan(state) for state in limited}
        device = self._scans.device
        if scans:
            self._scans[upload(list(scans), device)] = upload(list(scans.values()), device)
        if limited:
            lengths = [(state.slot, state.prompt_len + len(state.output)) for state in limited]
            longest = max(length - scans[slot][Field.POSITION] for slot, length in lengths)
            scan_history(self._scans, upload(lengths, device), longest, self._inputs.tokens, self._rule)
        return limited

    def apply(self, logits: torch.Tensor) -> None:
        """Needs nothing from the host, so it runs inside the sampler's graph."""
        inputs = self._inputs
        force_phrase(logits, inputs.sample_rows(len(logits)), self._scans, inputs.tokens, self._rule)

    def draft(self, count: int, most: int, certain: torch.Tensor) -> None:
        """For the sequences in the first `count` sampled rows. See `draft_phrase`."""
        inputs = self._inputs
        draft_phrase(
            certain, inputs.sample_rows(count), self._scans, inputs.tokens, inputs.lengths, self._rule, most
        )

    def _new_scan(self, state: SlotState) -> list[int]:
        job, thinking = state.job, state.job.thinking
        assert thinking is not None
        scan = {
            Field.STATE: self._rule.numbers[State(job.text.parse_tools, thinking.phrase)],
            Field.POSITION: first_position(self._markers, job.input_ids, thinking),
            Field.SPENT: 0,
            Field.BUDGET: thinking.budget,
            Field.CLOSE_AT: min(thinking.close_at, state.close_thinking_at),
        }
        return [scan[field] for field in Field]
