"""Remembers what grammars compiled to, so that a schema that is sent again costs nothing."""

import hashlib
import threading
from collections import OrderedDict
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")

MAX_CHARACTERS = 2**23
MAX_GRAMMARS = 256


def cache_key(tenant: str, *sources: object) -> bytes:
    """Tenants share no entry, or the time of a reply would show what others have sent."""
    return hashlib.sha256(msgspec.msgpack.encode((tenant, sources))).digest()


class GrammarCache(Generic[T]):
    """It forgets the least recently used, and any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, tuple[T, int]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def get(self, key: bytes) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: bytes, value: T, characters: int) -> None:
        """The length of the grammar stands for the memory that `value` takes."""
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, characters
                self._characters += characters
            while self._characters > MAX_CHARACTERS or len(self._entries) > MAX_GRAMMARS:
                self._characters -= self._entries.popitem(last=False)[1][1]
