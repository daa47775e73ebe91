"""How the gateway says no. A dialect renders the failure in its own error form."""

from tokenbus.schemas.base import Failure

ABORTED = Failure(message="The request was aborted.", status=499, code="aborted")
"""For an aborted reply that has no finish reason to say so, and would pass for a whole one."""

BROKER_AWAY = Failure(
    message="The message bus is away, or its disk is full. /health says which. Try again.",
    status=503,
    code="bus_unavailable",
)


class ApiError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def refusal(
    message: str, *, status: int = 400, param: str | None = None, code: str | None = None
) -> ApiError:
    return ApiError(Failure(message=message, status=status, param=param, code=code))


def invalid(param: str, problem: str) -> ApiError:
    return refusal(f"Invalid `{param}`: {problem}.", param=param, code="invalid_value")


def missing(param: str, message: str = "") -> ApiError:
    return refusal(message or f"`{param}` is required.", param=param, code="missing_required_parameter")


def unsupported(param: str, what: str = "") -> ApiError:
    subject = f"{what} in `{param}`" if what else f"`{param}`"
    return refusal(f"This route does not support {subject}.", param=param, code="unsupported_parameter")
