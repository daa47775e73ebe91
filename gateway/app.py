"""The ASGI application: the routes, who may call them, and an error body for all that goes wrong."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.dispatch.admission import BROKER_AWAY
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.evidence.calls import CALL
from tokenbus.gateway.inbound.auth import Keys
from tokenbus.gateway.inbound.guard import Guard
from tokenbus.gateway.inbound.uploads import Uploads
from tokenbus.infra.bus import BusError
from tokenbus.schemas.base import Failure


def build_app(dialects: Sequence[Dialect], keys: Keys, guard: Guard | None = None) -> Starlette:
    """An error takes the form of its route's dialect. The first dialect answers for unknown routes."""

    async def explain(http: Request, error: Exception) -> Response:
        response = _refusal(http.scope, dialects, _failure_of(http, error))
        if isinstance(error, HTTPException):
            response.headers.update(error.headers or {})
        return response

    return Starlette(
        routes=[route for dialect in dialects for route in (*dialect.routes, *dialect.admin_routes)],
        middleware=[
            Middleware(_KeepPagesOut, guard or Guard(), dialects),
            Middleware(_RequireKeys, keys, dialects),
            Middleware(Uploads),
        ],
        exception_handlers=dict.fromkeys((ApiError, BusError, HTTPException, Exception), explain),
    )


class _KeepPagesOut:
    """Comes before the keys, since a preflight carries none."""

    def __init__(self, app: ASGIApp, guard: Guard, dialects: Sequence[Dialect]) -> None:
        self._app, self._shared, self._guard, self._dialects = app, guard.sharing(app), guard, dialects
        self._admin_routes = [route for dialect in dialects for route in dialect.admin_routes]
        routes = [*self._admin_routes, *(route for dialect in dialects for route in dialect.routes)]
        self._acting_routes = [route for route in routes if "POST" in (route.methods or ())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("state", {})["guard"] = self._guard
        headers, admin = Headers(scope=scope), _is_among(scope, self._admin_routes)
        # A route that takes POST acts on a GET too, if it takes that.
        only_reads = scope["method"] in ("GET", "HEAD") and not _is_among(scope, self._acting_routes)
        app = self._shared if not admin and self._guard.invites(headers) else self._app
        if objection := self._guard.objection(headers, admin=admin, only_reads=only_reads):
            app = _refusal(scope, self._dialects, objection)
        await app(scope, receive, send)


class _RequireKeys:
    def __init__(self, app: ASGIApp, keys: Keys, dialects: Sequence[Dialect]) -> None:
        self._app, self._keys, self._dialects = app, keys, dialects
        self._admin_routes = [route for dialect in dialects for route in dialect.admin_routes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("state", {})["keys"] = self._keys
        objection = self._keys.objection(scope, admin=_is_among(scope, self._admin_routes))
        app = _refusal(scope, self._dialects, objection) if objection else self._app
        await app(scope, receive, send)


def _is_among(scope: Scope, routes: Sequence[Route]) -> bool:
    """By its path, whatever its method."""
    return any(route.matches(scope)[0] != Match.NONE for route in routes)


def _refusal(scope: Scope, dialects: Sequence[Dialect], failure: Failure) -> Response:
    if call := CALL.get():
        call.refuse(failure)
    return _dialect_of(scope, dialects).error_response(failure)


def _dialect_of(scope: Scope, dialects: Sequence[Dialect]) -> Dialect:
    return next((one for one in dialects if _is_among(scope, [*one.routes, *one.admin_routes])), dialects[0])


def _failure_of(http: Request, error: Exception) -> Failure:
    if isinstance(error, ApiError):
        return error.failure
    if isinstance(error, BusError):
        return BROKER_AWAY
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {http.method} {http.scope['path'][:200]}"
        return Failure(message=message, status=error.status_code)
    return Failure(message="The gateway failed. Its log has the cause.", status=500)
