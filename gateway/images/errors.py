"""How an image is turned down."""

from tokenbus.gateway.errors import ApiError, refusal


def bad_image(param: str, problem: str, status: int = 400) -> ApiError:
    return refusal(f"An image in `{param}` {problem}.", status=status, param=param, code="invalid_image")
