"""All that passes between the scheduler and a worker: their limits, a step's plan, and its result.

It is plain data, and neither side holds a reference into the other's state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import PositionLogprobs
from tokenbus.schemas.requests import TokenizedGenerateReqInput

if TYPE_CHECKING:
    from tokenbus.stages.executor.worker.staging import HostBlocks

MAX_DECODE_CONTEXT = 2**22
"""Unless prefixes are shared, a KV cache that fits on a GPU holds fewer tokens than this."""
USEFUL_DRAFT_ROWS = 256
"""In a larger step, a draft's row costs about as much as the token that it might save."""
BATCH_SLOWDOWN = 4
"""Among live requests, batch work gets this many times fewer tokens: by default 66 on a GPU and 4 on a CPU.
A step of so few rows mostly waits for the weights, so it adds little to a live token's time."""


@dataclass(frozen=True)
class Limits:
    """The sizes that tables and buffers are built for, and that no plan exceeds."""

    slots: int
    step_tokens: int
    max_model_len: int
    block_size: int
    drafts: int = 0
    """The most that are guessed for one sequence in a step."""
    phrase: int = 0
    """The most tokens of a forced phrase that are drafted in a step."""
    batch_tokens: int = 1
    """How many of a step's tokens may be batch work."""
    paced_tokens: int | None = None
    """How many a prompt that is longer than a step gets, while other requests wait for each step's end."""

    @property
    def batch_tokens_among_live(self) -> int:
        return -(-self.batch_tokens // BATCH_SLOWDOWN)

    @property
    def most_drafts(self) -> int:
        """Only drafts that are all certain can be more than `drafts`."""
        return max(self.drafts, self.phrase)

    @property
    def draft_rows(self) -> int:
        """The most drafts in a step."""
        return min(self.slots * self.most_drafts, max(self.slots, USEFUL_DRAFT_ROWS))

    @property
    def sample_rows(self) -> int:
        """The most rows that a step decodes, and the most that it samples."""
        return min(self.slots + self.draft_rows, self.step_tokens)

    @property
    def decode_context(self) -> int:
        """The most tokens that a step's decode rows attend to in all. It bounds attention's scratch space."""
        return min(self.sample_rows * self.max_model_len, max(MAX_DECODE_CONTEXT, self.max_model_len))

    @property
    def blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)


class Admission(NamedTuple):
    """A sequence takes a slot, for the first time or after a preemption."""

    slot: int
    epoch: int
    rid: str
    job: TokenizedGenerateReqInput
    seed: int
    output: list[int]
    close_thinking_at: int
    next_prompt_logprob: int
    lora_slot: int
    state_blocks: list[int]


class Chunk(Struct, frozen=True, gc=False):
    """Consecutive tokens of one sequence. A step makes hundreds, and named tuples are slower."""

    slot: int
    start: int
    """Its first position. Past the prompt this is a lower bound: drafts in flight may move it on."""
    length: int
    samples: int
    """How many of its last rows are sampled: 0 partway through a prefill, and else 1 plus its drafts."""
    epoch: int
    """Names one stay of a sequence in a slot. The results of a stay that has ended are discarded."""


class BlockEntry(NamedTuple):
    """A change to the block tables."""

    group: int
    slot: int
    column: int
    block: int


class BlockCopy(NamedTuple):
    """Whole blocks. Without sources, the targets are filled with zeros."""

    sources: list[int]
    targets: list[int]


class BlockLoad(NamedTuple):
    """Fills blocks with a cache that has come from the prefill pool."""

    slot: int
    epoch: int
    position: int
    """The cache has the tokens before this one."""
    skipped: int
    """How many of its first blocks are not needed, since the prefix cache has them."""
    blocks: list[int]


class BlockSave(NamedTuple):
    """Copies blocks to main memory, for the decode pool."""

    epoch: int
    blocks: list[int]


class StepPlan(NamedTuple):
    """A worker applies the fields in this order."""

    freed: list[int]
    """Slots whose sequences have finished or been preempted."""
    admitted: list[Admission]
    close_thinking: list[tuple[int, int]]
    """A slot, and the position at which `end_thinking` takes effect."""
    new_blocks: list[BlockEntry]
    copies: list[BlockCopy]
    loads: list[BlockLoad]
    decodes: list[Chunk]
    """Each is a sequence's latest token, and its drafts."""
    prefills: list[Chunk]
    saves: list[BlockSave]
    guesses: int = 0
    """How many drafts the drafter makes for a decode. Any further ones are certain."""

    @classmethod
    def empty(cls) -> "StepPlan":
        return cls([], [], [], [], [], [], [], [], [])


class PromptLogprobs(NamedTuple):
    chunk: Chunk
    offset: int
    positions: list[PositionLogprobs]


class Outlook(NamedTuple):
    """What is known of a sequence's next tokens."""

    promising: bool
    """Whether the drafter's guesses are worth rows."""
    certain: int
    """How many the thinking budget will force."""


class StepResult(NamedTuple):
    sampled: list[Chunk]
    tokens: list[list[int]]
    """For each sampled chunk: its accepted drafts, and then one more token. See also `not_finite`."""
    outlooks: list[Outlook]
    """For each sampled chunk. Empty without speculation."""
    logprobs: dict[int, list[PositionLogprobs]]
    """By slot, one for each token."""
    prompt_logprobs: list[PromptLogprobs]
    failures: list[tuple[Chunk, Failure]]
    forced: dict[int, list[int]]
    """By slot, the indices of the tokens for which a grammar left no choice."""
    not_finite: Sequence[Chunk] = ()
    """The chunks whose logits were not finite. Their `tokens` end before that row, and so may be empty."""
    saved: "Sequence[tuple[int, HostBlocks | None]]" = ()
    """For each of the plan's saves: its epoch, and the blocks if main memory had room."""
