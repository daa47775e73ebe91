"""/generate, /open_session and /close_session."""

import asyncio
import math
import secrets
import time
from typing import Annotated

from msgspec import Meta, Struct, convert, to_builtins
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.body import parse, read_fields
from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.errors import refusal
from tokenbus.gateway.limits import TokenCount
from tokenbus.gateway.models import Models
from tokenbus.gateway.reply import JsonResponse, WholeReply, reply_to
from tokenbus.gateway.sglang.body import GenerateBody, Name
from tokenbus.gateway.sglang.errors import error_response
from tokenbus.gateway.sglang.render import GenerateRenderer
from tokenbus.gateway.sglang.sessions import Sessions
from tokenbus.gateway.sglang.turns import Turns, TurnsReply
from tokenbus.gateway.sglang.unsupported import UNSUPPORTED, refuse_unsupported
from tokenbus.gateway.sglang.view import View
from tokenbus.gateway.state import ReqState
from tokenbus.schemas.base import Failure
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.records import RequestRecord

SWEEP_SECONDS = 1.0

_SPELLINGS: dict[str | None, str] = {
    "max_tokens": "sampling_params.max_new_tokens",
    "min_tokens": "sampling_params.min_new_tokens",
    **{name: f"sampling_params.{name}" for name in ("n", "logit_bias", "stop_token_ids")},
}
"""The fields that the tokenizer may blame."""


class OpenSessionBody(Struct):
    capacity_of_str_len: TokenCount
    session_id: Name | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None


class CloseSessionBody(Struct):
    session_id: Name


class GenerateRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._opening = asyncio.Lock()
        self._swept = -math.inf

    def dialect(self) -> Dialect:
        routes = [
            Route("/generate", self.generate, methods=["POST", "PUT"]),
            Route("/open_session", self.open_session, methods=["GET", "POST"]),
            Route("/close_session", self.close_session, methods=["GET", "POST"]),
        ]
        return Dialect(_error_response, routes, renderers={GenerateRenderer.ID_PREFIX: _renderer_again})

    async def generate(self, http: Request) -> Response:
        fields = await read_fields(http)
        pipeline = self._models.named(fields.get("model"), "generate")
        refuse_unsupported(fields, UNSUPPORTED)
        body, incremental = parse(fields, GenerateBody), pipeline.settings.incremental_streaming_output
        request, view, sessions = body.translate(pipeline.route, incremental=incremental)
        turns = Turns(pipeline) if any(sessions) else None
        if turns:
            request = await turns.join(request, sessions, http.receive)
        kept = None if body.lifetime == "plain" else to_builtins(view)
        prefix, labels = GenerateRenderer.ID_PREFIX, view.labels(request.n)
        state = pipeline.track(http, request, prefix, lifetime=body.lifetime, view=kept, labels=labels)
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

    async def open_session(self, http: Request) -> Response:
        fields = await read_fields(http)
        pipeline = self._models.named(fields.get("model"), "generate")
        refuse_unsupported(fields, {"streaming"})
        body, sessions = parse(fields, OpenSessionBody), Sessions(pipeline.bus)
        name = body.session_id or secrets.token_hex(16)
        await sessions.count()  # Without a broker, fail now and not after a wait for the lock.
        async with self._opening:
            if await sessions.find(name) is None:  # A duplicate is refused for what it is.
                await self._make_room(sessions, pipeline.settings.max_sessions)
            await sessions.open(name, body.capacity_of_str_len, body.timeout)
        return JsonResponse(name)

    async def close_session(self, http: Request) -> Response:
        fields = await read_fields(http)
        sessions = Sessions(self._models.named(fields.get("model"), "generate").bus)
        await sessions.close(await sessions.named(parse(fields, CloseSessionBody).session_id, "session_id"))
        return Response()

    async def _make_room(self, sessions: Sessions, most: int) -> None:
        if await sessions.count() < most:
            return
        if time.monotonic() - self._swept > SWEEP_SECONDS:
            await sessions.sweep()
            self._swept = time.monotonic()
        if await sessions.count() >= most:
            message = f"The server has its limit of {most} open sessions. Close one, or raise --max-sessions."
            raise refusal(message, status=429, code="too_many_sessions")


def _error_response(failure: Failure) -> Response:
    return error_response(replace(failure, param=_SPELLINGS.get(failure.param, failure.param)))


def _renderer_again(record: RequestRecord, state: ReqState, card: ModelCard) -> GenerateRenderer:
    return GenerateRenderer(convert(record.view, View), state)
