"""A request's record at the three moments of its life. No I/O."""

import secrets
import time
from typing import Any, Literal

from msgspec.structs import replace

from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.dispatch.timing import timeline_of
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.limits import MAX_RESUMABLE_SAMPLES
from tokenbus.infra.bus import PARTITIONS
from tokenbus.schemas.ids import partition_of
from tokenbus.schemas.pooling import AnyRequest
from tokenbus.schemas.records import Lifetime, Outcome, RequestRecord
from tokenbus.schemas.requests import TokenizerVerdict
from tokenbus.schemas.timeline import clock_offset


def opened(
    request: AnyRequest,
    lifetime: Lifetime,
    id_prefix: str,
    view: dict[str, Any],
    *,
    grace: float,
    timeout: float,
) -> RequestRecord:
    lasts = lifetime != "plain"
    if lasts and len(request.prompts) * request.n > MAX_RESUMABLE_SAMPLES:
        raise invalid(
            lifetime, f"such a request may have {MAX_RESUMABLE_SAMPLES} choices over all of its prompts"
        )
    wanted = (request.options_of(prompt).logprobs for prompt in range(len(request.prompts)))
    logprobs_from = [(logprobs.prompt_from or 0) if logprobs else 0 for logprobs in wanted]
    return RequestRecord(
        rid=request.rid,
        route=request.route,
        partition=partition_of(request.rid, PARTITIONS),
        num_prompts=len(request.prompts),
        n=request.n,
        seed=request.seed,
        priority=request.priority,
        options=request.options,
        logprobs_from=logprobs_from if any(logprobs_from) else [],
        lifetime=lifetime,
        id_prefix=id_prefix,
        view=view,
        secret=secrets.token_bytes(16) if lasts else b"",
        grace=grace,
        received_time=request.received_time,
        deadline=request.received_time + timeout,
    )


def timed(record: RequestRecord, verdict: TokenizerVerdict, stored: float) -> RequestRecord:
    offset = clock_offset(record.received_time, verdict.request_time, stored, time.time())
    return replace(record, tokenized_time=stored, clock_offset=offset)


def accepted(record: RequestRecord, state: ReqState, verdict_position: int) -> RequestRecord:
    first = min(verdict_position, state.unsent_from() or verdict_position)
    return replace(record, accepted_time=time.time(), first_position=first, verdict_position=verdict_position)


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
    )
    return replace(record, outcome=outcome)
