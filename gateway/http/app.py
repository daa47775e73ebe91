"""The ASGI application: the routes, who may call them, and an error body for all that goes wrong."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenbus.gateway.errors import BROKER_AWAY, ApiError
from tokenbus.gateway.http.auth import Key, Keys
from tokenbus.gateway.http.origin_check import OriginCheck
from tokenbus.gateway.http.uploads import Uploads
from tokenbus.gateway.observability.calls import CALL
from tokenbus.infra.bus import BusError
from tokenbus.schemas.base import Failure

Handler = Callable[[Request], Awaitable[Response]]
BodyTypes = tuple[type, ...]
"""Types that are all decoded from one body."""


class ApiRoute(Route):
    """A route, with the key that it needs and what /openapi.json says of it."""

    def __init__(
        self,
        methods: str,
        path: str,
        handler: Handler,
        summary: str,
        *bodies: BodyTypes,
        query: Sequence[str] = (),
        streams: bool = False,
        uploads: bool = False,
        key: Key = "api",
    ) -> None:
        """`methods` are separated by spaces. A request's body has the form of one of `bodies`. If the route
        `uploads`, that is a multipart form with a `file` too.

        A route that controls the server must have the key "admin". One that shows other people's requests
        must have "inspector", which is never open to all.
        """
        super().__init__(path, handler, methods=methods.split())
        self.summary, self.bodies, self.query, self.streams, self.key = summary, bodies, query, streams, key
        self.uploads = uploads

    def for_inspector(self, prefix: str) -> "ApiRoute":
        """The same route below `prefix`, where it needs the inspector's key."""
        methods, path = " ".join(self.methods or ()), prefix + self.path
        return ApiRoute(
            methods,
            path,
            self.endpoint,
            self.summary,
            *self.bodies,
            query=self.query,
            streams=self.streams,
            key="inspector",
        )


@dataclass(frozen=True)
class Dialect:
    """Routes that share a form of error."""

    error_response: Callable[[Failure], Response]
    routes: Sequence[ApiRoute]


def build_app(dialects: Sequence[Dialect], keys: Keys, origin_check: OriginCheck | None = None) -> Starlette:
    """An error takes the form of its route's dialect. The first dialect answers for unknown routes."""

    async def explain(http: Request, error: Exception) -> Response:
        response = _refusal(http.scope, dialects, _failure_of(http, error))
        if isinstance(error, HTTPException):
            response.headers.update(error.headers or {})
        return response

    return Starlette(
        routes=[route for dialect in dialects for route in dialect.routes],
        middleware=[
            Middleware(_CheckOrigin, origin_check or OriginCheck(), dialects),
            Middleware(_CheckKey, keys, dialects),
            Middleware(Uploads),
        ],
        exception_handlers=dict.fromkeys((ApiError, BusError, HTTPException, Exception), explain),
    )


class _CheckOrigin:
    """This comes before the check of keys, since a preflight carries no key."""

    def __init__(self, app: ASGIApp, origin_check: OriginCheck, dialects: Sequence[Dialect]) -> None:
        self._app, self._shared = app, origin_check.with_cors(app)
        self._origin_check, self._dialects = origin_check, dialects
        routes = [route for dialect in dialects for route in dialect.routes]
        self._admin_routes = [route for route in routes if route.key in ("admin", "inspector")]
        self._acting_routes = [route for route in routes if "POST" in (route.methods or ())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("state", {})["origin_check"] = self._origin_check
        headers, admin = Headers(scope=scope), _route_of(scope, self._admin_routes) is not None
        # A route that takes POST acts on a GET too, if it takes that.
        only_reads = scope["method"] in ("GET", "HEAD") and not _route_of(scope, self._acting_routes)
        app = self._shared if not admin and self._origin_check.allows(headers) else self._app
        if failure := self._origin_check.check(headers, admin=admin, only_reads=only_reads):
            app = _refusal(scope, self._dialects, failure)
        await app(scope, receive, send)


class _CheckKey:
    def __init__(self, app: ASGIApp, keys: Keys, dialects: Sequence[Dialect]) -> None:
        self._app, self._keys, self._dialects = app, keys, dialects
        self._exceptions = [route for dialect in dialects for route in dialect.routes if route.key != "api"]
        """Every other path needs an API key, even an unknown one."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = _route_of(scope, self._exceptions)
        caller = self._keys.check(scope, key=route.key if route else "api")
        if isinstance(caller, Failure):
            await _refusal(scope, self._dialects, caller)(scope, receive, send)
            return
        scope.setdefault("state", {}).update(keys=self._keys, tenant=caller)
        if call := CALL.get():
            call.tenant = caller
        await self._app(scope, receive, send)


def _route_of(scope: Scope, routes: Sequence[ApiRoute]) -> ApiRoute | None:
    """The first that has the request's path, whatever its method. The router uses the same patterns."""
    return next((route for route in routes if route.path_regex.match(scope["path"])), None)


def _refusal(scope: Scope, dialects: Sequence[Dialect], failure: Failure) -> Response:
    if call := CALL.get():
        call.refuse(failure)
    return _dialect_of(scope, dialects).error_response(failure)


def _dialect_of(scope: Scope, dialects: Sequence[Dialect]) -> Dialect:
    return next((one for one in dialects if _route_of(scope, one.routes)), dialects[0])


def _failure_of(http: Request, error: Exception) -> Failure:
    if isinstance(error, ApiError):
        return error.failure
    if isinstance(error, BusError):
        return BROKER_AWAY
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {http.method} {http.scope['path'][:200]}"
        return Failure(message=message, status=error.status_code)
    return Failure(message="The gateway failed. Its log has the cause.", status=500)
