"""The life cycle that the sampler's concerns share. One that no row of a step uses does no work."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from tokenbus.stages.executor.inputs import StepRows
from tokenbus.stages.executor.plan import Chunk
from tokenbus.stages.executor.sequence import Sequence


class User(NamedTuple):
    row: int
    """The chunk's first row of logits."""
    chunk: Chunk


class Concern(ABC):
    def __init__(self, slots: int) -> None:
        self._used = np.zeros(slots, bool)

    @abstractmethod
    def wanted_by(self, sequence: Sequence) -> bool: ...

    def admit(self, sequences: list[Sequence]) -> list[Sequence]:
        """These have new slots, and their tokens are on the device. Returns those that use the concern."""
        for sequence in sequences:
            self._used[sequence.slot] = self.wanted_by(sequence)
        return [sequence for sequence in sequences if self._used[sequence.slot]]

    def used_in(self, rows: StepRows) -> bool:
        return bool(self._used[rows.sampled_slots].any())

    def users(self, rows: StepRows) -> list[User]:
        indices = self._used[rows.sampled_slots].nonzero()[0].tolist()
        users = (User(int(rows.first_samples[index]), rows.sampled[index]) for index in indices)
        return [user for user in users if user.chunk.live]
