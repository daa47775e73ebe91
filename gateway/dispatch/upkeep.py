"""What a gateway does once a second: renew its lease, end what is overdue, and look for what is lost.

Waits are counted in these rounds and not by the clock, so a gateway that wakes from a freeze does not
take the silence for a fault.
"""

import asyncio
import itertools
from contextlib import suppress

from tokenbus.gateway.dispatch.admission import FAST_POLL
from tokenbus.gateway.dispatch.dispatcher import Dispatcher
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.infra.bus import Bus, BusError, Membership, notices
from tokenbus.schemas.records import ClaimsNotice, Notice
from tokenbus.schemas.status import WORKER_STAGES, WorkerStatus

RECHECK_ROUNDS = 15


class Upkeep:
    def __init__(self, bus: Bus, membership: Membership, dispatcher: Dispatcher) -> None:
        self._bus, self._membership, self._dispatcher = bus, membership, dispatcher
        self._lost: list[ReqState] = []
        membership.on_status.add(dispatcher.admission.hear)

    async def run(self) -> None:
        async with notices.listening(self._bus, self._hear):
            while True:
                self._dispatcher.admission.count_round()
                self._dispatcher.sweep()
                self._lost += self._find_lost()
                await notices.announce(self._bus, self._dispatcher.lease())
                await asyncio.sleep(notices.INTERVAL)

    async def poll_logs(self) -> None:
        """A task apart from `run`, because a poll waits for the broker."""
        while True:
            with suppress(BusError):
                await self._dispatcher.admission.poll_logs()
                self._dispatcher.output_reader.note_log_start(self._dispatcher.admission.text_start)
                self._dispatcher.archive_aging()
            await asyncio.sleep(self._dispatcher.admission.poll_interval)

    async def measure_shares(self) -> None:
        """A task apart from `poll_logs`, because it may read for seconds."""
        while True:
            with suppress(BusError):
                await self._dispatcher.admission.measure_shares()
            await asyncio.sleep(FAST_POLL)

    async def look_for_lost(self) -> None:
        for rounds in itertools.count(1):
            await asyncio.sleep(notices.INTERVAL)
            with suppress(BusError):
                while self._lost:
                    await self._dispatcher.resubmit(self._lost.pop(0))
                if rounds % RECHECK_ROUNDS == 0:
                    await self._dispatcher.recheck()

    def _hear(self, notice: Notice) -> None:
        if isinstance(notice, ClaimsNotice):
            self._dispatcher.watchdog.on_claims(notice.rids)

    def _find_lost(self) -> list[ReqState]:
        busy = {worker.stage for worker in self._membership.workers() if _has_work(worker)}
        healthy = self._bus.connected and not self._membership.problems() and not self._membership.paused()
        delayed = any(worker.tables.get("delayed") for worker in self._membership.workers())
        return self._dispatcher.watchdog.lost(set(WORKER_STAGES) - busy, healthy=healthy, delayed=delayed)


def _has_work(worker: WorkerStatus) -> bool:
    return worker.activity != "idle" or any(worker.tables.values())
