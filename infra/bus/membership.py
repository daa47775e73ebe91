"""Who is on the bus, by their heartbeats. Ages are on the reader's clock, so hosts' clocks may differ."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from nats.aio.msg import Msg

from tokenbus.infra.bus.link import Link
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.orders import PauseMode
from tokenbus.schemas.status import OUTPUT_STAGES, WORKER_STAGES, Stage, WorkerExit, WorkerStatus

HEARTBEAT_INTERVAL = 0.5
SILENT_AFTER = 3.0
UNOWNED_AFTER = 5.0
"""A live worker takes a free partition well within this."""


async def listen_for_exits(link: Link, hear: Callable[[str], None]) -> None:
    """Calls `hear` with the name of each worker that its supervisor has seen exit."""

    async def receive(msg: Msg) -> None:
        if isinstance(notice := await link.unpack(msg.data, (WorkerExit,)), WorkerExit):
            hear(notice.worker)

    await link.nc.subscribe(link.streams.exits, cb=receive)


class Membership:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._heard: dict[str, tuple[float, WorkerStatus]] = {}
        self._news = asyncio.Event()
        self._all_owned_at: dict[Stage, float] = {}
        self.on_status: set[Callable[[WorkerStatus], None]] = set()
        self.on_exit: set[Callable[[str], object]] = set()
        """Each is called with a worker's name, just before `workers` loses it."""

    async def listen(self) -> None:
        await self._link.nc.subscribe(self._link.streams.status, cb=self._hear)
        await listen_for_exits(self._link, self._hear_exit)
        await self._link.tell(self._link.streams.roll_call)

    def workers(self) -> list[WorkerStatus]:
        """The latest status of each worker that has not fallen silent."""
        horizon = time.monotonic() - SILENT_AFTER
        return [status for heard, status in self._heard.values() if heard > horizon]

    def executors(self) -> list[WorkerStatus]:
        return [status for status in self.workers() if status.stage == "executor"]

    def paused(self) -> PauseMode | None:
        """The mode of the pause that any executor reports."""
        return next((status.paused for status in self.executors() if status.paused), None)

    def problems(self) -> dict[Stage, str]:
        """Each stage that is "silent", "starting", "stalled" or, in some partition, "unowned"."""
        workers = self.workers()
        problems: dict[Stage, str] = {}
        for stage in WORKER_STAGES:
            own = [status for status in workers if status.stage == stage]
            ready = [status for status in own if status.ready]
            if all(status.activity == "stalled" for status in ready):
                problems[stage] = "stalled" if ready else "starting" if own else "silent"
            elif stage in OUTPUT_STAGES and time.monotonic() - self._all_owned_at[stage] > UNOWNED_AFTER:
                problems[stage] = "unowned"
        return problems

    async def card(self) -> ModelCard:
        """The model that the workers serve. Waits for the first of them."""
        while not (workers := [one for one in self.workers() if not one.discovered]):
            await self._next_news()
        return workers[0].card

    async def refresh(self, max_wait: float = 0.25) -> None:
        """Ask every worker for its status now, and wait briefly for the answers."""
        asked = time.monotonic()
        await self._link.tell(self._link.streams.roll_call)
        with suppress(TimeoutError):
            async with asyncio.timeout(max_wait):
                while any(asked - SILENT_AFTER < heard < asked for heard, _ in self._heard.values()):
                    await self._next_news()

    async def _next_news(self) -> None:
        self._news.clear()
        await self._news.wait()

    async def _hear(self, msg: Msg) -> None:
        status = await self._link.unpack(msg.data, (WorkerStatus,))
        if isinstance(status, WorkerStatus):
            now = time.monotonic()
            self._heard = {key: entry for key, entry in self._heard.items() if entry[0] > now - SILENT_AFTER}
            is_first = all(one.stage != status.stage for _, one in self._heard.values())
            self._heard[status.worker] = now, status
            if status.stage in OUTPUT_STAGES and (is_first or self._all_owned(status.stage)):
                self._all_owned_at[status.stage] = now
            self._news.set()
            for listener in self.on_status:
                listener(status)

    def _hear_exit(self, worker: str) -> None:
        for listener in self.on_exit:
            listener(worker)
        self._heard.pop(worker, None)
        self._news.set()

    def _all_owned(self, stage: Stage) -> bool:
        working = [one for one in self.workers() if one.stage == stage and one.activity != "stalled"]
        return len({number for one in working for number in one.partitions}) == self._link.streams.partitions
