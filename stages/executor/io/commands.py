"""What passes between the executor's two threads: commands to the engine, and its reports."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import EndThinkingReq, HolderEvent, HolderNote, Progress, StopReq
from tokenbus.schemas.orders import Order
from tokenbus.schemas.outputs import BatchSampledOutput, Extras
from tokenbus.schemas.pooling import AnyJob as Job
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.schemas.status import EngineStatus

EXPECTED_OUTPUT = 128
"""The most output that a sample is expected to have. Many ask for the whole context, and few use it."""
UNLIMITED = sys.maxsize


def expected_tokens(job: Job) -> int:
    """How much KV cache to set aside for a sample of this job, until it has blocks of its own."""
    if isinstance(job, TokenizedGenerateReqInput):
        return len(job.input_ids) + min(job.stop.max_tokens, EXPECTED_OUTPUT)
    return 0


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


class Start(NamedTuple):
    job: Job
    attempt: int
    pasts: Mapping[str, Past] | None = None
    suspect: bool = False
    """The job must run alone at first. See `schemas.quarantine`."""
    adapter: object = None
    """Keeps the weights of the job's adapter in the adapter cache until the engine holds them."""

    @property
    def rids(self) -> list[str]:
        return [sample.rid for sample in self.job.samples]

    def note(self, event: HolderEvent) -> HolderNote:
        job = self.job
        return HolderNote(rid=job.rid, route=job.route, rids=self.rids, attempt=self.attempt, event=event)

    def refusal(self, failure: Failure) -> BatchSampledOutput:
        rows = BatchSampledOutput()
        for rid in self.rids:
            rows.append(rid, self.job.route, self.attempt, 0, [], Extras(failure=failure))
        return rows


class PendingOrder(NamedTuple):
    order: Order
    answer: Callable[[bool], None]
    """Called on the bus thread, with whether the engine has obeyed."""


Command = Start | StopReq | EndThinkingReq | PendingOrder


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
