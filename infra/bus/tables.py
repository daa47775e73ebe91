"""Reads and writes a table: a stream that keeps each key's latest message, as a key-value bucket does.

A bucket's own client leaves a marker for each deleted key, and knows nothing of large messages. Someone is
waiting for each operation, so they raise BusError when the broker is away and do not retry.
"""

from collections.abc import AsyncIterator
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.reads import fail_fast
from tokenbus.infra.bus.streams import Table
from tokenbus.schemas.base import Message
from tokenbus.schemas.codec import encode

M = TypeVar("M", bound=Message)


class Entry(NamedTuple, Generic[M]):
    key: str
    revision: int
    value: M


class Entries(Generic[M]):
    """All of a table's entries, or those of one group."""

    def __init__(self, bus: Bus, table: Table, kind: type[M], group: str = "all") -> None:
        self._bus, self._link, self._kind = bus, bus.link, kind
        self._stream, self._prefix = bus.streams.stream(table), bus.streams.subject(table, group) + "."

    async def get(self, key: str) -> Entry[M] | None:
        return await fail_fast(self._bus, partial(self._read, key, None))

    async def put(self, key: str, value: M, *, replacing: int | None = None) -> int | None:
        """The new revision, or None if the present one is not `replacing`. 0 stands for no entry."""

        async def write() -> int | None:
            payload = encode(value)
            if len(payload) > self._link.max_payload:
                payload = await self._link.spill(payload)
            return await self._link.replace_last(self._prefix + key, payload, replacing)

        return await fail_fast(self._bus, write)

    async def count(self) -> int:
        info = await fail_fast(
            self._bus, partial(self._link.js.stream_info, self._stream, self._prefix + "*")
        )
        return len(info.state.subjects or ())

    async def erase(self, entry: Entry[M]) -> None:
        """Erase an entry, unless its key has been written again."""
        await self._purge(entry.key, before=entry.revision + 1)

    async def clear(self, key: str) -> None:
        await self._purge(key)

    async def overwrite(self, key: str = "*", *, keep: int = 0) -> None:
        """Erase one key or all, but for the latest `keep`. Their bytes leave the disk, at a sync each."""
        link, subject = self._link, self._prefix + key
        for _ in range(await self.count() - keep):
            if (
                oldest := await fail_fast(self._bus, partial(link.next_of, self._stream, subject, 0))
            ) is None:
                return
            await fail_fast(self._bus, partial(link.erase_object, oldest.data or b""))
            await fail_fast(self._bus, partial(link.eraser.erase, self._stream, oldest.seq or 0))

    async def __aiter__(self) -> AsyncIterator[Entry[M]]:
        """Oldest first, at a round trip each."""
        after = 0
        while entry := await fail_fast(self._bus, partial(self._read, "*", after)):
            after = entry.revision
            yield entry

    async def _read(self, key: str, after: int | None) -> Entry[M] | None:
        """The first readable entry after a revision, or else the latest."""
        subject = self._prefix + key
        while True:
            if after is None:
                stored = await self._link.last_of(self._stream, subject)
            else:
                stored = await self._link.next_of(self._stream, subject, after)
            if stored is None:
                return None
            after = stored.seq or 0
            if isinstance(value := await self._link.unpack(stored.data or b"", (self._kind,)), self._kind):
                return Entry((stored.subject or "").removeprefix(self._prefix), after, value)

    async def _purge(self, key: str, before: int = 0) -> None:
        await fail_fast(
            self._bus, partial(self._link.js.purge_stream, self._stream, before, self._prefix + key)
        )
