"""A session and its turns. They lie on the bus, so that no gateway or executor owns one."""

from typing import Any

from tokenbus.schemas.base import BaseReq, Message


class SessionRecord(Message, frozen=True, kw_only=True, tag="SessionRecord"):
    """Stored under the hash of the caller's id, and again with every turn."""

    key: str
    """Names its turns. It is random, so a session that is opened again under one id starts empty."""
    capacity: int
    """The most tokens that a turn may go on from. 0 is no limit."""
    timeout: float | None
    used_time: float
    request: str | None = None
    """The id of its latest request, which keeps it alive while it runs."""
    turns: int = 0


class TurnRecord(Message, frozen=True, kw_only=True, tag="TurnRecord"):
    """One sample. Stored when its request is accepted, and again with its tokens."""

    rid: str
    route: str
    parent: str | None
    """The `rid` of the turn that it goes on from."""
    input_ids: list[int] = []
    """Its whole prompt, so that it needs no earlier turn. Empty until it has finished."""
    output_ids: list[int] = []


class ResponseInput(BaseReq, frozen=True, kw_only=True, tag="ResponseInput"):
    """Stored before its client learns the id."""

    view: dict[str, Any]
    """With which any gateway renders the same events."""
    items: list[dict[str, Any]]
    """Those of earlier responses in its chain too, so it needs none of them."""


class ResponseDeletion(BaseReq, frozen=True, kw_only=True, tag="ResponseDeletion"):
    """Follows the input under the same key, and so outlasts it."""


class ResponseResult(BaseReq, frozen=True, kw_only=True, tag="ResponseResult"):
    """Written by whoever has read a response to its end. It only saves others a scan of the text log."""

    fields: dict[str, Any]


def result_key(request_id: str) -> str:
    return f"{request_id}-result"
