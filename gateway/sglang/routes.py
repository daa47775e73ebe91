"""/generate: it reads a body, translates it, and hands it to the dispatcher."""

from msgspec import convert
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.inbound.body import parse, read_fields
from tokenbus.gateway.outbound.reply import WholeReply, reply_to
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.sglang.body import GenerateBody
from tokenbus.gateway.sglang.errors import error_response
from tokenbus.gateway.sglang.render import GenerateRenderer
from tokenbus.gateway.sglang.sessions.routes import SessionRoutes
from tokenbus.gateway.sglang.sessions.turns import Turns, TurnsReply
from tokenbus.gateway.sglang.unsupported import UNSUPPORTED, refuse_unsupported
from tokenbus.gateway.sglang.view import View
from tokenbus.schemas.base import Failure
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.records import RequestRecord

_SPELLINGS: dict[str | None, str] = {
    "max_tokens": "sampling_params.max_new_tokens",
    "min_tokens": "sampling_params.min_new_tokens",
    **{name: f"sampling_params.{name}" for name in ("n", "logit_bias", "stop_token_ids")},
}
"""The fields that the tokenizer may blame."""


class GenerateRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    def dialect(self) -> Dialect:
        routes = [
            Route("/generate", self.generate, methods=["POST", "PUT"]),
            *SessionRoutes(self._models).routes(),
        ]
        return Dialect(_error_response, routes, renderers={GenerateRenderer.ID_PREFIX: _renderer_again})

    async def generate(self, http: Request) -> Response:
        fields = await read_fields(http)
        pipeline, adapter = self._models.chosen({"model": fields.get("model")}, "generate")
        refuse_unsupported(fields, UNSUPPORTED)
        body, incremental = parse(fields, GenerateBody), pipeline.settings.incremental_streaming_output
        adapters = body.adapters(pipeline.adapters, adapter)
        request, view, sessions = body.translate(pipeline.route, adapters, incremental=incremental)
        request = replace(request, prompts=await pipeline.images.load_all(request.prompts))
        turns = Turns(pipeline) if any(sessions) else None
        if turns:
            request = await turns.join(request, sessions, http.receive)
        prefix, labels = GenerateRenderer.ID_PREFIX, view.labels(request.n)
        state = pipeline.track(http, request, prefix, lifetime=body.lifetime, view=view, labels=labels)
        renderer = GenerateRenderer(view, state)

        async def on_accepted() -> None:
            if turns:
                await turns.begin(state, renderer.names)
            state.announced = body.background  # It runs on, whether or not its client learns its id.

        state.on_accepted = on_accepted
        # SGLang answers a background request like any other.
        if body.stream or "respond-async" in http.headers.get("prefer", ""):
            reply = reply_to(pipeline.dispatcher, state, renderer, stream=body.stream)
        else:
            reply = WholeReply(pipeline.dispatcher, state, renderer)
        return TurnsReply(reply, turns, state, renderer) if turns else reply


def _error_response(failure: Failure) -> Response:
    return error_response(replace(failure, param=_SPELLINGS.get(failure.param, failure.param)))


def _renderer_again(record: RequestRecord, state: ReqState, card: ModelCard) -> GenerateRenderer:
    return GenerateRenderer(convert(record.view, View), state)
