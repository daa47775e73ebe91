"""What /v1/responses keeps of a response beside its record and its rows, in that API's own form."""

from typing import Any

from tokenbus.schemas.base import BaseReq


class ResponseInput(BaseReq, frozen=True, kw_only=True):
    """Stored before its client learns the id."""

    view: dict[str, Any]
    """With which any gateway renders the same events."""
    items: list[dict[str, Any]]
    """Those of earlier responses in its chain too, so it needs none of them."""


class ResponseDeletion(BaseReq, frozen=True, kw_only=True):
    """Follows the input under the same key, and so outlasts it."""


class ResponseResult(BaseReq, frozen=True, kw_only=True):
    """Written by whoever has read a response to its end. It only saves others a scan of the text log."""

    fields: dict[str, Any]


def result_key(request_id: str) -> str:
    return f"{request_id}-result"
