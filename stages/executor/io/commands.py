"""What passes between the executor's two threads: commands to the engine, and its reports."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import EndThinkingReq, HolderEvent, HolderNote, Progress, StopReq
from tokenbus.schemas.orders import Order
from tokenbus.schemas.outputs import BatchSampledOutput, Extras, TransferStats
from tokenbus.schemas.pooling import AnyJob as Job
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.schemas.status import EngineStatus

if TYPE_CHECKING:
    from tokenbus.stages.executor.worker.staging import HostBlocks

EXPECTED_OUTPUT = 128
"""The most output that a sample is expected to have. Many ask for the whole context, and few use it."""
UNLIMITED = sys.maxsize


def expected_tokens(job: Job) -> int:
    """How much KV cache to set aside for a sample of this job, until it has blocks of its own."""
    if isinstance(job, TokenizedGenerateReqInput):
        return len(job.input_ids) + min(job.stop.max_tokens, EXPECTED_OUTPUT)
    return 0


def ends_with_prompt(job: TokenizedGenerateReqInput) -> bool:
    """Whether its prompt logprobs finish it, so that nobody needs its cache."""
    scored_from = job.logprobs.prompt_from if job.logprobs else None
    return not job.stop.max_tokens and scored_from is not None and scored_from < len(job.input_ids)


def not_finite_failure(dtype: object) -> Failure:
    """For a sample on which the model has given NaN or infinity."""
    advice = (
        "It has probably overflowed float16, so start the server with --dtype bfloat16."
        if dtype == "float16"
        else "Its checkpoint or adapter may be broken, or the input may have made it overflow."
    )
    message = f"The model's output was not finite. {advice}"
    return Failure(message=message, status=500, code="output_not_finite")


class Source(NamedTuple):
    """Where a job waits on the bus."""

    has_priority: bool
    subqueue: int


def source_of(job: Job) -> Source:
    return Source(job.priority > 0, job.subqueue)


class Past(NamedTuple):
    """What earlier holders of a sample generated."""

    output: list[int]
    progress: Progress


class ReceivedCache(NamedTuple):
    """What the prefill pool has computed of a job: all of its prompt but the last token."""

    first_block: int
    """As in `PrefillReq`."""
    blocks: "HostBlocks"
    cached_tokens: int
    queued_time: float
    scheduled_time: float
    stats: TransferStats


class Start(NamedTuple):
    job: Job
    attempt: int
    pasts: Mapping[str, Past] | None = None
    suspect: bool = False
    """The job must run alone at first. See `schemas.quarantine`."""
    adapter: object = None
    """Keeps the weights of the job's adapter in the adapter cache until the engine holds them."""
    cache: ReceivedCache | None = None

    @property
    def rids(self) -> list[str]:
        return [sample.rid for sample in self.job.samples]

    @property
    def may_prefill_elsewhere(self) -> bool:
        """A suspect might kill that executor too, and an interrupted stream must not wait for new jobs."""
        return not (self.suspect or (self.pasts and any(past.output for past in self.pasts.values())))

    def note(self, event: HolderEvent) -> HolderNote:
        job = self.job
        return HolderNote(rid=job.rid, route=job.route, rids=self.rids, attempt=self.attempt, event=event)

    def refusal(self, failure: Failure) -> BatchSampledOutput:
        rows = BatchSampledOutput()
        for rid in self.rids:
            rows.append(rid, self.job.route, self.attempt, 0, [], Extras(failure=failure))
        return rows


class Prefill(NamedTuple):
    """Compute a prompt's cache for the decode executor that holds the job."""

    key: str
    """Names the work in a `StopReq` and in the result. The engine may have the job's own samples too."""
    job: TokenizedGenerateReqInput
    attempt: int
    first_block: int
    adapter: object = None


class Prefilled(NamedTuple):
    key: str
    blocks: "HostBlocks | None"
    """None if the prefill failed, or main memory had no room."""
    cached_tokens: int = 0
    seconds: float = 0.0
    """Since it got a slot."""


class PendingOrder(NamedTuple):
    order: Order
    answer: Callable[[bool], None]
    """Called on the bus thread, with whether the engine has obeyed."""


Command = Start | Prefill | StopReq | EndThinkingReq | PendingOrder


class Report(NamedTuple):
    """The engine's state after a step or a command."""

    limit: int
    """The number of samples that the engine has been given so far, plus its room."""
    busy_since: float | None
    stats: EngineStatus
    ended: Sequence[str] = ()
    """The samples that the engine has ended by itself since the last report."""
    token_limit: int = UNLIMITED
    """`limit` for the KV cache: the expected tokens of those samples, plus the engine's free tokens."""
    served: Mapping[Source, int] = {}
    """The samples that the engine has been given from each source, less those that wait for their turn."""
    state_tokens: int = 0
    """What each sample needs besides its expected tokens. `token_limit` counts it too."""
    last_waiting: str | None = None
    """The sample that would be the last to get a slot."""
