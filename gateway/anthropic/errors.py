"""Anthropic's error body. It has no field for the parameter, so the message names it."""

import re

from starlette.responses import Response

from tokenbus.gateway.outbound.reply import failure_response
from tokenbus.schemas.base import Failure

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_TOO_LONG = re.compile(
    r"length is (?P<limit>\d+) tokens, but the request needs (?:more than )?(?P<needed>\d+)"
)


def error_body(failure: Failure) -> dict[str, object]:
    kind = _TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": _message(failure)}}


def error_response(failure: Failure) -> Response:
    return failure_response(error_body(failure), failure)


def _message(failure: Failure) -> str:
    """Clients shorten their history when they read "prompt is too long", by the numbers after it."""
    if failure.code != "context_length_exceeded" or not (sizes := _TOO_LONG.search(failure.message)):
        return failure.message
    limit = int(sizes["limit"])
    needed = max(int(sizes["needed"]), limit + 1)
    return f"prompt is too long: {needed} tokens > {limit} maximum. {failure.message}"
