"""One model's health and metrics: its whole pipeline, as this gateway hears it on the bus."""

import asyncio
from collections.abc import Callable

from prometheus_client.core import Metric

from tokenbus.gateway.metrics import RequestMetrics, StageMetrics
from tokenbus.infra.bus import Bus, BusError, Membership, notices
from tokenbus.schemas.status import WorkerStatus

COUNT_INTERVAL = 1.0
"""Shorter than the roster remembers a worker, so that its last report is counted."""


class Monitor:
    def __init__(
        self, bus: Bus, roster: Membership, requests: RequestMetrics, status: Callable[[], WorkerStatus]
    ) -> None:
        self._bus, self._roster, self._requests, self._status = bus, roster, requests, status
        self._stages = StageMetrics(status().card.name)

    async def inherit(self) -> None:
        """Take another gateway's totals, or this one's would lack the workers that left before it came."""
        if (ledger := await notices.ask_for_ledger(self._bus)) is not None:
            self._stages.inherit(ledger)

    async def run(self) -> None:
        await notices.offer_ledger(self._bus, self._stages.ledger)
        while True:
            self._count()
            await asyncio.sleep(COUNT_INTERVAL)

    def problems(self) -> dict[str, str]:
        # Without the broker every stage is silent, and none is to blame.
        if not self._bus.connected:
            return {"broker": "unreachable"}
        return {str(stage): problem for stage, problem in self._roster.problems().items()}

    async def families(self) -> list[Metric]:
        await self._roster.refresh()
        try:
            backlog = await self._bus.backlog()
        except BusError:
            backlog = None
        workers = self._count()
        return [*self._stages.families(workers, backlog), *self._requests.families(self._stages.totals)]

    def _count(self) -> list[WorkerStatus]:
        own = self._status()
        workers = [own, *(worker for worker in self._roster.workers() if worker.worker != own.worker)]
        self._stages.count(workers)
        return workers
