"""The route /generate, with those of its sessions."""

from msgspec import convert
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.api.common.errors import sglang_error_response
from tokenbus.gateway.api.common.reply import WholeReply, reply_to
from tokenbus.gateway.api.common.streams import Resumer, resumer_by_event_id
from tokenbus.gateway.api.common.submit import is_private, submit
from tokenbus.gateway.api.sglang.protocol import UNSUPPORTED, GenerateBody, SamplingField, refuse_unsupported
from tokenbus.gateway.api.sglang.render import GenerateRenderer, View
from tokenbus.gateway.api.sglang.sessions import SessionRoutes, TurnsReply
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.http.app import ApiRoute, Dialect
from tokenbus.gateway.http.json_body import parse, read_fields
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.schemas.base import Failure
from tokenbus.schemas.model import ModelCard

_SPELLINGS: dict[str | None, str] = {
    "max_tokens": "sampling_params.max_new_tokens",
    "min_tokens": "sampling_params.min_new_tokens",
    **{name: f"sampling_params.{name}" for name in ("n", "logit_bias", "stop_token_ids")},
}
"""The fields that the tokenizer may blame."""


class GenerateRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models, self._sessions = models, SessionRoutes(models)

    def dialect(self) -> Dialect:
        summary, body = "Generate, in SGLang's form", (GenerateBody, SamplingField)
        generate = ApiRoute("POST PUT", "/generate", self.generate, summary, body, streams=True)
        return Dialect(_error_response, [generate, *self._sessions.routes()])

    def resumers(self) -> dict[str, Resumer]:
        return {GenerateRenderer.ID_PREFIX: resumer_by_event_id(_renderer_again)}

    async def generate(self, http: Request) -> Response:
        fields = await read_fields(http)
        pipeline, adapter = self._models.chosen({"model": fields.get("model")}, "generate")
        refuse_unsupported(fields, UNSUPPORTED)
        body, incremental = parse(fields, GenerateBody), pipeline.settings.incremental_streaming_output
        adapters = body.adapters(pipeline.adapters, adapter)
        request, view, sessions = body.translate(pipeline.route, adapters, incremental=incremental)
        request = replace(request, prompts=await pipeline.images.load_all(request.prompts))
        turns = self._sessions.turns(pipeline, http) if any(sessions) else None
        if turns:
            if is_private(pipeline, http):
                raise invalid(
                    "session_params", "a session stores its turns, and this request may not be stored"
                )
            request = await turns.join(request, sessions, http.receive)
        prefix, labels = GenerateRenderer.ID_PREFIX, view.labels(request.n)
        async with submit(
            pipeline, http, request, prefix, lifetime=body.lifetime, view=view, labels=labels
        ) as opened:
            state, renderer = opened.state, GenerateRenderer(view, opened.state)
            if state.reads_back:  # The earlier call with this Idempotency-Key has added the turns.
                turns = None
            if turns:
                await turns.begin(state, renderer.names)
            state.announced = body.background  # It runs on, whether or not its client learns its id.
            # SGLang answers a background request like any other.
            if body.stream or "respond-async" in http.headers.get("prefer", ""):
                reply = reply_to(opened, renderer, stream=body.stream)
            else:
                reply = WholeReply(opened, renderer)
            return TurnsReply(reply, turns, state, renderer) if turns else reply


def _error_response(failure: Failure) -> Response:
    return sglang_error_response(replace(failure, param=_SPELLINGS.get(failure.param, failure.param)))


def _renderer_again(state: ReqState, card: ModelCard) -> GenerateRenderer:
    return GenerateRenderer(convert(state.record.view, View), state)
