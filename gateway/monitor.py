"""/health and /metrics: the whole pipeline, as this gateway hears it on the bus."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client.core import Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.metrics import RequestMetrics, StageMetrics
from tokenbus.gateway.reply import JsonResponse
from tokenbus.infra.bus import Bus, BusError, Roster, notices
from tokenbus.schemas.status import WorkerStatus

COUNT_INTERVAL = 1.0
"""Shorter than the roster remembers a worker, so that its last report is counted."""


@dataclass(frozen=True)
class _Scrape:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Monitor:
    def __init__(
        self, bus: Bus, roster: Roster, requests: RequestMetrics, status: Callable[[], WorkerStatus]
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

    async def health(self, request: Request) -> Response:
        # Without the broker every stage is silent, and none is to blame.
        problems = self._roster.problems() if self._bus.connected else {"broker": "unreachable"}
        if problems:
            return JsonResponse({"status": "unhealthy", "problems": problems}, 503, {"retry-after": "1"})
        return JsonResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        await self._roster.refresh()
        try:
            backlog = await self._bus.backlog()
        except BusError:
            backlog = None
        workers = self._count()
        families = [*self._stages.families(workers, backlog), *self._requests.families(self._stages.totals)]
        return Response(generate_latest(_Scrape(families)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _count(self) -> list[WorkerStatus]:
        own = self._status()
        workers = [own, *(worker for worker in self._roster.workers() if worker.worker != own.worker)]
        self._stages.count(workers)
        return workers
