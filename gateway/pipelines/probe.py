"""The deep health check: one token through every stage, and a word from every executor's engine.

It takes no priority, which would preempt a user's request. Where it would have to queue, it is aborted,
and the abort's way back through the output stages stands in for the token. Being busy is healthy.
"""

import asyncio
import time
from typing import Literal

from tokenbus.gateway.dispatch.dispatcher import BUSY
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import ApiError, refusal
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.pipelines.steering import PATIENCE
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.orders import CheckReqInput
from tokenbus.schemas.pooling import AnyRequest, EmbeddingReqInput, InputGroup
from tokenbus.schemas.requests import GenerateOptions, GenerateReqInput, TokenizeReqInput, TokenPrompt

Finding = Literal["ok", "busy", "paused"]

ID_PREFIX = "probe-"
QUEUE_PATIENCE = 1.0
PROMPT = TokenPrompt(token_ids=[0])


class Probes:
    """Callers that come at the same time share one, so there is at most one a model."""

    def __init__(self) -> None:
        self._running: dict[Pipeline, asyncio.Task[Finding]] = {}

    async def check(self, pipeline: Pipeline) -> Finding:
        """Raises ApiError, with a 503 that says what failed."""
        if (probe := self._running.get(pipeline)) is None:
            probe = self._running[pipeline] = asyncio.create_task(_probe(pipeline))
            probe.add_done_callback(lambda _: self._running.pop(pipeline))
        return await asyncio.shield(probe)


async def _probe(pipeline: Pipeline) -> Finding:
    _require_all_stages(pipeline)
    tally = await pipeline.steering.give(CheckReqInput(rid=new_request_id(), route=pipeline.route))
    if tally.late:
        raise _failed(pipeline, f"{', '.join(tally.late)} did not answer in {PATIENCE:.0f} s")
    await pipeline.roster.refresh()
    _require_all_stages(pipeline)
    # A job would lie in the queue for as long as the pause lasts, so then only the tokenizer is asked.
    paused = pipeline.roster.paused() is not None
    state = _tokenize_only(pipeline) if paused else pipeline.track(None, _one_token(pipeline), ID_PREFIX)
    minder = asyncio.create_task(_mind(pipeline, state))
    try:
        await pipeline.dispatcher.open(state)
        deltas = await state.joined()
        busy = any(delta.finish and delta.finish.reason == "abort" for delta in deltas)
    except ApiError as error:
        if not (busy := error.failure == BUSY):
            raise _failed(pipeline, error.failure.message.removesuffix(".")) from None
    finally:
        cancel(minder)
        pipeline.dispatcher.release(state)
    return "paused" if paused else "busy" if busy else "ok"


async def _mind(pipeline: Pipeline, state: ReqState) -> None:
    """Aborts a probe that has to queue, and fails one that will not come back."""
    deadline = time.monotonic() + PATIENCE
    while not (problem := _problem_of(pipeline)) and time.monotonic() < deadline:
        await asyncio.sleep(QUEUE_PATIENCE)
        queued = any(one.paused or (one.engine and one.engine.waiting) for one in pipeline.roster.executors())
        if queued and state.record is not None:
            pipeline.bus.post(state.record.abort())
    missing = "the tokenizer's verdict" if state.verdict is None else "its token"
    state.fail(Failure(message=problem or f"{missing} did not come in {PATIENCE:.0f} s", status=503))


def _one_token(pipeline: Pipeline) -> AnyRequest:
    rid, route, now = new_request_id(), pipeline.route, time.time()
    if "generate" not in pipeline.card.tasks:
        group = InputGroup(inputs=[PROMPT.token_ids], param="input")
        return EmbeddingReqInput(rid=rid, route=route, prompts=[group], received_time=now)
    options = GenerateOptions(max_tokens=1, temperature=0.0)
    return GenerateReqInput(
        rid=rid, route=route, prompts=[PROMPT], seed=0, options=options, received_time=now
    )


def _tokenize_only(pipeline: Pipeline) -> ReqState:
    return ReqState(TokenizeReqInput(rid=new_request_id(), route=pipeline.route, prompt=PROMPT))


def _problem_of(pipeline: Pipeline) -> str:
    if not pipeline.bus.connected:
        return "the broker is unreachable"
    return ", ".join(f"{stage}: {problem}" for stage, problem in pipeline.roster.problems().items())


def _require_all_stages(pipeline: Pipeline) -> None:
    if problem := _problem_of(pipeline):
        raise _failed(pipeline, problem)


def _failed(pipeline: Pipeline, cause: str) -> ApiError:
    return refusal(f"The probe of `{pipeline.card.name}` failed: {cause}.", status=503, code="unhealthy")
