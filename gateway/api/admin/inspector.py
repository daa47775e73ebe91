"""/ui. The routes below it are internal: only the page calls them.

The page's files hold no data and need no key, so that the page can ask for one itself. All the other routes
need that key, the chat box's two included: the page then has one key, and one refusal to understand.
No refusal asks for a Basic password, since a browser would answer that with a prompt of its own.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from importlib.resources import files
from typing import Any, Generic, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tokenbus.gateway.api.common.errors import openai_error_response
from tokenbus.gateway.errors import refusal
from tokenbus.gateway.http.app import ApiRoute, Dialect
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.gateway.observability.inspector.views import Listing, Overview, detail_of
from tokenbus.infra.diagnostics.history import WHY_NOT_FOUND, find, gather
from tokenbus.schemas.base import Failure

FRESH_SECONDS = 0.5
MAX_ANSWERS = 64
"""The most answers of one kind that are being made, or are still fresh."""
MAX_SCANS = 2
"""The most requests that are read back from the logs at once."""

_CHAT_BOX_PATHS = ("/v1/chat/completions", "/v1/streams/{id}/end_thinking")

_UNKNOWN = f"No request has this id or label. {WHY_NOT_FOUND}"

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # With no policy allowed, the browser refuses any innerHTML.
)
HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

T = TypeVar("T")


class InspectorRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._views: dict[Pipeline, tuple[Overview, Listing]] = {}
        self._shared = {kind: Shared[bytes](FRESH_SECONDS, MAX_ANSWERS) for kind in ("load", "list", "one")}
        self._scans = asyncio.Semaphore(MAX_SCANS)

    def dialect(self, api_routes: Sequence[ApiRoute]) -> Dialect:
        """The chat box's routes are taken from `api_routes`."""
        page, get = Files(), partial(ApiRoute, "GET", key="inspector")
        routes = [
            get("/ui", page.serve, "The inspector", key="none"),
            get("/ui/", _to_the_page, "The inspector", key="none"),
            get("/ui/static/{name}", page.serve, "A file of the inspector", key="none"),
            get("/ui/api/pipeline", self.pipeline, "The inspector's view of the stages", query=["model"]),
            get("/ui/api/requests", self.requests, "The inspector's list of requests", query=["model"]),
            get("/ui/api/request", self.request, "The inspector's view of a request", query=["id"]),
            *(route.for_inspector("/ui") for route in api_routes if route.path in _CHAT_BOX_PATHS),
        ]
        return Dialect(_error_response, routes)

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
            one: self._views.get(one) or (Overview(one.bus, one.membership), Listing())
            for one in self._models
        }
        name = http.query_params.get("model")
        pipeline = next((one for one in self._views if one.card.name == name), self._models.default)
        return pipeline, *self._views[pipeline]


async def _to_the_page(http: Request) -> Response:
    return RedirectResponse("../ui")


def _json(body: bytes) -> Response:
    return Response(body, headers=HEADERS, media_type="application/json")


def _error_response(failure: Failure) -> Response:
    response = openai_error_response(failure)
    response.headers.update(HEADERS)
    return response


class Files:
    """The page's files. Their headers confine the page: it loads only from here, and nobody may frame it."""

    def __init__(self) -> None:
        self._files = {
            file.name: (file.read_bytes(), kind)
            for file in (files("tokenbus.gateway.observability.inspector") / "static").iterdir()
            if (kind := _TYPES.get(file.name.rpartition(".")[2]))
        }

    async def serve(self, http: Request) -> Response:
        if (name := http.path_params.get("name", "index.html")) not in self._files:
            raise refusal("The inspector has no such file.", status=404, code="not_found")
        content, kind = self._files[name]
        return Response(content, headers=HEADERS, media_type=kind)


class Shared(Generic[T]):
    """Answers that all open pages share, so that the gateway's work does not grow with their number.

    An answer is made once for all who ask meanwhile, and kept for `seconds`. So is a failure.
    """

    def __init__(self, seconds: float, capacity: int) -> None:
        self._seconds, self._capacity = seconds, capacity
        self._answers: dict[str, asyncio.Task[T]] = {}

    async def get(self, key: str, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._answers:
            if len(self._answers) >= self._capacity:
                raise refusal("The inspector is busy with other pages. It will try again.", status=503)
            task = self._answers[key] = asyncio.create_task(make())
            task.add_done_callback(
                lambda _: task.get_loop().call_later(self._seconds, self._answers.pop, key)
            )
        return await asyncio.shield(self._answers[key])
