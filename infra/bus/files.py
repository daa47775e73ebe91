"""Keeps files and batches: their records in the `batches` table, and files' contents in the `files` stream.

Contents are sealed under a key for each file, so erasing a file costs one secure delete, whatever its size.
A batch's result for a line may be written more than once. Readers take the first, so it counts exactly once.
"""

import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from nats.js import api
from nats.js.errors import APIError, NotFoundError

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.keyring import KEY_BYTES, Key
from tokenbus.infra.bus.outbox import OVER_LIMIT
from tokenbus.infra.bus.reads import fail_fast
from tokenbus.infra.bus.streams import BATCHES, FILES, Stream
from tokenbus.schemas.base import Message
from tokenbus.schemas.batches import ID, BatchRecord, FileKey, FilePiece, FileRecord, LineResult, Listed
from tokenbus.schemas.codec import encode

T = TypeVar("T")

PIECE_BYTES = 2**17
"""Small enough that reading one does not hold up a gateway's streams."""
KEY_SUFFIX = "-key"


class StoreFullError(Exception):
    pass


class FileGoneError(Exception):
    """The file was deleted or purged while it was in use."""


class LineSet:
    """A set of line numbers, at a byte each."""

    def __init__(self) -> None:
        self._flags = bytearray()

    def __contains__(self, line: int) -> bool:
        return line < len(self._flags) and bool(self._flags[line])

    def add(self, line: int) -> bool:
        """Returns whether the line is new."""
        is_new = line not in self
        self._flags += bytes(max(line + 1 - len(self._flags), 0))
        self._flags[line] = True
        return is_new


class Write(NamedTuple):
    position: int
    """Of the piece that completed it."""
    pieces: list[bytes]
    """They are sealed."""
    results: list[LineResult]


class FileStore:
    def __init__(self, bus: Bus, *, patient: bool = False) -> None:
        """While the broker is away, a `patient` store waits. Any other raises BusError."""
        self.bus, self._link, self._patient = bus, bus.link, patient
        self._table, self._files = bus.streams.stream(BATCHES), bus.streams.stream(FILES)
        self._records: dict[str, tuple[int, Listed]] = {}
        """By subject, with their positions."""
        self._read_to = 0

    async def get(self, name: str) -> Listed | None:
        return (await self._latest(name))[0] if ID.fullmatch(name) else None

    async def put(self, record: Listed) -> None:
        """Store a record, unless one has its id."""
        await self._publish(self._record_subject(record.id), record, replacing=0)

    async def change(self, name: str, change: Callable[[BatchRecord], BatchRecord]) -> BatchRecord | None:
        """Store `change(old)`. It is called again whenever someone else has written meanwhile."""
        while True:
            old, revision = await self._latest(name)
            if not isinstance(old, BatchRecord):
                return None
            new = change(old)
            if new == old or await self._publish(self._record_subject(name), new, replacing=revision):
                return new

    async def records(self) -> list[Listed]:
        """All of them. Only those that have changed since the last call are read."""
        state = (await self.info(BATCHES)).state
        if state.last_seq < self._read_to:  # The broker has lost its storage.
            self._records, self._read_to = {}, 0
        while (after := self._read_to) < state.last_seq:
            stored = await self._ask(partial(self._link.next_of, self._table, ">", after))
            position = (stored and stored.seq) or state.last_seq
            if stored and isinstance(record := await self._unpack(stored, BATCHES), Listed):
                known, _ = self._records.get(subject := stored.subject or "", (0, None))
                if position > known:  # Another call may have read further.
                    self._records[subject] = position, record
            self._read_to = max(self._read_to, position)
        if len(self._records) != state.messages:
            state = (await self.info(BATCHES, subjects=">")).state
            self._records = {
                subject: (position, record)
                for subject, (position, record) in self._records.items()
                if subject in (state.subjects or ()) or position > state.last_seq
            }
        return [record for _, record in self._records.values()]

    async def info(self, stream: Stream, subjects: str | None = None) -> api.StreamInfo:
        return await self._ask(partial(self._link.js.stream_info, self.bus.streams.stream(stream), subjects))

    async def create_key(self, name: str) -> Key:
        """Begin a file's contents. If someone else has already, that key stands."""
        await self._publish(self._key_subject(name), FileKey(secret=os.urandom(KEY_BYTES)), replacing=0)
        return await self.key(name)

    async def key(self, name: str) -> Key:
        """Raises FileGoneError."""
        stored = await self._ask(partial(self._link.next_of, self._files, self._key_subject(name), 0))
        if not stored or not isinstance(found := await self._unpack(stored, FILES), FileKey):
            raise FileGoneError
        return Key(found.secret)

    async def append(self, name: str, key: Key, data: bytes, results: Sequence[LineResult] = ()) -> int:
        """Returns the write's position. Raises StoreFullError."""
        size = min(PIECE_BYTES, self._link.max_payload // 2)
        write, starts, position = secrets.token_hex(8), range(0, len(data), size), None
        for index, start in enumerate(starts):
            piece = FilePiece(
                write=write,
                index=index,
                count=len(starts),
                sealed=key.seal(data[start : start + size]),
                results=list(results) if start == starts[-1] else [],
            )
            position = await self._publish(self.bus.streams.subject(FILES, name), piece)
        return position or 0

    async def writes(self, name: str, end: int | None = None) -> AsyncIterator[Write]:
        """A file's complete writes, up to a position. Those of several writers may lie mixed."""
        subject, after = self.bus.streams.subject(FILES, name), 0
        begun: dict[str, list[bytes]] = {}
        while stored := await self._ask(partial(self._link.next_of, self._files, subject, after)):
            after = stored.seq or after + 1
            if end is not None and after > end:
                return
            piece = await self._unpack(stored, FILES)
            if isinstance(piece, FilePiece) and piece.index == len(begun.get(piece.write, ())):
                begun.setdefault(piece.write, []).append(piece.sealed)
                if piece.index == piece.count - 1:
                    yield Write(after, begun.pop(piece.write), piece.results)

    async def read(self, file: FileRecord) -> AsyncIterator[bytes]:
        """Raises FileGoneError, and never ends short."""
        key, seen, size = await self.key(file.id), LineSet(), 0
        for line in file.omitted:
            seen.add(line)
        async for write in self.writes(file.id, file.end):
            data = b"".join(key.open(piece) or b"" for piece in write.pieces)
            if write.results:
                lines = zip(write.results, data.splitlines(keepends=True), strict=False)
                data = b"".join(text for result, text in lines if seen.add(result.line))
            size += len(data)
            yield data
        if size != file.size:
            raise FileGoneError

    async def contents(self) -> tuple[set[str], dict[str, int]]:
        """The files that have a key, and the number of messages of each file that has any."""
        keyed, counts = set(), dict[str, int]()
        for subject, count in ((await self.info(FILES, subjects=">")).state.subjects or {}).items():
            name = subject.rpartition(".")[2].removesuffix(KEY_SUFFIX)
            counts[name] = counts.get(name, 0) + count
            if subject.endswith(KEY_SUFFIX):
                keyed.add(name)
        return keyed, counts

    async def erase(self, name: str) -> None:
        """Erase a file or a batch's record. The record goes last, so that an erasure can be repeated."""
        link = self._link
        await self._ask(partial(link.erase_subject, self._files, self._key_subject(name)))
        await self._ask(partial(link.js.purge_stream, self._files, 0, self.bus.streams.subject(FILES, name)))
        await self._ask(partial(link.erase_subject, self._table, self._record_subject(name)))

    async def _latest(self, name: str) -> tuple[Listed | None, int]:
        stored = await self._ask(partial(self._link.last_of, self._table, self._record_subject(name)))
        if stored and isinstance(record := await self._unpack(stored, BATCHES), Listed):
            return record, stored.seq or 0
        return None, 0

    async def _publish(self, subject: str, message: Message, replacing: int | None = None) -> int | None:
        async def publish() -> int | None:
            try:
                return await self._link.replace_last(subject, encode(message), replacing)
            except APIError as error:
                if error.description == OVER_LIMIT:
                    raise StoreFullError from None
                raise

        return await self._ask(publish)

    async def _ask(self, operation: Callable[[], Awaitable[T]]) -> T:
        return await (self._link.retry(operation) if self._patient else fail_fast(self.bus, operation))

    async def _unpack(self, stored: api.RawStreamMsg, stream: Stream) -> Message | None:
        return await self._link.unpack(stored.data or b"", stream.carries)

    def _record_subject(self, name: str) -> str:
        return self.bus.streams.subject(BATCHES, name)

    def _key_subject(self, name: str) -> str:
        return self.bus.streams.subject(FILES, name + KEY_SUFFIX)


def unfinished_batches(records: Sequence[Listed]) -> list[BatchRecord]:
    return [one for one in records if isinstance(one, BatchRecord) and one.ended_at is None]


async def count_unfinished_batches(bus: Bus) -> int:
    """It is tried once. An earlier release's data has no table of batches."""
    try:
        await bus.link.js.stream_info(bus.streams.stream(BATCHES))
    except NotFoundError:
        return 0
    return len(unfinished_batches(await FileStore(bus, patient=True).records()))
