"""A request's record at each moment of its life, and its timeline. No I/O."""

import secrets
import time
from typing import Any, Literal

from msgspec.structs import replace

from tokenbus.gateway.dispatch.state import ReqState, Sample
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.limits import MAX_RESUMABLE_SAMPLES
from tokenbus.schemas.pooling import AnyRequest
from tokenbus.schemas.records import Lifetime, Outcome, RequestRecord
from tokenbus.schemas.requests import TokenizeReqInput, TokenizerVerdict
from tokenbus.schemas.timeline import Timeline, build_timeline, clock_offset, slowest
from tokenbus.schemas.timestamps import timeline_from_stamps


def opened(
    request: AnyRequest,
    lifetime: Lifetime,
    id_prefix: str,
    view: dict[str, Any],
    *,
    partition: int,
    grace: float,
    timeout: float,
) -> RequestRecord:
    outlives_client = lifetime != "plain"
    if outlives_client and len(request.prompts) * request.n > MAX_RESUMABLE_SAMPLES:
        raise invalid(
            lifetime, f"such a request may have {MAX_RESUMABLE_SAMPLES} choices over all of its prompts"
        )
    wanted = (request.options_of(prompt).logprobs for prompt in range(len(request.prompts)))
    logprobs_from = [(logprobs.prompt_from or 0) if logprobs else 0 for logprobs in wanted]
    return RequestRecord(
        rid=request.rid,
        route=request.route,
        partition=partition,
        num_prompts=len(request.prompts),
        n=request.n,
        seed=request.seed,
        priority=request.priority,
        options=request.options,
        tenant=request.tenant,
        logprobs_from=logprobs_from if any(logprobs_from) else [],
        lifetime=lifetime,
        id_prefix=id_prefix,
        view=view,
        secret=secrets.token_bytes(16) if outlives_client else b"",
        grace=grace,
        received_time=request.received_time,
        deadline=request.received_time + timeout,
    )


def for_tokenizing(request: TokenizeReqInput) -> RequestRecord:
    """A request to tokenize has a verdict and no samples. Its record is never stored."""
    return RequestRecord(
        rid=request.rid,
        route=request.route,
        partition=0,
        num_prompts=1,
        n=0,
        seed=0,
        priority=0,
        options=request.options,
        lifetime="plain",
        id_prefix="",
        grace=0.0,
        received_time=0.0,
        deadline=0.0,
    )


def timed(record: RequestRecord, verdict: TokenizerVerdict, stored: float) -> RequestRecord:
    offset = clock_offset(record.received_time, verdict.request_time, stored, time.time())
    return replace(record, tokenized_time=stored, clock_offset=offset)


def accepted(record: RequestRecord, state: ReqState, verdict_position: int) -> RequestRecord:
    first = min(verdict_position, state.unsent_from() or verdict_position)
    return replace(
        record,
        accepted_time=time.time(),
        first_position=first,
        verdict_position=verdict_position,
        prompt_tokens=state.usage(state.samples).prompt_tokens,
    )


def ended(record: RequestRecord, state: ReqState) -> RequestRecord:
    kind: Literal["completed", "refused", "aborted", "failed"]
    if state.refused:
        kind = "refused"
    elif state.failure is not None:
        kind = "failed"
    elif all(sample.finish and sample.finish.reason != "abort" for sample in state.samples):
        kind = "completed"
    else:
        kind = "aborted"
    timeline = timeline_of(state)
    outcome = Outcome(
        kind=kind,
        failure=state.failure,
        finished_time=timeline.slices[-1].end,
        timeline=timeline,
        completion_tokens=sum(sample.tokens for sample in state.samples),
        last_position=state.last_position,
        unread=not state.client_connected,
    )
    return replace(record, outcome=outcome)


def timeline_of(state: ReqState, sample: Sample | None = None) -> Timeline:
    """The timeline so far of one sample, or of the whole request, which follows its slowest sample."""
    record, samples = state.record, state.samples if sample is None else [sample]
    if state.reads_back:  # When this gateway read the rows says nothing about the request.
        read = [one.stamps for one in samples if one.finish is None or one.stamps.decoded]
        return timeline_from_stamps(
            record, read, time.time() + record.clock_offset, ended=bool(state.finished_time)
        )

    received = record.received_time + record.clock_offset

    def on_broker_clock(moment: float) -> float:
        return received + (moment - state.opened_time) if moment else 0.0

    return build_timeline(
        received,
        0.0 if state.refused else record.tokenized_time,
        slowest(one.stamps for one in samples),
        until=on_broker_clock(state.finished_time or time.monotonic()),
        finished=bool(state.finished_time) or all(one.finish is not None for one in samples),
        first_token=on_broker_clock(
            min((one.first_token_time for one in samples if one.first_token_time), default=0)
        ),
        sent=on_broker_clock(state.sent_time),
    )
