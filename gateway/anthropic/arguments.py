"""A call's arguments as an object, which `tool_use` needs even where `max_tokens` has cut them short."""

import re
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec

_TOKEN = re.compile(r'"(?:[^"\\]|\\.?)*+"?|[{}\[\]]|[^\s"{}\[\],:]+', re.DOTALL)
_CLOSERS = {"{": "}", "[": "]"}
_TRIES = 3
"""What is cut is at most a key and its value."""


def input_of(arguments: str) -> dict[str, Any]:
    """Up to the last whole value, as Anthropic's SDK reads the streamed text."""
    ends: deque[tuple[int, str]] = deque(maxlen=_TRIES)
    closers = ""
    for token in _TOKEN.finditer(arguments):
        closers = closers[1:] if token[0] in ("}", "]") else _CLOSERS.get(token[0], "") + closers
        ends.appendleft((token.end(), closers))
    for end, closers in ends:
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(arguments[:end] + closers, type=dict[str, Any])
    return {}
