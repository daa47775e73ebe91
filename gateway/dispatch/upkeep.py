"""What a gateway does once a second: renew its lease, end what is overdue, and look for what is lost.

Patience is counted in these rounds and not by the clock, so a gateway that wakes from a pause blames nobody.
"""

import asyncio
from contextlib import suppress

from tokenbus.gateway.dispatch.dispatcher import Dispatcher
from tokenbus.infra.bus import Bus, BusError, Membership, notices
from tokenbus.schemas.records import ClaimsNotice, Notice
from tokenbus.schemas.status import WORKER_STAGES, WorkerStatus


class Upkeep:
    def __init__(self, bus: Bus, roster: Membership, dispatcher: Dispatcher) -> None:
        self._bus, self._roster, self._dispatcher = bus, roster, dispatcher

    async def run(self) -> None:
        async with notices.listening(self._bus, self._hear):
            while True:
                self._dispatcher.admission.count_round()
                self._dispatcher.sweep()
                self._resubmit_lost()
                await notices.announce(self._bus, self._dispatcher.lease())
                await asyncio.sleep(notices.INTERVAL)

    async def survey(self) -> None:
        """Apart from `run`, since it waits for the broker."""
        while True:
            with suppress(BusError):
                await self._dispatcher.admission.survey()
                self._dispatcher.feeds.fail_discarded(self._dispatcher.admission.text_start)
            await asyncio.sleep(notices.INTERVAL)

    def _hear(self, notice: Notice) -> None:
        self._dispatcher.admission.hear(notice.oldest)
        if isinstance(notice, ClaimsNotice):
            self._dispatcher.watchdog.on_claims(notice.rids)

    def _resubmit_lost(self) -> None:
        busy = {worker.stage for worker in self._roster.workers() if _has_work(worker)}
        healthy = self._bus.connected and not self._roster.problems() and not self._roster.paused()
        for state in self._dispatcher.watchdog.lost(set(WORKER_STAGES) - busy, healthy=healthy):
            self._dispatcher.resubmit(state)


def _has_work(worker: WorkerStatus) -> bool:
    return worker.activity != "idle" or any(worker.tables.values())
