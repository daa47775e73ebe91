"""SGLang's error body. Its clients read `error.message`, and `code` is the HTTP status."""

from starlette.responses import Response

from tokenbus.gateway.openai.errors import error_type
from tokenbus.gateway.outbound.reply import failure_response
from tokenbus.schemas.base import Failure


def error_body(failure: Failure) -> dict[str, object]:
    kind, status = error_type(failure), failure.status
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": status}}


def error_response(failure: Failure) -> Response:
    return failure_response(error_body(failure), failure)
