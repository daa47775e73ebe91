"""The beginning of a request's prompts, as plain values. Its cost depends on its room and not on theirs."""

from typing import Any

from msgspec import Struct

from tokenbus.schemas.requests import images_of

_CONTENT = ("text", "token_ids", "messages", "inputs", "query", "document")


class Excerpt:
    def __init__(self, room: int) -> None:
        """`room` is in characters, keys included. A token id or any other value takes one."""
        self._room = room

    def of(self, value: Any) -> Any:
        if isinstance(value, str):
            kept = value[: max(self._room, 0)]
            self._room -= len(kept) or 1
            return kept
        if isinstance(value, Struct):
            images = {"images": self.of([one.name for one in files])} if (files := images_of(value)) else {}
            return images | {name: self.of(getattr(value, name)) for name in _CONTENT if hasattr(value, name)}
        if isinstance(value, dict) and value:
            entries = {}
            for key, entry in value.items():
                if self._room <= len(key):
                    self._room = 0
                    break
                self._room -= len(key)
                entries[key] = self.of(entry)
            return entries
        if isinstance(value, list) and value:
            items = []
            for item in value:
                if self._room <= 0:
                    break
                items.append(self.of(item))
            return items
        self._room -= 1
        return None if isinstance(value, bytes) else value
