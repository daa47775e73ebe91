"""Runs the tokenizer's logic on the queue of requests.

A request is acknowledged only once its outputs are stored. The logic runs on a thread of its own, so
that heartbeats and lease renewals go on during a slow request.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tokenbus.infra.bus import REQUESTS, Bus, Delivery
from tokenbus.infra.bus.queue import RENEW_INTERVAL
from tokenbus.infra.runtime.heartbeat import Vitals, beat, new_worker_id
from tokenbus.schemas.base import BaseReq, Failure, Message
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import TokenizerVerdict

logger = logging.getLogger(__name__)

Handler = Callable[[Any, int], list[Message]]

MAX_HELD = 16


class QueueStage:
    def __init__(self, bus: Bus, card: ModelCard, handle: Handler) -> None:
        self._bus = bus
        self._card = card
        self._handle = handle
        self._thread = ThreadPoolExecutor(1, "tokenizer")
        self._held: dict[int, Delivery] = {}
        self._freed = asyncio.Event()
        self._busy_since: float | None = None

    async def run(self, on_ready: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            worker = new_worker_id("tokenizer")
            tasks.create_task(beat(self._bus, "tokenizer", worker, self._card, self._vitals))
            tasks.create_task(self._renew())
            on_ready()
            async for delivery in self._bus.puller(REQUESTS).deliveries(self._wanted):
                if delivery.position not in self._held:
                    tasks.create_task(self._serve(delivery))
                self._held[delivery.position] = delivery

    async def _wanted(self) -> int:
        while len(self._held) >= MAX_HELD:
            self._freed.clear()
            await self._freed.wait()
        return MAX_HELD - len(self._held)

    async def _serve(self, delivery: Delivery) -> None:
        request = delivery.message
        try:
            outputs = await asyncio.get_running_loop().run_in_executor(self._thread, self._work, delivery)
            await asyncio.gather(*(stored for output in outputs for stored in self._bus.post(output)))
        except Exception:
            self._bus.counters["errors"] += 1
            logger.exception("failed on the request at position %d", delivery.position)
            if isinstance(request, BaseReq):
                await self._refuse(request)
        await self._held.pop(delivery.position).ack()
        self._freed.set()

    def _work(self, delivery: Delivery) -> list[Message]:
        self._busy_since = time.monotonic()
        try:
            return self._handle(delivery.message, delivery.position)
        finally:
            self._busy_since = None

    async def _refuse(self, request: BaseReq) -> None:
        failure = Failure(message="The tokenizer failed on this request. See the server's log.", status=500)
        await self._bus.send(TokenizerVerdict(rid=request.rid, route=request.route, failure=failure))

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(RENEW_INTERVAL)
            if self._vitals().activity != "stalled":
                for delivery in list(self._held.values()):
                    await delivery.renew()

    def _vitals(self) -> Vitals:
        return Vitals(busy_since=self._busy_since, tables={"requests": len(self._held)})
