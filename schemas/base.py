"""What every message has: a type tag, a format version and, for requests, an identity.

Fields are named on the wire and readers ignore those they do not know, so a field may be added
with a default. Anything else needs a new FORMAT_VERSION, and a codec that still reads the earlier ones:
see docs/compatibility.md.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

import msgspec
from msgspec.structs import astuple

FORMAT_VERSION = 1


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A value inside a message."""


class Message(msgspec.Struct, frozen=True, kw_only=True, tag="untagged", tag_field="type"):
    """Each kind of message gives its own `tag`, which never changes, even if its class is renamed."""

    version: int = FORMAT_VERSION


class BaseReq(Message, frozen=True, kw_only=True):
    rid: str
    route: str
    """Names the gateway that reads the replies. A request keeps its route for good."""


class BaseBatchReq(Message, frozen=True, kw_only=True):
    """Rows stored as columns: every field but `version` is a list with one entry a row.

    A sample may have several rows in one batch, in order.
    """

    rids: list[str] = []
    routes: list[str] = []

    def __len__(self) -> int:
        return len(self.rids)

    @classmethod
    def columns(cls) -> list[str]:
        return [name for name in cls.__struct_fields__ if name != "version"]

    def rows(self) -> list[tuple[Any, ...]]:
        """Each row's values, in the order of the fields. A ragged batch raises before any row is read."""
        return list(zip(*astuple(self)[1:], strict=True))

    def extend(self, rows: Sequence[tuple[Any, ...]]) -> None:
        """Add rows in the form that `rows` gives."""
        for column, values in zip(astuple(self)[1:], zip(*rows, strict=True), strict=bool(rows)):
            column.extend(values)

    def select(self, rows: Sequence[int]) -> Self:
        picked: dict[str, Any] = {}
        for name in self.columns():
            column = getattr(self, name)
            picked[name] = [column[row] for row in rows]
        return type(self)(**picked)

    @classmethod
    def concat(cls, batches: Sequence[Self]) -> Self:
        joined: dict[str, Any] = {
            name: list(chain.from_iterable(getattr(batch, name) for batch in batches))
            for name in cls.columns()
        }
        return cls(**joined)


class Failure(Record, frozen=True, kw_only=True):
    """Why a request was refused or cut short, in terms that any HTTP dialect can render."""

    message: str
    status: int = 400
    param: str | None = None
    code: str | None = None
