"""Runs the tokenizer's logic on the queue of requests.

A request is acknowledged only once its outputs are stored. The logic runs on a thread of its own, so
that heartbeats and lease renewals go on during a slow request.

That thread works on one request at a time. Before it begins a suspect (see `schemas.quarantine`), it counts
the attempt in the broker, so that a crash is blamed on that request and not on those held with it.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any

from msgspec.structs import replace
from nats.js.errors import KeyNotFoundError

from tokenbus.infra.bus import REQUESTS, Bus, Delivery
from tokenbus.infra.bus.link import Link
from tokenbus.infra.bus.queue import RENEW_INTERVAL
from tokenbus.infra.runtime.heartbeat import Vitals, beat, new_worker_id
from tokenbus.infra.tasks import cancel
from tokenbus.schemas import quarantine
from tokenbus.schemas.base import BaseReq, Failure, Message
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.pooling import AnyJob, AnyRequest
from tokenbus.schemas.records import PromptRecord
from tokenbus.schemas.requests import TokenizedGenerateReqInput, TokenizerVerdict

logger = logging.getLogger(__name__)

Handler = Callable[[Any], list[Message]]

MAX_HELD = 16
DRAIN_TIMEOUT = 10.0

BROKEN = Failure(message="The tokenizer failed on this request. See the server's log.", status=500)


class CrashCounter:
    """Counts how often a request was begun and not finished. A crash cannot lose a count in the broker."""

    def __init__(self, link: Link, rid: str) -> None:
        self._link = link
        self._bucket = link.streams.state
        self._key = f"trials.{hashlib.sha256(rid.encode()).hexdigest()[:24]}"

    async def begin(self) -> int:
        """Count one more attempt, and return how many came before it."""

        async def get() -> int:
            bucket = await self._link.js.key_value(self._bucket)
            try:
                return int((await bucket.get(self._key)).value or 0)
            except KeyNotFoundError:
                return 0
            except ValueError as error:
                self._link.count_garbage(error)
                return 0

        async def put() -> None:
            await (await self._link.js.key_value(self._bucket)).put(self._key, b"%d" % (before + 1))

        before = await self._link.retry(get)
        await self._link.retry(put)
        return before

    async def clear(self) -> None:
        # Deleting a key would leave a marker behind for good.
        subject = f"$KV.{self._bucket}.{self._key}"
        await self._link.retry(lambda: self._link.js.purge_stream(f"KV_{self._bucket}", subject=subject))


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
                async with asyncio.timeout(DRAIN_TIMEOUT):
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
        is_suspect = quarantine.TOKENIZER.is_suspect(delivery.count - 1)
        crashes = CrashCounter(self._bus.link, request.rid) if is_suspect else None
        try:
            outputs = await loop.run_in_executor(self._thread, self._work, request, delivery, crashes, loop)
            await asyncio.gather(*(stored for output in outputs for stored in self._bus.post(output)))
            # The prompt is recorded only now, so that it does not delay the first token.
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
        crashes: CrashCounter | None,
        loop: asyncio.AbstractEventLoop,
    ) -> list[Message]:
        self._busy_since = time.monotonic()
        try:
            lone_crashes = asyncio.run_coroutine_threadsafe(crashes.begin(), loop).result() if crashes else 0
            if quarantine.TOKENIZER.is_guilty(lone_crashes):
                logger.error("request %s has crashed tokenizers, and is refused", request.rid)
                return [_refusal(request, quarantine.TOKENIZER.failure)]
            return [
                replace(one, request_time=delivery.stored_time) if isinstance(one, TokenizerVerdict) else one
                for one in self._handle(request)
            ]
        finally:
            if crashes:
                asyncio.run_coroutine_threadsafe(crashes.clear(), loop).result()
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
