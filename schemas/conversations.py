"""Conversations that the server keeps: SGLang's sessions, and the stored responses of /v1/responses.

They lie on the bus, so that no gateway or executor owns one.
"""

from typing import Any

from tokenbus.schemas.base import BaseReq, Message


class SessionRecord(Message, frozen=True, kw_only=True, tag="SessionRecord"):
    """A session. It is stored under its tenant and the hash of the caller's id, and again with every turn."""

    key: str
    """The key of the session's turns. It is random, so a session that is opened again starts empty."""
    capacity: int
    """The most tokens that a turn may go on from. 0 is no limit."""
    timeout: float | None
    used_time: float
    request: str | None = None
    """The id of the latest request. The session cannot time out while that request runs."""
    turns: int = 0
    longest: int = 0
    """The most tokens that one of its turns has held."""
    tenant: str = ""


class TurnRecord(Message, frozen=True, kw_only=True, tag="TurnRecord"):
    """One sample of a session. Stored when its request is accepted, and again with its tokens."""

    rid: str
    route: str
    parent: str | None
    """The `rid` of the turn that this one continues."""
    input_ids: list[int] = []
    """The whole prompt, so that no earlier turn is needed. Empty until the turn has finished."""
    output_ids: list[int] = []


class ResponseInput(BaseReq, frozen=True, kw_only=True, tag="ResponseInput"):
    """A response's input, in that API's own form. It is stored before the client learns the id."""

    view: dict[str, Any]
    """The rendering options, with which any gateway gives the same events."""
    items: list[dict[str, Any]]
    """Includes the items of earlier responses in the chain, so that those may expire."""


class ResponseDeletion(BaseReq, frozen=True, kw_only=True, tag="ResponseDeletion"):
    """Marks a response as deleted. It is stored after the input under the same key, and so outlasts it."""


class ResponseResult(BaseReq, frozen=True, kw_only=True, tag="ResponseResult"):
    """Written by whoever has read a response to its end. It only spares later readers a scan of the log."""

    fields: dict[str, Any]


def result_key(request_id: str) -> str:
    return f"{request_id}-result"
