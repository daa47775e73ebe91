"""What the scheduler hands to the runner and the sampler: one step's work, which never changes."""

from typing import NamedTuple

from tokenbus.stages.executor.sequence import Sequence


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: Sequence
    tenancy: int
    slot: int
    start: int
    length: int
    samples: int
    """How many of its last rows are sampled: 0 partway through a prefill, else one more than `drafts`."""
    drafts: tuple[int, ...] = ()
    """Guesses at what follows the sequence. They are the chunk's last tokens."""

    @property
    def live(self) -> bool:
        """False once the sequence has finished or been preempted: its results are then discarded."""
        return self.tenancy == self.sequence.tenancy


class StepPlan(NamedTuple):
    decodes: list[Chunk]
    """Each is a sequence's latest token, and its drafts."""
    prefills: list[Chunk]
    admitted: list[Sequence]
    """These have just got their slots."""
    new_blocks: list[tuple[int, int, int]]
    """Changes to the block table: slot, index, block."""
