"""What is told of one request. It is a line of the request log as it stands, and a trace is drawn from it.

Nothing in it is taken from a prompt or an output, apart from `prompts` and the error's `message`.
"""

from collections import Counter
from typing import Any

from msgspec import Struct

from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.schemas.base import Failure
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.timeline import Timeline

MAX_NAME = 256
"""Of what a caller chooses: a path, a field, an `x-request-id`."""


class Account(Struct, kw_only=True, omit_defaults=True):
    id: str
    request_id: str | None = None
    """The caller's `x-request-id`."""
    trace_id: str | None = None
    model: str | None = None
    adapter: str | None = None
    path: str
    outcome: str
    error: dict[str, Any] | None = None
    finish_reasons: dict[str, int] = {}
    reasoning_ends: dict[str, int] = {}
    choices: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    seed: str | None = None
    """Text, since many readers of JSON round a number of 63 bits."""
    priority: int = 0
    lifetime: str = "plain"
    executors: list[str] = []
    preemptions: int = 0
    adopted: bool = False
    """Its own gateway was gone when it ended."""
    received_time: float
    response_sent_to_client_time: float | None = None
    finished_time: float
    queue_time: float | None = None
    time_to_first_token: float | None = None
    e2e_latency: float
    stages: dict[str, float] = {}
    prompts: list[Any] | None = None


def new_account(response_id: str, path: str, outcome: str, timeline: Timeline) -> Account:
    assert timeline.finished_time is not None
    return Account(
        id=response_id,
        path=path[:MAX_NAME],
        outcome=outcome,
        received_time=round(timeline.received_time, 6),
        response_sent_to_client_time=_rounded(timeline.response_sent_to_client_time),
        finished_time=round(timeline.finished_time, 6),
        queue_time=_rounded(timeline.queue_time),
        time_to_first_token=_rounded(timeline.time_to_first_token),
        e2e_latency=round(timeline.finished_time - timeline.received_time, 6),
        stages={stage.value: round(seconds, 6) for stage, seconds in timeline.durations().items()},
    )


def add_work(account: Account, record: RequestRecord, state: ReqState) -> None:
    """What a request that reached the bus asked for, and got."""
    account.seed, account.priority, account.lifetime = str(record.seed), record.priority, record.lifetime
    account.adapter = record.options.adapter.name if record.options.adapter else None
    account.choices, account.adopted = len(state.samples), state.reads_back
    if state.verdict is None or state.refused:
        return
    usage = state.usage(state.samples)
    account.prompt_tokens, account.cached_tokens = usage.prompt_tokens, usage.cached_tokens
    account.completion_tokens, account.reasoning_tokens = usage.completion_tokens, usage.reasoning_tokens
    account.finish_reasons = dict(Counter(map(state.finish_reason_of, state.samples)))
    ends = (sample.finish.reasoning_end for sample in state.samples if sample.finish)
    account.reasoning_ends = dict(Counter(filter(None, ends)))
    stats = [sample.stats for sample in state.samples if sample.stats]
    account.executors = sorted({one.executor for one in stats})
    account.preemptions = sum(one.preemptions for one in stats)


def error_of(failure: Failure, message_room: int) -> dict[str, Any]:
    """A message may quote the prompt, so there is room for it only where there is for prompts."""
    fields = {
        "status": failure.status,
        "code": failure.code,
        "param": failure.param and failure.param[:MAX_NAME],
        "message": failure.message[:message_room],
    }
    return {name: value for name, value in fields.items() if value}


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)
