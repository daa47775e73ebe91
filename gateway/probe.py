"""The deep health check: one token through every stage, and a word from every executor's engine.

It takes no priority, which would preempt a user's request. Where it would have to queue, it is aborted,
and the abort's way back through the output stages stands in for the token. Being busy is healthy.
"""

import asyncio
from contextlib import suppress
from typing import Literal

from tokenbus.gateway.dispatcher import BUSY
from tokenbus.gateway.errors import ApiError, refusal
from tokenbus.gateway.normalize import generate_request
from tokenbus.gateway.pipeline import Pipeline
from tokenbus.gateway.state import ReqState
from tokenbus.gateway.steering import PATIENCE
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.orders import CheckReqInput
from tokenbus.schemas.requests import GenerateOptions, TokenizeReqInput, TokenPrompt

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
    state = _tokenize_only(pipeline) if paused else _one_token(pipeline)
    try:
        async with asyncio.timeout(PATIENCE):
            await pipeline.dispatcher.open(state)
            return "paused" if paused else await _see_through(pipeline, state)
    except TimeoutError:
        missing = "the tokenizer's verdict" if state.verdict is None else "its token"
        raise _failed(pipeline, f"{missing} did not come in {PATIENCE:.0f} s") from None
    except ApiError as error:
        if error.failure == BUSY:
            return "paused" if paused else "busy"
        raise _failed(pipeline, error.failure.message.removesuffix(".")) from None
    finally:
        pipeline.dispatcher.release(state)


async def _see_through(pipeline: Pipeline, state: ReqState) -> Finding:
    assert state.record is not None
    while not state.ended:
        with suppress(TimeoutError):
            await asyncio.wait_for(state.joined(), QUEUE_PATIENCE)
        executors = [status for status in pipeline.roster.executors() if status.engine is not None]
        if not state.ended and all(one.paused or (one.engine and one.engine.waiting) for one in executors):
            pipeline.bus.post(state.record.abort())
            break
    await state.joined()
    finish = state.samples[0].finish
    return "busy" if finish is not None and finish.reason == "abort" else "ok"


def _one_token(pipeline: Pipeline) -> ReqState:
    options = GenerateOptions(max_tokens=1, temperature=0.0)
    request = generate_request(
        pipeline.route, [PROMPT], options, n=1, seed=0, priority=0, cache_salt=None, return_prompts=False
    )
    return pipeline.track(None, request, ID_PREFIX)


def _tokenize_only(pipeline: Pipeline) -> ReqState:
    return ReqState(TokenizeReqInput(rid=new_request_id(), route=pipeline.route, prompt=PROMPT))


def _require_all_stages(pipeline: Pipeline) -> None:
    if not pipeline.bus.connected:
        raise _failed(pipeline, "the broker is unreachable")
    if problems := pipeline.roster.problems():
        raise _failed(pipeline, ", ".join(f"{stage}: {problem}" for stage, problem in problems.items()))


def _failed(pipeline: Pipeline, cause: str) -> ApiError:
    return refusal(f"The probe of `{pipeline.card.name}` failed: {cause}.", status=503, code="unhealthy")
