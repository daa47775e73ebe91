"""Single look-ups on the bus: a request's record, one message of a log, how full a stream is.

Someone is waiting for each of them, so they raise BusError when the broker is away and do not retry.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import TypeVar

from nats.js import api
from nats.js.errors import NotFoundError

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.link import TRANSIENT, BusError
from tokenbus.infra.bus.streams import LABELS, PROMPTS, RECORDS, Log, Stream
from tokenbus.schemas.base import Message
from tokenbus.schemas.ids import label_key
from tokenbus.schemas.records import LabelRecord, PromptRecord, RequestRecord

T = TypeVar("T")

PATIENCE = 3.0


async def find_record(bus: Bus, request_id: str) -> RequestRecord | None:
    record = await latest(bus, RECORDS, request_id)
    return record if isinstance(record, RequestRecord) and record.rid == request_id else None


async def find_prompts(bus: Bus, request_id: str) -> PromptRecord | None:
    """It is stored a moment after the request's verdict."""
    record = await latest(bus, PROMPTS, request_id)
    return record if isinstance(record, PromptRecord) and record.rid == request_id else None


async def find_labelled(bus: Bus, label: str) -> list[LabelRecord]:
    """The requests to which callers gave this name, oldest first."""
    return [one async for _, one in keyed(bus, LABELS, label_key(label)) if isinstance(one, LabelRecord)]


async def latest(bus: Bus, log: Log, key: str) -> Message | None:
    stream, subject = bus.layout.stream(log), bus.layout.subject(log, key)
    return await _fetch(bus, log, lambda: bus.link.js.get_last_msg(stream, subject))


async def last_position(bus: Bus, log: Log, key: int | str) -> int:
    """Of a key's latest message, or 0."""
    stream, subject = bus.layout.stream(log), bus.layout.subject(log, key)
    stored = await promptly(bus, lambda: bus.link.last_of(stream, subject))
    return (stored.seq or 0) if stored else 0


async def keyed(bus: Bus, log: Stream, key: str, after: int = 0) -> AsyncGenerator[tuple[int, Message], None]:
    """A key's messages and their positions, at a round trip each. For keys that have few."""
    stream, subject = bus.layout.stream(log), bus.layout.subject(log, key)
    while (stored := await promptly(bus, partial(bus.link.next_of, stream, subject, after))) is not None:
        after = stored.seq or after + 1
        if (message := await bus.link.unpack(stored.data or b"", log.carries)) is not None:
            yield after, message


async def message_at(bus: Bus, log: Log, position: int) -> Message | None:
    """None once it has been discarded."""
    return await _fetch(bus, log, lambda: bus.link.js.get_msg(bus.layout.stream(log), position))


async def describe(bus: Bus, stream: Stream) -> api.StreamInfo:
    return await promptly(bus, lambda: bus.link.js.stream_info(bus.layout.stream(stream)))


def share_of_limit(info: api.StreamInfo, messages: int) -> float:
    """How much of a stream's limit that many of its messages take, at their mean size."""
    size = messages * info.state.bytes / (info.state.messages or 1)
    limits = ((size, info.config.max_bytes), (messages, info.config.max_msgs))
    return max((used / limit for used, limit in limits if limit and limit > 0), default=0.0)


async def promptly(bus: Bus, operation: Callable[[], Awaitable[T]]) -> T:
    if not bus.connected:
        raise BusError("the broker is away")
    try:
        async with asyncio.timeout(PATIENCE):
            return await operation()
    except TRANSIENT as error:
        raise BusError(f"the broker does not answer ({error!r})") from error


async def _fetch(bus: Bus, log: Log, get: Callable[[], Awaitable[api.RawStreamMsg]]) -> Message | None:
    async def read() -> Message | None:
        try:
            stored = await get()
        except NotFoundError:
            return None
        return await bus.link.unpack(stored.data or b"", log.carries)

    return await promptly(bus, read)
