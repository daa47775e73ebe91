"""One sample of a job, as the scheduler tracks it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenbus.schemas.outputs import TransferStats
from tokenbus.schemas.params import BATCH_PRIORITY, INT32_MAX
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.stages.executor.io.commands import Past, ReceivedCache, expected_tokens
from tokenbus.stages.executor.kv_cache.manager import BlockTable
from tokenbus.stages.executor.scheduler.plan import Outlook

NO_SLOT = -1
NO_OUTLOOK = Outlook(promising=False, certain=0)


class Place(NamedTuple):
    """Orders the sequences of one tenant. See `policy`."""

    minus_priority: int = 0
    surplus: bool = False
    turn: int = 0


@dataclass(eq=False, slots=True)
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
    """Whether another executor held it."""
    interrupted: bool = False
    """Whether another executor gave it tokens, so that its client is in the middle of a stream."""
    queued_time: float = 0.0
    scheduled_time: float = 0.0
    prepared: object = None
    """From `Worker.prepare`. The worker keeps the job's grammar and adapter for as long as this is held."""
    received: ReceivedCache | None = None
    """Its prompt's cache from the prefill pool, until it has a slot."""
    transfer: TransferStats | None = None

    prompt_len: int = field(init=False)
    max_len: int = field(init=False)
    is_batch_work: bool = field(init=False)
    stop_ids: frozenset[int] = field(init=False)
    next_prompt_logprob: int = field(init=False)
    """The first prompt position still to be reported. The prompt's length when there is none."""
    blocks: BlockTable = field(init=False)

    place: Place = field(default_factory=Place)
    rank: tuple[int, int, Place] = field(init=False)
    """Lower is served first, and preempted last. With several tenants, it begins with how many sequences of
    its own tenant are ahead of it, and that tenant's turn.
    """
    slot: int = NO_SLOT
    lora_slot: int = 0
    """Index of this sequence's LoRA slot on the device. Valid while the sequence is running."""
    epoch: int = 0
    """As in `Chunk`."""
    computed: int = 0
    """How many tokens have their KV once the steps in flight have run, if these accept no draft."""
    in_flight: int = 0
    """How many steps will give it tokens that have not been read back."""
    drafts_in_flight: int = 0
    outlook: Outlook = NO_OUTLOOK
    """As of the last step that was read."""
    cached_tokens: int = 0
    preemptions: int = 0

    def __post_init__(self) -> None:
        stop, logprobs = self.job.stop, self.job.logprobs
        self.prompt_len = len(self.job.input_ids)
        self.is_batch_work = self.job.priority == BATCH_PRIORITY
        # A request for no tokens still needs its prompt run. One is sampled, and the engine drops it.
        self.max_len = self.prompt_len + max(stop.max_tokens, 1)
        self.stop_ids = frozenset([*stop.token_ids, *stop.eos_token_ids])
        wanted = logprobs.prompt_from if logprobs else None
        self.next_prompt_logprob = self.prompt_len if wanted is None else min(wanted, self.prompt_len)
        self.blocks = BlockTable()

    def resume(self, past: Past) -> None:
        """Go on where earlier executors left off. All other state follows from the tokens."""
        self.taken_over, self.interrupted = True, bool(past.output)
        self.output = past.output
        self.close_thinking_at = past.progress.close_thinking_at
        reported = self.prompt_len if past.output else past.progress.prompt_offset
        self.next_prompt_logprob = max(self.next_prompt_logprob, reported)

    def receive(self, cache: ReceivedCache) -> None:
        """The prefill executor has reported its prompt logprobs."""
        self.received, self.queued_time = cache, cache.queued_time
        self.next_prompt_logprob = self.prompt_len

    def first_stop(self, tokens: list[int], forcible: frozenset[int]) -> int | None:
        """The index of the first of these new tokens that is certain to finish the sample.

        A stop id that the thinking budget may have forced is left to the output processor.
        """
        stop = self.job.stop
        for index, token in enumerate(tokens):
            is_due = len(self.output) + index >= stop.min_tokens or token in stop.eos_token_ids
            if token in self.stop_ids and token not in forcible and is_due:
                return index
        return None

    @property
    def length(self) -> int:
        return self.prompt_len + len(self.output)

    @property
    def expected_tokens(self) -> int:
        """How much KV cache to set aside for it while it waits."""
        return min(expected_tokens(self.job) + len(self.output), self.max_len)

    @property
    def reusable_tokens(self) -> int:
        """The longest prefix that may come from the cache.

        Logits are needed before the next token, and before each prompt token that is to be reported.
        """
        reports = self.next_prompt_logprob < self.prompt_len
        return max((self.next_prompt_logprob if reports else self.length) - 1, 0)

    @property
    def longest(self) -> int:
        """Its length on the device, if every draft in flight is accepted."""
        return self.prompt_len + len(self.output) + self.in_flight + self.drafts_in_flight

    def tokens(self, start: int = 0, end: int | None = None) -> list[int]:
        """A slice of prompt plus output."""
        end = self.length if end is None else end
        split = self.prompt_len
        return self.job.input_ids[start:end] + self.output[max(start - split, 0) : max(end - split, 0)]


@dataclass(eq=False, slots=True)
class PrefillSequence(Sequence):
    """A prompt that is prefilled for a decode executor. Its last token is left to that one, which samples."""

    samples: list[str] = field(default_factory=list)
    """The job's samples, each of which is owed the prompt logprobs."""
    first_block: int | None = None
    """Its cache is saved from this block on. None if nobody needs it."""

    @property
    def length(self) -> int:
        return self.prompt_len - 1
