"""The routes that describe a server: health, metrics, and SGLang's info. `?model=` picks a model."""

import asyncio
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from msgspec.structs import asdict
from prometheus_client.core import Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from tokenbus import __version__
from tokenbus.gateway.api.common.errors import sglang_error_response
from tokenbus.gateway.http.app import ApiRoute, Dialect
from tokenbus.gateway.http.auth import all_tenants, tenant_of
from tokenbus.gateway.http.json_body import JsonResponse
from tokenbus.gateway.models.health import Probes, problems_of
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.redaction import without_secrets
from tokenbus.infra.settings import FLAGS
from tokenbus.schemas.status import EngineStatus, WorkerStatus

_MODEL_FLAGS = frozenset(takewhile(lambda name: name != "host", FLAGS))
"""The flags of the model and its executors, which come first. A gateway knows them only for its own model."""


@dataclass(frozen=True)
class _Scrape:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class StatusRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def routes(self) -> list[ApiRoute]:
        return [
            ApiRoute("GET", "/health", self.health, "Whether every stage works", query=["model"], key="none"),
            ApiRoute("GET", "/metrics", self.metrics, "Metrics, in Prometheus's text form"),
        ]

    async def health(self, http: Request) -> Response:
        """By default only the gateway's own model counts, or one model's fault would close the URL to all."""
        name = http.query_params.get("model")
        pipeline = self._models.get(name) if name else self._models.default
        # It needs no key, so it does not say which models there are.
        if problems := problems_of(pipeline) if pipeline else {"model": "unknown"}:
            return JsonResponse({"status": "unhealthy", "problems": problems}, 503, {"retry-after": "1"})
        return JsonResponse({"status": "ok"})

    async def metrics(self, http: Request) -> Response:
        merged: dict[str, Metric] = {}
        scrapes = (one.collector.families(tenant_of(http), all_tenants(http)) for one in self._models)
        for families in await asyncio.gather(*scrapes):
            for family in families:
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return Response(generate_latest(_Scrape([*merged.values()])), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class InfoRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._probes = Probes()

    def dialect(self) -> Dialect:
        get = partial(ApiRoute, "GET", query=["model"])
        model, server = "Describe a model, in SGLang's form", "The server's settings and load"
        routes = [
            get("/health_generate", self.health_generate, "Send a probe through every stage"),
            get("/model_info", self.model_info, model),
            get("/get_model_info", self.model_info, model),
            get("/server_info", self.server_info, server, key="admin"),
            get("/get_server_info", self.server_info, server, key="admin"),
        ]
        return Dialect(sglang_error_response, routes)

    async def health_generate(self, http: Request) -> Response:
        name = http.query_params.get("model")
        pipelines = [self._models.named(name)] if name else list(self._models)
        findings = await asyncio.gather(*map(self._probes.check, pipelines))
        return JsonResponse({"status": next((one for one in ("paused", "busy") if one in findings), "ok")})

    async def model_info(self, http: Request) -> Response:
        return JsonResponse(_describe_model(self._models.named(http.query_params.get("model"))))

    async def server_info(self, http: Request) -> Response:
        pipeline = self._models.named(http.query_params.get("model"))
        await pipeline.membership.refresh()
        card, executors = pipeline.card, [one for one in pipeline.membership.executors() if one.ready]
        states = [_describe_executor(one) for one in sorted(executors, key=lambda one: one.worker)]
        first = states[0] if states else {}
        resolved = {name: first[name] for name in FLAGS if name in first}
        foreign = _MODEL_FLAGS if pipeline.discovered else ()
        return JsonResponse(
            {name: value for name, value in without_secrets(pipeline.settings).items() if name not in foreign}
            | resolved
            | _describe_model(pipeline)
            | {
                "model": card.source,
                "context_length": card.max_model_len,
                "max_running_requests": first.get("max_num_seqs"),
                "max_total_num_tokens": first.get("max_total_num_tokens"),
                "paused": pipeline.membership.paused(),
                "tenants": all_tenants(http),
                "internal_states": states,
                "version": __version__,
            }
        )


def _describe_model(pipeline: Pipeline) -> dict[str, object]:
    """The version is None unless executors are ready, and all have the same."""
    card, reports = pipeline.card, [one.settings for one in pipeline.membership.executors() if one.ready]
    versions = {one.get("weight_version") for one in reports}
    return {
        "model_path": reports[0].get("model_path", card.source) if reports else card.source,
        "weight_version": versions.pop() if len(versions) == 1 else None,
        "tokenizer_path": card.source,
        "served_model_name": card.name,
        "is_generation": "generate" in card.tasks,
        "max_model_len": card.max_model_len,
        "tool_call_parser": card.tool_format,
        "has_image_understanding": card.vision is not None,
        "has_audio_understanding": False,
    }


def _describe_executor(status: WorkerStatus) -> dict[str, object]:
    load, block_size = status.engine or EngineStatus(), status.settings.get("block_size")
    return {
        "executor": status.worker,
        "paused": status.paused,
        **status.settings,
        **asdict(load),
        "max_total_num_tokens": load.kv_blocks * block_size if isinstance(block_size, int) else None,
    }
