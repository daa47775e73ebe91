"""/ui. All of its routes are admin routes, and those below it are internal: only the page calls them.

A browser sends its Basic password by itself, but only admin routes take one. So the two routes that the
chat box needs are served under /ui as well, and the page never holds a key.
"""

import asyncio
import time

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.errors import refusal
from tokenbus.gateway.inbound.auth import NOT_ADMIN
from tokenbus.gateway.inspector.detail import detail_of
from tokenbus.gateway.inspector.files import HEADERS, Files
from tokenbus.gateway.inspector.listing import Listing
from tokenbus.gateway.inspector.overview import Overview
from tokenbus.gateway.inspector.shared import Shared
from tokenbus.gateway.openai import errors
from tokenbus.gateway.openai.routes import OpenAIRoutes
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.service.streams import StreamRoutes
from tokenbus.infra.diagnostics.history import WHY_NOT_FOUND, find, gather
from tokenbus.schemas.base import Failure

FRESH_SECONDS = 0.5
MAX_ANSWERS = 64
"""Of one kind, being made or still fresh."""
MAX_SCANS = 2
"""Requests that are read back from the logs at once."""

_UNKNOWN = f"No request has this id or label. {WHY_NOT_FOUND}"
_ASK = "The inspector shows everyone's prompts. Give the server's --admin-key as the password, with any name."


class InspectorRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._views: dict[Pipeline, tuple[Overview, Listing]] = {}
        self._shared = {kind: Shared[bytes](FRESH_SECONDS, MAX_ANSWERS) for kind in ("load", "list", "one")}
        self._scans = asyncio.Semaphore(MAX_SCANS)

    def dialect(self) -> Dialect:
        files, chat, streams = Files(), OpenAIRoutes(self._models), StreamRoutes(self._models, {}, {})
        routes = [
            Route("/ui", files.serve),
            Route("/ui/", _to_the_page),
            Route("/ui/static/{name}", files.serve),
            Route("/ui/api/pipeline", self.pipeline),
            Route("/ui/api/requests", self.requests),
            Route("/ui/api/request", self.request),
            Route("/ui/v1/chat/completions", chat.chat, methods=["POST"]),
            Route("/ui/v1/streams/{id}/end_thinking", streams.end_thinking, methods=["POST"]),
        ]
        return Dialect(_error_response, admin_routes=routes)

    async def pipeline(self, http: Request) -> Response:
        pipeline, overview, _ = self._chosen(http)

        async def make() -> bytes:
            view = await overview.read(pipeline.card)
            return msgspec.json.encode(view | {"models": [one.card.name for one in self._models]})

        return _json(await self._shared["load"].get(pipeline.card.name, make))

    async def requests(self, http: Request) -> Response:
        pipeline, _, listing = self._chosen(http)

        async def make() -> bytes:
            return msgspec.json.encode({"requests": await listing.read(pipeline.bus)})

        return _json(await self._shared["list"].get(pipeline.card.name, make))

    async def request(self, http: Request) -> Response:
        name = http.query_params.get("id", "")

        async def make() -> bytes:
            async with self._scans:
                if not (found := await find([one.bus for one in self._models], name)):
                    raise refusal(_UNKNOWN, status=404, param="id", code="not_found")
                history, namesakes = await gather(*found[-1]), [one.record for one in found[:-1]]
                # A long output takes a while, during which live streams must go on.
                return msgspec.json.encode(
                    await asyncio.to_thread(detail_of, history, namesakes, time.time())
                )

        return _json(await self._shared["one"].get(name, make))

    def _chosen(self, http: Request) -> tuple[Pipeline, Overview, Listing]:
        """A model may leave the bus while a page shows it. That page then gets the gateway's own."""
        self._views = {
            one: self._views.get(one) or (Overview(one.bus, one.roster), Listing()) for one in self._models
        }
        name = http.query_params.get("model")
        pipeline = next((one for one in self._views if one.card.name == name), self._models.default)
        return pipeline, *self._views[pipeline]


async def _to_the_page(http: Request) -> Response:
    return RedirectResponse("../ui")


def _json(body: bytes) -> Response:
    return Response(body, headers=HEADERS, media_type="application/json")


def _error_response(failure: Failure) -> Response:
    response = errors.error_response(replace(failure, message=_ASK) if failure == NOT_ADMIN else failure)
    response.headers.update(HEADERS)
    if failure.status == 401:
        response.headers["www-authenticate"] = 'Basic realm="tokenbus admin key", charset="UTF-8"'
    return response
