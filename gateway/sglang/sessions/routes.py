"""/open_session and /close_session."""

import asyncio
import math
import secrets
import time
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.errors import refusal
from tokenbus.gateway.inbound.body import parse, read_fields
from tokenbus.gateway.limits import TokenCount
from tokenbus.gateway.outbound.reply import JsonResponse
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.sglang.sessions.params import Name
from tokenbus.gateway.sglang.sessions.store import Sessions
from tokenbus.gateway.sglang.unsupported import refuse_unsupported

SWEEP_SECONDS = 1.0
"""A full table is searched for timed-out sessions no more often."""


class OpenSessionBody(Struct):
    capacity_of_str_len: TokenCount
    session_id: Name | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None


class CloseSessionBody(Struct):
    session_id: Name


class SessionRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._opening = asyncio.Lock()
        self._swept = -math.inf

    def routes(self) -> list[Route]:
        return [
            Route("/open_session", self.open_session, methods=["GET", "POST"]),
            Route("/close_session", self.close_session, methods=["GET", "POST"]),
        ]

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
