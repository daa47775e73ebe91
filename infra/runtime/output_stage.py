"""Runs an output stage: it takes and gives up partitions as the other workers of its stage come and go."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenbus.infra.bus import Bus
from tokenbus.infra.runtime.heartbeat import Vitals, beat, new_worker_id
from tokenbus.infra.runtime.leases import Leases
from tokenbus.infra.runtime.partition import Logic, Partition
from tokenbus.infra.tasks import cancel, end
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.status import Stage, WorkerStatus

logger = logging.getLogger(__name__)

TICK = 0.1
HANDOVER_TIMEOUT = 1.0
"""How long a last snapshot may take. Without it, the next owner starts from the one before."""


@dataclass
class _Owned:
    partition: Partition
    tasks: list[asyncio.Task[None]]
    duties: list[asyncio.Task[None]]


class OutputStageRunner:
    def __init__(self, bus: Bus, stage: Stage, card: ModelCard, new_logic: Callable[[], Logic]) -> None:
        self._bus = bus
        self._stage: Stage = stage
        self._card = card
        self._new_logic = new_logic
        self._name = new_worker_id(stage)
        self._leases = Leases(self._name, bus.streams.partitions)
        self._owned: dict[int, _Owned] = {}
        self._news = asyncio.Event()
        self._draining = False
        self.duties: list[Callable[[], Coroutine[Any, Any, None]]] = []
        """Tasks to run beside the partitions, for as long as the stage runs."""
        self.sole_duties: list[Callable[[], Coroutine[Any, Any, None]]] = []
        """Tasks that need only one of the stage's workers. They go with the first partition."""

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Returns once it has been drained."""
        heart = beat(self._bus, self._stage, self._name, self._card, self._vitals)
        background = [asyncio.create_task(work) for work in (heart, *(duty() for duty in self.duties))]
        try:
            membership = await self._bus.membership()
            membership.on_status.add(self._hear)
            membership.on_exit.add(self._hear_exit)
            on_ready()
            while not self._draining:
                for task in [*background, *self._tasks()]:
                    if task.done():
                        task.result()
                await self._own(self._leases.wanted(self._positions(), time.monotonic()))
                with suppress(TimeoutError):
                    async with asyncio.timeout(TICK):
                        await self._news.wait()
                self._news.clear()
            await self._own(set())
            with suppress(TimeoutError):  # the peers take over sooner if they hear of it
                async with asyncio.timeout(HANDOVER_TIMEOUT):
                    while any(
                        one.worker == self._name and (one.ready or one.partitions)
                        for one in membership.workers()
                    ):
                        self._news.clear()
                        await self._news.wait()
        finally:
            await end([*background, *self._tasks()])

    def drain(self) -> None:
        self._draining = True
        self._news.set()

    def logics(self) -> list[Logic]:
        """The logic of each partition that this worker owns now."""
        return [owned.partition.logic for owned in self._owned.values()]

    def _hear(self, status: WorkerStatus) -> None:
        if status.stage == self._stage:
            self._leases.hear(status, time.monotonic())
            self._news.set()

    def _hear_exit(self, worker: str) -> None:
        self._leases.forget(worker)
        self._news.set()

    async def _own(self, wanted: set[int]) -> None:
        if wanted == self._owned.keys() and not self._draining:
            return
        for number in wanted - self._owned.keys():
            partition = Partition(self._bus, self._stage, number, self._new_logic())
            tasks = [asyncio.create_task(work) for work in (partition.read(), partition.keep_snapshots())]
            duties = [asyncio.create_task(duty()) for duty in self.sole_duties if number == 0]
            self._owned[number] = _Owned(partition, tasks, duties)
        await asyncio.gather(*map(self._give_up, self._owned.keys() - wanted))
        logger.debug("owns partitions %s", sorted(self._owned))
        await self._bus.link.tell(self._bus.streams.roll_call)  # so that all hear of it now

    async def _give_up(self, number: int) -> None:
        owned = self._owned[number]
        for duty in owned.duties:  # Not waited for, since no peer reads the partition until this returns.
            cancel(duty)
        await end(owned.tasks)
        if not self._leases.overtaken(number, owned.partition.position):
            owned.tasks = [asyncio.create_task(owned.partition.hand_over())]
            await asyncio.wait(owned.tasks, timeout=HANDOVER_TIMEOUT)
            await end(owned.tasks)
        del self._owned[number]

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [task for owned in self._owned.values() for task in (*owned.tasks, *owned.duties)]

    def _positions(self) -> dict[int, int]:
        return {number: owned.partition.position for number, owned in self._owned.items()}

    def _vitals(self) -> Vitals:
        # The logic runs on this loop, so if it is stuck, the heartbeat is silent.
        samples = sum(map(len, self.logics()))
        return Vitals(
            ready=not self._draining,
            busy_since=time.monotonic() if samples else None,
            tables={"samples": samples},
            partitions=self._positions(),
            handled={number: owned.partition.handled for number, owned in self._owned.items()},
        )
