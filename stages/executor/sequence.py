"""One sample of a job, as the executor tracks it."""

from dataclasses import dataclass, field
from typing import Any

from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.stages.executor.commands import Past

NO_SLOT = -1


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    rid: str
    job: TokenizedGenerateReqInput
    seed: int
    attempt: int = 0
    output: list[int] = field(default_factory=list)
    """The tokens that have been read back from the device."""
    close_thinking_at: int = INT32_MAX
    """The position at which `end_thinking` took effect."""
    taken_over: bool = False
    queued_time: float = 0.0
    scheduled_time: float = 0.0
    adapter: Any = None
    """The weights of the job's adapter, which last for as long as this does."""

    prompt_len: int = field(init=False)
    max_len: int = field(init=False)
    stop_ids: frozenset[int] = field(init=False)
    next_prompt_logprob: int = field(init=False)
    """The first prompt position still to be reported. The prompt's length when there is none."""

    # The scheduler's
    rank: tuple[int, int] = (0, 0)
    """Lower is served first, and preempted last."""
    slot: int = NO_SLOT
    place: int = 0
    """Its adapter's on the device, while it has a slot."""
    tenancy: int = 0
    """Changes whenever the slot is given up, which voids the rows that are in flight."""
    computed: int = 0
    """How many tokens have their KV, once the steps in flight have run."""
    in_flight: int = 0
    """How many tokens have been planned but not read back."""
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    shared_blocks: int = 0
    """How many of `blocks` the prefix cache has been offered."""
    cached_tokens: int = 0
    preemptions: int = 0

    def __post_init__(self) -> None:
        stop, logprobs = self.job.stop, self.job.logprobs
        self.prompt_len = len(self.job.input_ids)
        # A request for no tokens still needs its prompt run. One is sampled, and the engine drops it.
        self.max_len = self.prompt_len + max(stop.max_tokens, 1)
        self.stop_ids = frozenset([*stop.token_ids, *stop.eos_token_ids])
        wanted = logprobs.prompt_from if logprobs else None
        self.next_prompt_logprob = self.prompt_len if wanted is None else min(wanted, self.prompt_len)

    def resume(self, past: Past) -> None:
        """Go on where earlier holders left off. All other state follows from the tokens."""
        self.taken_over = True
        self.output = past.output
        self.close_thinking_at = past.progress.close_thinking_at
        reported = self.prompt_len if past.output else past.progress.prompt_offset
        self.next_prompt_logprob = max(self.next_prompt_logprob, reported)

    def surely_stops(self, forcible: frozenset[int]) -> bool:
        """Whether the latest token, one of `stop_ids`, is certain to finish the sample.

        A token that the thinking budget may have forced is left to the output processor.
        """
        stop, token = self.job.stop, self.output[-1]
        return token not in forcible and (len(self.output) > stop.min_tokens or token in stop.eos_token_ids)

    @property
    def length(self) -> int:
        return self.prompt_len + len(self.output)

    def tokens(self, start: int = 0, end: int | None = None) -> list[int]:
        """A slice of prompt plus output."""
        end = self.length if end is None else end
        split = self.prompt_len
        return self.job.input_ids[start:end] + self.output[max(start - split, 0) : max(end - split, 0)]

    def embeds(self, start: int, end: int) -> bytes:
        """The vectors that the caller gave for those positions, if any."""
        size = len(self.job.input_embeds) // self.prompt_len
        return self.job.input_embeds[start * size : end * size]
