"""One connection to the broker, which never stops reconnecting, and messages of any size over it."""

import asyncio
import binascii
import itertools
import logging
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import nats.errors
from nats.js import api
from nats.js.errors import (
    APIError,
    BadObjectMetaError,
    DigestMismatchError,
    LinkIsABucketError,
    NotFoundError,
)
from nats.js.object_store import ObjectStore

from tokenbus.infra.bus.connection import Connection, UnreachableError
from tokenbus.infra.bus.eraser import Eraser
from tokenbus.infra.bus.keyring import Keyring
from tokenbus.infra.bus.streams import OBJECTS, Streams
from tokenbus.infra.process.lifecycle import REPLACEMENT, report
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import end
from tokenbus.schemas.base import Message
from tokenbus.schemas.codec import CodecError, ObjectRef, decode, encode

T = TypeVar("T")
logger = logging.getLogger(__name__)

TRANSIENT = (nats.errors.Error, TimeoutError, OSError)
_DAMAGED = (BadObjectMetaError, DigestMismatchError, LinkIsABucketError, AttributeError, binascii.Error)
"""What nats-py raises for a damaged object. Trying again would not help."""
RETRY_WAIT = 0.05
API_TIMEOUT = 2.0
"""A request that a dying broker took with it is repeated after this long."""
WRONG_REVISION = 10071
OBJECT_TIMEOUT = 30.0
HEADER_ROOM = 256
"""The server counts headers toward its payload limit, and hangs up for good on a client that exceeds it."""
_OBJECT_NAME = re.compile(r"[0-9a-f]{24}")
MAX_REFERENCE_BYTES = 128


class BusError(Exception):
    """The broker cannot be asked now, or the connection has been closed."""


class Link:
    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.nc = Connection()
        self.js = self.nc.jetstream(timeout=API_TIMEOUT)
        self.counters = Counter(received=0, published=0, garbage=0, errors=0)
        self.on_reconnect: set[Callable[[], None]] = set()
        self._failing_since: dict[object, float] = {}
        self._erasing: set[asyncio.Task[None]] = set()
        self.keyring = Keyring(self)

    async def connect(self, settings: Settings, name: str) -> None:
        """Raises StartupError. A replacement waits out an outage, as its predecessor would have."""
        self.eraser = Eraser(settings, name)
        for tries in itertools.count():
            try:
                await self.nc.open(settings, name, self._reconnected)
                return
            except UnreachableError:
                if REPLACEMENT not in os.environ:
                    raise
                if not tries:
                    logger.warning("waiting for the broker")
                report("alive")
                await asyncio.sleep(RETRY_WAIT)

    async def close(self) -> None:
        await end(self._erasing.copy())
        await self.eraser.close()
        with suppress(*TRANSIENT):
            await self.nc.close()

    async def flush(self) -> None:
        """Wait until the broker has had all that was told or begun so far."""
        if self._erasing:
            await asyncio.wait(self._erasing)
        await self.retry(self.nc.flush)

    @property
    def failing_for(self) -> float:
        """For how many seconds the broker has been failing an operation that is still being retried."""
        now = time.monotonic()
        return now - min(self._failing_since.values(), default=now)

    async def _reconnected(self) -> None:
        logger.info("reconnected to the broker")
        for callback in list(self.on_reconnect):
            callback()

    async def retry(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Repeat an idempotent operation until it succeeds, or the connection is closed."""
        failures = 0
        try:
            while not self.nc.is_closed:
                if self.nc.is_connected:  # or each attempt would be buffered, and sent later
                    try:
                        return await operation()
                    except TRANSIENT as error:
                        failures += 1
                        self._failing_since.setdefault(operation, time.monotonic())
                        if failures % 200 == 5:
                            logger.warning("retrying, as the broker keeps failing: %s", error)
                await asyncio.sleep(RETRY_WAIT)
        finally:
            if failures:
                self._failing_since.pop(operation, None)
        raise BusError(f"the connection to the broker is closed ({self.nc.last_error})")

    async def tell(self, subject: str, payload: bytes = b"", reply: str = "") -> None:
        """Publish something that may be lost."""
        if self.nc.is_connected:
            await self.nc.publish(subject, payload, reply)

    async def on_signal(self, subject: str, callback: Callable[[], None]) -> None:
        """Call back for each message on a subject whose payloads mean nothing."""

        async def hear(_: object) -> None:
            callback()

        await self.nc.subscribe(subject, cb=hear)

    async def last_of(self, stream: str, subject: str) -> api.RawStreamMsg | None:
        """A subject's latest message. Like `next_of` and `replace_last`, it is tried once."""
        try:
            return await self.js.get_last_msg(stream, subject)
        except NotFoundError:
            return None

    async def next_of(self, stream: str, subject: str, after: int) -> api.RawStreamMsg | None:
        """A subject's first message after a position."""
        try:
            return await self.js.get_msg(stream, after + 1, subject, next=True)
        except NotFoundError:
            return None

    async def replace_last(self, subject: str, payload: bytes, revision: int | None) -> int | None:
        """Store a message if the subject's latest is at `revision`: 0 expects no message, and None any.

        Returns the new position, or None if the latest is another.
        """
        headers = {} if revision is None else {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(revision)}
        try:
            return (await self.js.publish(subject, payload, headers=headers)).seq
        except APIError as error:
            if error.err_code != WRONG_REVISION:
                raise
            return None

    @property
    def max_payload(self) -> int:
        return self.nc.max_payload - HEADER_ROOM

    async def spill(self, payload: bytes) -> bytes:
        """Put a payload in the Object Store, and return a small one that stands for it."""
        name = secrets.token_hex(12)
        options = api.ObjectMetaOptions(max_chunk_size=self.max_payload)

        async def put() -> None:
            store = await self.js.object_store(self.streams.objects)
            await store.put(name, payload, api.ObjectMeta(options=options))

        await self.retry(put)
        return encode(ObjectRef(name=name))

    async def erase_subject(self, stream: str, subject: str) -> None:
        """Overwrite and delete a subject's messages. Like `erase_object`, it is tried once."""
        after = 0
        while stored := await self.next_of(stream, subject, after):
            await self.eraser.erase(stream, after := stored.seq or after + 1)

    async def erase_object(self, payload: bytes) -> None:
        """Erase the object that a payload stands for, if any."""
        if (reference := reference_in(payload)) is not None:
            store = await self.js.object_store(self.streams.objects)
            with suppress(NotFoundError, *_DAMAGED):
                chunks = f"$O.{self.streams.objects}.C.{(await store.get_info(reference.name)).nuid}"
                await self.erase_subject(self.streams.stream(OBJECTS), chunks)
                await store.delete(reference.name)

    async def resolve(self, payload: bytes) -> bytes:
        """The payload, or the object that it stands for, undecoded. Empty if that object is gone."""
        if (reference := reference_in(payload)) is None:
            return payload
        try:
            return await self.retry(lambda: self._get_object(reference.name))
        except CodecError:
            return b""

    def erase_soon(self, erasure: Callable[[], Awaitable[None]]) -> None:
        async def erase() -> None:
            with suppress(*TRANSIENT):
                await erasure()

        self._erasing.add(task := asyncio.create_task(erase()))
        task.add_done_callback(self._erasing.discard)

    @property
    def erasures(self) -> int:
        """How many calls of `erase_soon` are under way."""
        return len(self._erasing)

    async def pack(self, message: Message) -> bytes:
        """A message as it is to be stored, whatever its size. Raises CodecError."""
        return encode(await self.keyring.seal(message))

    async def unpack(self, payload: bytes, expected: tuple[type[Message], ...]) -> Message | None:
        """The message that a payload holds or stands for. None if it is garbage, or its key is erased."""
        try:
            stored = decode(payload)
            if isinstance(stored, ObjectRef):
                name = stored.name
                stored = decode(await self.retry(lambda: self._get_object(name)))
            message = await self.keyring.unseal(stored)
            if message is not None and not isinstance(message, expected):
                raise CodecError(f"a {type(message).__name__} does not belong on this subject")
        except CodecError as error:
            self.count_garbage(error)
            return None
        return message

    def count_garbage(self, why: object) -> None:
        self.counters["garbage"] += 1
        if self.counters["garbage"].bit_count() == 1:  # the 1st, 2nd, 4th, 8th and so on
            logger.warning("skipped unreadable message %d: %.200r", self.counters["garbage"], str(why))

    async def _get_object(self, name: str) -> bytes:
        if not _OBJECT_NAME.fullmatch(name):
            raise CodecError("not the name of an object")
        store = await self.js.object_store(self.streams.objects)
        try:
            return await self._read_object(store, name)
        except NotFoundError:
            raise CodecError(f"object {name} has been discarded") from None
        except _DAMAGED as error:
            raise CodecError(f"object {name} is damaged ({type(error).__name__})") from None

    async def _read_object(self, store: ObjectStore, name: str) -> bytes:
        info = await store.get_info(name)
        # The oldest object loses its chunks before its description, and `get` would wait for them.
        chunks = f"$O.{self.streams.objects}.C.{info.nuid}"
        stream = await self.js.stream_info(self.streams.stream(OBJECTS), subjects_filter=chunks)
        if (stream.state.subjects or {}).get(chunks) != info.chunks:
            raise CodecError(f"object {name} has been partly discarded")
        async with asyncio.timeout(OBJECT_TIMEOUT):
            return (await store.get(name)).data or b""


def reference_in(payload: bytes) -> ObjectRef | None:
    """The reference that a payload is, if it is one. Longer payloads are not even decoded."""
    with suppress(CodecError):
        if len(payload) <= MAX_REFERENCE_BYTES and isinstance(message := decode(payload), ObjectRef):
            return message if _OBJECT_NAME.fullmatch(message.name) else None
    return None
