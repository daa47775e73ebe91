"""The sizes that the executor's tables and buffers are built for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    slots: int
    step_tokens: int
    max_model_len: int
    block_size: int
    drafts: int = 0

    @property
    def sample_rows(self) -> int:
        """The most rows that a step decodes, and the most that it samples."""
        return min(self.slots * (1 + self.drafts), self.step_tokens)

    @property
    def blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)
