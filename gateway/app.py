"""The ASGI application: the routes, the key, and an error body for everything that goes wrong."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.admission import BROKER_AWAY
from tokenbus.gateway.auth import RequireKey
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.openai.errors import error_response
from tokenbus.infra.bus import BusError
from tokenbus.schemas.base import Failure


def build_app(routes: Sequence[Route], api_key: str | None) -> Starlette:
    return Starlette(
        routes=routes,
        middleware=[Middleware(RequireKey, api_key, error_response)] if api_key else [],
        exception_handlers=dict.fromkeys((ApiError, BusError, HTTPException, Exception), _explain),
    )


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error.failure)
    if isinstance(error, BusError):
        return error_response(BROKER_AWAY)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        response = error_response(Failure(message=message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    return error_response(Failure(message="The gateway failed. Its log has the cause.", status=500))
