"""A model's health: what /health reads from the heartbeats, and the probe of /health_generate.

The probe is one token through every stage, and a confirmation from every executor's engine. It never
preempts a user's request. Where it would have to queue, it is aborted, and the abort's
way back through the output stages stands in for the token. Being busy is healthy.
"""

import asyncio
import time
from typing import Literal

from tokenbus.gateway.dispatch.dispatcher import BUSY
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import ApiError, refusal
from tokenbus.gateway.models.broadcast import ACK_TIMEOUT
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.infra.process.broker import embedded_folder
from tokenbus.infra.process.disk import is_paused
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.orders import CheckReqInput
from tokenbus.schemas.params import PROBE_PRIORITY
from tokenbus.schemas.pooling import AnyRequest, EmbeddingReqInput, InputGroup
from tokenbus.schemas.requests import GenerateOptions, GenerateReqInput, TokenizeReqInput, TokenPrompt

ProbeResult = Literal["ok", "busy", "paused"]

ID_PREFIX = "probe-"
QUEUE_TIMEOUT = 1.0
PROMPT = TokenPrompt(token_ids=[0])


def problems_of(pipeline: Pipeline) -> dict[str, str]:
    """By stage. Without the broker every stage is silent, and none is to blame."""
    if _is_disk_full(pipeline):
        return {"disk": "full"}
    if not pipeline.bus.connected:
        return {"broker": "unreachable"}
    return {str(stage): problem for stage, problem in pipeline.membership.problems().items()}


def _is_disk_full(pipeline: Pipeline) -> bool:
    if pipeline.bus.connected:
        return pipeline.bus.link.nc.disk_full or any(one.disk_full for one in pipeline.membership.workers())
    folder = embedded_folder(pipeline.settings)
    return folder is not None and is_paused(folder)


class Probes:
    """Callers that come at the same time share a probe, so a model has at most one running."""

    def __init__(self) -> None:
        self._running: dict[Pipeline, asyncio.Task[ProbeResult]] = {}

    async def check(self, pipeline: Pipeline) -> ProbeResult:
        """Raises ApiError, with a 503 that says what failed."""
        if (probe := self._running.get(pipeline)) is None:
            probe = self._running[pipeline] = asyncio.create_task(_probe(pipeline))
            probe.add_done_callback(lambda _: self._running.pop(pipeline))
        return await asyncio.shield(probe)


async def _probe(pipeline: Pipeline) -> ProbeResult:
    _require_all_stages(pipeline)
    acks = await pipeline.broadcaster.send(CheckReqInput(rid=new_request_id(), route=pipeline.route))
    if acks.late:
        raise _failed(pipeline, f"{', '.join(acks.late)} did not answer in {ACK_TIMEOUT:.0f} s")
    await pipeline.membership.refresh()
    _require_all_stages(pipeline)
    # A job would lie in the queue for as long as the pause lasts, so then only the tokenizer is asked.
    paused = pipeline.membership.paused() is not None
    request = _tokenize_only(pipeline) if paused else _one_token(pipeline)
    state = pipeline.dispatcher.new_state(request, ID_PREFIX)
    supervisor = asyncio.create_task(_supervise(pipeline, state))
    try:
        await pipeline.dispatcher.submit(request, state)
        deltas = await state.joined()
        busy = any(delta.finish and delta.finish.reason == "abort" for delta in deltas)
    except ApiError as error:
        if not (busy := error.failure == BUSY):
            raise _failed(pipeline, error.failure.message.removesuffix(".")) from None
    finally:
        cancel(supervisor)
        pipeline.dispatcher.release(state)
    return "paused" if paused else "busy" if busy else "ok"


async def _supervise(pipeline: Pipeline, state: ReqState) -> None:
    """Aborts a probe that has to queue, and fails one that will not come back."""
    deadline = time.monotonic() + ACK_TIMEOUT
    while not (problem := _problem_of(pipeline)) and time.monotonic() < deadline:
        await asyncio.sleep(QUEUE_TIMEOUT)
        queued = any(
            one.paused or (one.engine and one.engine.waiting) for one in pipeline.membership.executors()
        )
        if queued and state.samples:
            pipeline.bus.post(state.record.abort())
    missing = "the tokenizer's verdict" if state.verdict is None else "its token"
    state.fail(Failure(message=problem or f"{missing} did not come in {ACK_TIMEOUT:.0f} s", status=503))


def _one_token(pipeline: Pipeline) -> AnyRequest:
    rid, route, now = new_request_id(), pipeline.route, time.time()
    if "generate" not in pipeline.card.tasks:
        group = InputGroup(inputs=[PROMPT.token_ids], param="input")
        return EmbeddingReqInput(rid=rid, route=route, prompts=[group], received_time=now)
    options = GenerateOptions(max_tokens=1, temperature=0.0)
    return GenerateReqInput(
        rid=rid,
        route=route,
        prompts=[PROMPT],
        seed=0,
        priority=PROBE_PRIORITY,
        options=options,
        received_time=now,
    )


def _tokenize_only(pipeline: Pipeline) -> TokenizeReqInput:
    return TokenizeReqInput(rid=new_request_id(), route=pipeline.route, prompt=PROMPT)


def _problem_of(pipeline: Pipeline) -> str:
    if _is_disk_full(pipeline):
        return "the broker's disk is full"
    if not pipeline.bus.connected:
        return "the broker is unreachable"
    return ", ".join(f"{stage}: {problem}" for stage, problem in pipeline.membership.problems().items())


def _require_all_stages(pipeline: Pipeline) -> None:
    if problem := _problem_of(pipeline):
        raise _failed(pipeline, problem)


def _failed(pipeline: Pipeline, cause: str) -> ApiError:
    return refusal(f"The probe of `{pipeline.card.name}` failed: {cause}.", status=503, code="unhealthy")
