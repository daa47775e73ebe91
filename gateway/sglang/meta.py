"""A sample's `meta_info`, but for its logprobs."""

from tokenbus.gateway.dispatch.samples import Sample
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.dispatch.timing import timeline_of
from tokenbus.schemas.outputs import Finish
from tokenbus.schemas.timeline import RequestStage


def meta_info(state: ReqState, sample: Sample, name: str) -> dict[str, object]:
    meta: dict[str, object] = {
        "id": name,
        "finish_reason": sample.finish and _finish_reason(sample.finish, sample.tokens),
        "prompt_tokens": state.prompt_of(sample).num_tokens,
        "completion_tokens": sample.tokens,
        "reasoning_tokens": sample.reasoning_tokens,
        "cached_tokens": sample.cached_tokens,
        "num_retractions": sample.stats.preemptions if sample.stats else 0,
        "weight_version": "default",  # Weights never change, and clients that train require the key.
    }
    if sample.finish is not None:
        meta |= {"reasoning_end": sample.finish.reasoning_end, **_times(state, sample)}
    return meta


def _finish_reason(finish: Finish, tokens: int) -> dict[str, object]:
    """A failure never gets here: it is the whole reply's."""
    if finish.reason == "length":
        return {"type": "length", "length": tokens}
    if finish.reason == "abort":
        return {"type": "abort", "message": "The request was aborted.", "status_code": None, "err_type": None}
    return {"type": "stop", "matched": finish.matched}


def _times(state: ReqState, sample: Sample) -> dict[str, float | None]:
    timeline = timeline_of(state, sample)
    starts = {one.stage: one.start for one in timeline.slices}
    return {
        "queue_time": timeline.queue_time,
        "e2e_latency": timeline.e2e_latency,
        "first_token_latency": timeline.time_to_first_token,
        "request_received_ts": timeline.received_time,
        "api_server_dispatch_finish_ts": starts.get(RequestStage.DISPATCH),
        "forward_entry_time": starts.get(RequestStage.PREFILL),
        "prefill_finished_time": starts.get(RequestStage.DECODE),
        "response_sent_to_client_ts": timeline.response_sent_to_client_time,
        "request_finished_ts": timeline.finished_time,
    }
