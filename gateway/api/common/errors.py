"""The error bodies that several APIs use: OpenAI's, and SGLang's, which is vLLM's too."""

from starlette.responses import Response

from tokenbus.gateway.http.json_body import JsonResponse
from tokenbus.schemas.base import Failure

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def _error_type(failure: Failure) -> str:
    return _TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "server_error")


def openai_error_body(failure: Failure) -> dict[str, object]:
    kind = _error_type(failure)
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}}


def openai_error_response(failure: Failure) -> Response:
    return failure_response(openai_error_body(failure), failure)


def sglang_error_body(failure: Failure) -> dict[str, object]:
    """SGLang's clients read `error.message`, and `code` is the HTTP status."""
    kind, status = _error_type(failure), failure.status
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": status}}


def sglang_error_response(failure: Failure) -> Response:
    return failure_response(sglang_error_body(failure), failure)


def failure_response(body: object, failure: Failure) -> Response:
    return JsonResponse(body, failure.status, _HEADERS.get(failure.status))
