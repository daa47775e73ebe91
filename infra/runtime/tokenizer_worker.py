"""Runs the tokenizer's logic on the queue of requests.

A request is acknowledged only once its outputs are stored. The logic runs on a thread of its own, so
that heartbeats and lease renewals go on during a slow request.

That thread works on one request at a time. For one that two workers have already lost, it first notes
the trial in the broker, so that a crash is laid at that request's door and not at those held with it.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any

from msgspec.structs import replace

from tokenbus.infra.bus import REQUESTS, Bus, Delivery
from tokenbus.infra.bus.queue import RENEW_INTERVAL
from tokenbus.infra.runtime.crash_counter import CrashCounter
from tokenbus.infra.runtime.heartbeat import Vitals, beat, new_worker_id
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.base import BaseReq, Failure, Message
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.pooling import AnyJob, AnyRequest
from tokenbus.schemas.records import PromptRecord
from tokenbus.schemas.requests import TokenizedGenerateReqInput, TokenizerVerdict

logger = logging.getLogger(__name__)

Handler = Callable[[Any], list[Message]]

MAX_HELD = 16
SUSPECT_AFTER = 2
GUILTY_AFTER = 2
"""Crashes on trial. One may be chance."""
DRAIN_PATIENCE = 10.0

BROKEN = Failure(message="The tokenizer failed on this request. See the server's log.", status=500)
POISON = Failure(
    message="This request crashes the tokenizer. See the server's log.", status=500, code="quarantined"
)


class TokenizerWorker:
    def __init__(self, bus: Bus, card: ModelCard, handle: Handler) -> None:
        self._bus = bus
        self._card = card
        self._handle = handle
        self._thread = ThreadPoolExecutor(1, "tokenizer")
        self._held: dict[int, Delivery] = {}
        self._serving: set[asyncio.Task[None]] = set()
        self._freed = asyncio.Event()
        self._draining = asyncio.Event()
        self._busy_since: float | None = None

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Returns once it has drained."""
        async with asyncio.TaskGroup() as tasks:
            worker = new_worker_id("tokenizer")
            heartbeat = tasks.create_task(beat(self._bus, "tokenizer", worker, self._card, self._vitals))
            renewing = tasks.create_task(self._renew())
            pulling = tasks.create_task(self._pull(tasks))
            on_ready()
            await self._draining.wait()
            cancel(pulling)
            with suppress(TimeoutError):  # what is left is delivered again
                async with asyncio.timeout(DRAIN_PATIENCE):
                    while self._held:
                        await self._next_change()
                    await self._bus.link.retry(self._bus.link.nc.flush)
            for task in (heartbeat, renewing, *self._serving):
                cancel(task)

    def drain(self) -> None:
        self._draining.set()

    async def _pull(self, tasks: asyncio.TaskGroup) -> None:
        async with aclosing(self._bus.puller(REQUESTS).deliveries(self._wanted)) as deliveries:
            async for delivery in deliveries:
                if delivery.position not in self._held:
                    self._serving.add(task := tasks.create_task(self._serve(delivery)))
                    task.add_done_callback(self._serving.discard)
                self._held[delivery.position] = delivery

    async def _wanted(self) -> int:
        while len(self._held) >= MAX_HELD or self._vitals().activity == "stalled":
            await self._next_change()
        return MAX_HELD - len(self._held)

    async def _next_change(self) -> None:
        self._freed.clear()
        await self._freed.wait()

    async def _serve(self, delivery: Delivery) -> None:
        request, loop = delivery.message, asyncio.get_running_loop()
        assert isinstance(request, BaseReq)
        trials = CrashCounter(self._bus.link, request.rid) if delivery.count > SUSPECT_AFTER else None
        try:
            outputs = await loop.run_in_executor(self._thread, self._work, request, delivery, trials, loop)
            await asyncio.gather(*(stored for output in outputs for stored in self._bus.post(output)))
            # Only now, so that it does not delay the first token.
            jobs = [_as_recorded(output) for output in outputs if isinstance(output, AnyJob)]
            if jobs and isinstance(request, AnyRequest):
                record = PromptRecord(
                    rid=request.rid, route=request.route, request=request, jobs=jobs, card=self._card
                )
                await asyncio.wait(self._bus.post(record))
        except Exception:
            self._bus.counters["errors"] += 1
            logger.exception("failed on the request at position %d", delivery.position)
            await self._bus.send(_refusal(request, BROKEN))
        await self._held[delivery.position].ack()
        del self._held[delivery.position]
        self._freed.set()

    def _work(
        self,
        request: BaseReq,
        delivery: Delivery,
        trials: CrashCounter | None,
        loop: asyncio.AbstractEventLoop,
    ) -> list[Message]:
        self._busy_since = time.monotonic()
        try:
            if trials and asyncio.run_coroutine_threadsafe(trials.begin(), loop).result() >= GUILTY_AFTER:
                logger.error("request %s has crashed tokenizers, and is refused", request.rid)
                return [_refusal(request, POISON)]
            return [
                replace(one, request_time=delivery.stored_time) if isinstance(one, TokenizerVerdict) else one
                for one in self._handle(request)
            ]
        finally:
            if trials:
                asyncio.run_coroutine_threadsafe(trials.clear(), loop).result()
            self._busy_since = None

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(RENEW_INTERVAL)
            if self._vitals().activity != "stalled":
                for delivery in list(self._held.values()):
                    await delivery.renew()

    def _vitals(self) -> Vitals:
        return Vitals(busy_since=self._busy_since, tables={"requests": len(self._held)})


def _as_recorded(job: AnyJob) -> AnyJob:
    if isinstance(job, TokenizedGenerateReqInput) and job.tiles:
        return replace(job, tiles=[replace(tile, pixels=b"") for tile in job.tiles])
    return job


def _refusal(request: BaseReq, failure: Failure) -> TokenizerVerdict:
    return TokenizerVerdict(rid=request.rid, route=request.route, failure=failure)
