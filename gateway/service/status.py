"""/health, of one model, and /metrics, of them all."""

import asyncio
from dataclasses import dataclass

from prometheus_client.core import Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.outbound.reply import JsonResponse
from tokenbus.gateway.pipelines.models import Models


@dataclass(frozen=True)
class _Scrape:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class ServiceRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    def routes(self) -> list[Route]:
        return [Route("/health", self.health), Route("/metrics", self.metrics)]

    async def health(self, http: Request) -> Response:
        """By default the gateway's own model's, or one model's fault would close the URL to all."""
        name = http.query_params.get("model")
        pipeline = self._models.get(name) if name else self._models.default
        # It needs no key, so it does not say which models there are.
        if problems := pipeline.monitor.problems() if pipeline else {"model": "unknown"}:
            return JsonResponse({"status": "unhealthy", "problems": problems}, 503, {"retry-after": "1"})
        return JsonResponse({"status": "ok"})

    async def metrics(self, http: Request) -> Response:
        merged: dict[str, Metric] = {}
        for families in await asyncio.gather(*(pipeline.monitor.families() for pipeline in self._models)):
            for family in families:
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return Response(generate_latest(_Scrape([*merged.values()])), media_type=CONTENT_TYPE_PLAIN_0_0_4)
