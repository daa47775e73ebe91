"""SGLang's routes that describe a server. `?model=` picks a model."""

import asyncio
from itertools import takewhile

from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus import __version__
from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.outbound.reply import JsonResponse
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pipelines.probe import Probes
from tokenbus.gateway.sglang.errors import error_response
from tokenbus.infra.redaction import without_secrets
from tokenbus.infra.settings import FLAGS
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.status import EngineStatus, WorkerStatus

_MODEL_FLAGS = frozenset(takewhile(lambda name: name != "host", FLAGS))
"""Those of the model and its executors, which come first. A gateway has them for its own model only."""


class InfoRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._probes = Probes()

    def dialect(self) -> Dialect:
        routes = [
            Route("/health_generate", self.health_generate),
            *(Route(path, self.model_info) for path in ("/model_info", "/get_model_info")),
        ]
        admin_routes = [Route(path, self.server_info) for path in ("/server_info", "/get_server_info")]
        return Dialect(error_response, routes, admin_routes)

    async def health_generate(self, http: Request) -> Response:
        name = http.query_params.get("model")
        pipelines = [self._models.named(name)] if name else list(self._models)
        findings = await asyncio.gather(*map(self._probes.check, pipelines))
        return JsonResponse({"status": next((one for one in ("paused", "busy") if one in findings), "ok")})

    async def model_info(self, http: Request) -> Response:
        return JsonResponse(_describe_model(self._models.named(http.query_params.get("model")).card))

    async def server_info(self, http: Request) -> Response:
        pipeline = self._models.named(http.query_params.get("model"))
        await pipeline.roster.refresh()
        card, executors = pipeline.card, [one for one in pipeline.roster.executors() if one.ready]
        states = [_describe_executor(one) for one in sorted(executors, key=lambda one: one.worker)]
        first = states[0] if states else {}
        resolved = {name: first[name] for name in FLAGS if name in first}
        foreign = _MODEL_FLAGS if pipeline.guest else ()
        return JsonResponse(
            {name: value for name, value in without_secrets(pipeline.settings).items() if name not in foreign}
            | resolved
            | _describe_model(card)
            | {
                "model": card.source,
                "context_length": card.max_model_len,
                "max_running_requests": first.get("max_num_seqs"),
                "max_total_num_tokens": first.get("max_total_num_tokens"),
                "paused": pipeline.roster.paused(),
                "internal_states": states,
                "version": __version__,
            }
        )


def _describe_model(card: ModelCard) -> dict[str, object]:
    return {
        "model_path": card.source,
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
