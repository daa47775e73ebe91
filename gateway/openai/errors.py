"""OpenAI's error body."""

from starlette.responses import Response

from tokenbus.gateway.outbound.reply import failure_response
from tokenbus.schemas.base import Failure

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_type(failure: Failure) -> str:
    return _TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "server_error")


def error_body(failure: Failure) -> dict[str, object]:
    kind = error_type(failure)
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}}


def error_response(failure: Failure) -> Response:
    return failure_response(error_body(failure), failure)
