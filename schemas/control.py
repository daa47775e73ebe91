"""Messages that claim, abort and stop samples, between the gateway, executors and the output processor."""

from typing import Literal

from tokenbus.schemas.base import BaseReq, Failure, Message, Record
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import INT32_MAX, StopParams, TextParams, ThinkingParams
from tokenbus.schemas.pooling import AnyJob, TokenizedEmbeddingReqInput
from tokenbus.schemas.thinking import first_position
from tokenbus.schemas.weights import DEFAULT_VERSION

MIN_CONTEXT = 8
"""The least that an OutputSpec holds of the end of the prompt, in tokens."""


class OutputSpec(Record, frozen=True, kw_only=True):
    """All that the output stages need to know about a job."""

    prompt_len: int
    context_from: int
    context: list[int]
    """The prompt from position `context_from` on: enough to decode after it and to find its markers."""
    stop: StopParams
    thinking: ThinkingParams | None
    text: TextParams


class Claim(BaseReq, frozen=True, kw_only=True, tag="Claim"):
    """An executor takes a job. Logged in its partition before any row; the position is the attempt."""

    rids: list[str]
    executor: str
    spec: OutputSpec
    optimistic: bool = False
    """The executor has started from scratch, without waiting for a verdict. Refused if the job was begun."""
    job_position: int = 0
    """The job's position in its queue."""
    announces: bool = False
    """The executor logs a note before it runs any sample. Otherwise each may have run from the claim on."""
    weight_version: str = DEFAULT_VERSION
    weights: str = ""
    """A digest of the executor's weights, if known. A sample with output goes on only with the same."""


class JobOffer(Message, frozen=True, kw_only=True, tag="JobOffer"):
    """An executor that has pulled a job, and not yet claimed it, asks another to run it. Never stored."""

    rid: str
    has_priority: bool
    subqueue: int
    samples: int
    tokens: int
    """The KV cache that each sample is expected to need."""
    saving: int | None
    """How many more tokens of prefill it would save there. None if the offer is to whoever has room."""
    load: int
    """How many samples the asking executor holds."""
    has_room: bool
    """Whether the asking executor could start the job now."""


class Progress(Record, frozen=True, kw_only=True):
    """How much of a sample the output processor had accepted at a claim."""

    rid: str
    tokens: int = 0
    prompt_offset: int = 0
    """The prompt position after the last logprob, or 0 before any."""
    close_thinking_at: int = INT32_MAX


class ClaimVerdict(BaseReq, frozen=True, kw_only=True, tag="ClaimVerdict"):
    """The output processor's answer to a claim, sent to all executors. A valid optimistic claim gets none."""

    attempt: int
    granted: bool
    """A granted claim supersedes every earlier holder of the job."""
    job_position: int = 0
    first_attempt: int = 0
    """The log position of the job's first claim, which all of its rows follow."""
    samples: list[Progress] = []
    """The samples that have not finished."""
    suspect: bool = False
    """The job must run alone at first. See `schemas.quarantine`."""


HolderEvent = Literal["running", "released", "alone", "survived"]


class HolderNote(BaseReq, frozen=True, kw_only=True, tag="HolderNote"):
    """An executor is about to run samples, gives them back, begins to run them alone, or has done so.

    Logged in the job's partition.
    """

    rids: list[str]
    attempt: int
    event: HolderEvent


class AbortReq(BaseReq, frozen=True, kw_only=True, tag="AbortReq"):
    """Ends a request's samples, even those not yet claimed. Logged in its partition."""

    rids: list[str]
    failure: Failure | None = None
    """None when the client asked for the abort, or left."""


class EndThinkingReq(BaseReq, frozen=True, kw_only=True, tag="EndThinkingReq"):
    """Closes the thinking of a request's samples now. Logged in its partition, and passed to executors."""

    rids: list[str]


class StopReq(Message, frozen=True, kw_only=True, tag="StopReq"):
    """Output processor to executors: these samples have finished, and their finish is stored."""

    rids: list[str]


def output_spec(job: AnyJob, card: ModelCard) -> OutputSpec:
    """What a claim tells the output stages about its job, with no more of the prompt than they need."""
    if isinstance(job, TokenizedEmbeddingReqInput):  # a pooling job ends with its first row
        length, stop = job.num_tokens, StopParams(max_tokens=0)
        return OutputSpec(
            prompt_len=length, context_from=length, context=[], stop=stop, thinking=None, text=TextParams()
        )
    prompt, markers = job.input_ids, card.markers
    context_from = max(len(prompt) - MIN_CONTEXT, 0)
    if job.thinking is not None and markers is not None:
        context_from = min(context_from, first_position(markers, prompt, job.thinking))
    return OutputSpec(
        prompt_len=len(prompt),
        context_from=context_from,
        context=prompt[context_from:],
        stop=job.stop,
        thinking=job.thinking if markers is not None else None,
        text=job.text,
    )
