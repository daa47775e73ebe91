"""What the sampler's logits processors share. One that no row of a step uses does no work."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from tokenbus.stages.executor.worker.inputs import SlotState, StepRows


class Target(NamedTuple):
    """A sequence's rows of logits: its first, and one more for each draft."""

    state: SlotState
    row: int
    samples: int


class LogitsProcessor(ABC):
    def __init__(self, slots: int) -> None:
        self._used = np.zeros(slots, bool)

    @abstractmethod
    def applies_to(self, state: SlotState) -> bool: ...

    def admit(self, states: list[SlotState]) -> list[SlotState]:
        """Take sequences whose tokens have just reached the device, and return those that it applies to."""
        for state in states:
            self._used[state.slot] = self.applies_to(state)
        return [state for state in states if self._used[state.slot]]

    def used_in(self, rows: StepRows) -> bool:
        return bool(self._used[rows.sampled_slots].any())

    def targets(self, rows: StepRows) -> list[Target]:
        if not np.count_nonzero(used := self._used[rows.sampled_slots]):
            return []
        pairs = zip(rows.sampled[used].tolist(), rows.first_samples[used].tolist(), strict=True)
        return [Target(rows.states[index], row, rows.chunks[index].samples) for index, row in pairs]
