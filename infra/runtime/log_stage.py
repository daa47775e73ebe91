"""Runs an output stage's logic on each partition of its input log.

A log has no acknowledgements. Each partition has a bookmark instead: a position at which no sample was
live and whose outputs are all stored. A worker starts from there, and readers drop what it repeats.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, Protocol

from nats.js.errors import KeyNotFoundError

from tokenbus.infra.bus import CONTROL, PARTITIONS, SAMPLED, TOKENS, Bus
from tokenbus.infra.bus.layout import Log
from tokenbus.infra.runtime.heartbeat import Vitals, beat, new_worker_id
from tokenbus.schemas.base import Message
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.status import Stage

logger = logging.getLogger(__name__)

INPUTS: dict[Stage, Log] = {"output-processor": SAMPLED, "detokenizer": TOKENS}
BOOKMARK_INTERVAL = 1.0


class Logic(Protocol):
    def handle(self, message: Any, position: int, /) -> list[Message]: ...

    def __len__(self) -> int: ...


class Bookmark:
    def __init__(self, bus: Bus, stage: Stage, partition: int) -> None:
        self._link = bus.link
        self._key = f"bookmark.{stage}.{partition}"

    async def load(self) -> int:
        async def get() -> int:
            bucket = await self._link.js.key_value(self._link.layout.state)
            try:
                return int((await bucket.get(self._key)).value or 0)
            except (KeyNotFoundError, ValueError):
                return 0

        return await self._link.retry(get)

    async def save(self, position: int) -> None:
        async def put() -> None:
            bucket = await self._link.js.key_value(self._link.layout.state)
            await bucket.put(self._key, b"%d" % position)

        await self._link.retry(put)


class Partition:
    """One partition's logic, and how far it has read."""

    def __init__(self, bus: Bus, stage: Stage, number: int, logic: Logic) -> None:
        self.logic = logic
        self._bus = bus
        self._log = INPUTS[stage]
        self._number = number
        self._bookmark = Bookmark(bus, stage, number)
        self._settled = 0
        self._latest_rows: list[asyncio.Future[int]] = []

    async def run(self) -> None:
        self._settled = await self._bookmark.load()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_bookmark(self._settled))
            async for position, message in await self._bus.follow(
                self._log, self._number, after=self._settled
            ):
                try:
                    self._publish(self.logic.handle(message, position))
                except Exception:
                    self._bus.counters["errors"] += 1
                    logger.exception("failed on position %d of the %s log", position, self._log.name)
                if len(self.logic) == 0:
                    self._settled = position
                await self._bus.outbox.room()

    def _publish(self, outputs: list[Message]) -> None:
        for output in outputs:
            if not isinstance(output, CONTROL.carries):
                self._latest_rows = self._bus.post(output) or self._latest_rows
        # An executor gives up its job on a StopReq, so the finish must be stored first.
        for output in outputs:
            if isinstance(output, CONTROL.carries):
                self._bus.outbox.put(self._bus.layout.subject(CONTROL), output, after=self._latest_rows)

    async def _keep_bookmark(self, saved: int) -> None:
        while True:
            await asyncio.sleep(BOOKMARK_INTERVAL)
            if self._settled != saved:
                saved = self._settled
                await self._bus.outbox.flush()
                await self._bookmark.save(saved)


class LogStage:
    def __init__(self, bus: Bus, stage: Stage, card: ModelCard, new_logic: Callable[[], Logic]) -> None:
        self._bus = bus
        self._stage: Stage = stage
        self._card = card
        self._partitions = [Partition(bus, stage, number, new_logic()) for number in range(PARTITIONS)]

    async def run(self, on_ready: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for partition in self._partitions:
                tasks.create_task(partition.run())
            on_ready()
            await beat(self._bus, self._stage, new_worker_id(self._stage), self._card, self._vitals)

    def _vitals(self) -> Vitals:
        # The logic runs on this loop, so if it is stuck, the heartbeat is silent.
        samples = sum(len(partition.logic) for partition in self._partitions)
        return Vitals(busy_since=time.monotonic() if samples else None, tables={"samples": samples})


async def abandon_unfinished(bus: Bus) -> None:
    """Forget the work that an earlier run left. Only for a bus that has no worker or gateway on it."""
    await bus.empty_queues()
    for stage, log in INPUTS.items():
        end = await bus.end_of(log)
        for partition in range(PARTITIONS):
            await Bookmark(bus, stage, partition).save(end)
