"""Reads streams without consuming from them: by key, by position, by time, and how much is left.

Someone is waiting for each read, so it raises BusError when the broker is away, and does not retry.
Times are on the broker's clock.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from nats.js import api
from nats.js.errors import NotFoundError

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.cursor import Cursor
from tokenbus.infra.bus.link import TRANSIENT, BusError
from tokenbus.infra.bus.streams import CONTROL, LABELS, PROMPTS, Log, Queue, Stream
from tokenbus.infra.bus.subqueues import consumers_of
from tokenbus.schemas.base import Message
from tokenbus.schemas.ids import label_key
from tokenbus.schemas.records import LabelRecord, PromptRecord
from tokenbus.schemas.timeline import clock_offset

T = TypeVar("T")

LOOKUP_TIMEOUT = 3.0
READ_TIMEOUT = 15.0


class Stored(NamedTuple):
    position: int
    time: float
    subject: str
    payload: bytes


class QueueState(NamedTuple):
    waiting: int
    """Never delivered."""
    held: int
    """Delivered, and not acknowledged."""
    delivered: int
    """The position up to which every message has been delivered."""
    done: int
    """Acknowledged since the queue was made."""


async def find_prompts(bus: Bus, request_id: str) -> PromptRecord | None:
    """The record is stored a moment after the tokenizer's verdict."""
    record = await latest(bus, PROMPTS, request_id)
    return record if isinstance(record, PromptRecord) and record.rid == request_id else None


async def find_labelled(bus: Bus, label: str) -> list[LabelRecord]:
    """The requests to which callers gave this name, oldest first."""
    return [one async for _, one in keyed(bus, LABELS, label_key(label)) if isinstance(one, LabelRecord)]


async def latest(bus: Bus, log: Log, key: str) -> Message | None:
    stream, subject = bus.streams.stream(log), bus.streams.subject(log, key)
    return await _fetch(bus, log, lambda: bus.link.js.get_last_msg(stream, subject))


async def last_position(bus: Bus, log: Log, key: int | str) -> int:
    """The position of a key's latest message, or 0."""
    stream, subject = bus.streams.stream(log), bus.streams.subject(log, key)
    stored = await fail_fast(bus, lambda: bus.link.last_of(stream, subject))
    return (stored.seq or 0) if stored else 0


async def keyed(bus: Bus, log: Stream, key: str, after: int = 0) -> AsyncGenerator[tuple[int, Message], None]:
    """A key's messages and their positions, at a round trip each. For keys that have few."""
    stream, subject = bus.streams.stream(log), bus.streams.subject(log, key)
    while (stored := await fail_fast(bus, partial(bus.link.next_of, stream, subject, after))) is not None:
        after = stored.seq or after + 1
        if (message := await bus.link.unpack(stored.data or b"", log.carries)) is not None:
            yield after, message


async def message_at(bus: Bus, log: Log, position: int) -> Message | None:
    """None once the log has discarded the message."""
    return await _fetch(bus, log, lambda: bus.link.js.get_msg(bus.streams.stream(log), position))


async def stream_info(bus: Bus, stream: Stream) -> api.StreamInfo:
    return await fail_fast(bus, lambda: bus.link.js.stream_info(bus.streams.stream(stream)))


def share_of_limit(info: api.StreamInfo, messages: int) -> float:
    """How much of a stream's limit that many of its messages take, at their mean size."""
    size = messages * info.state.bytes / (info.state.messages or 1)
    limits = ((size, info.config.max_bytes), (messages, info.config.max_msgs))
    return max((used / limit for used, limit in limits if limit and limit > 0), default=0.0)


async def fail_fast(bus: Bus, operation: Callable[[], Awaitable[T]]) -> T:
    """Try an operation once. Raises BusError if the broker is away or slow."""
    if not bus.connected:
        raise BusError("the broker is away")
    try:
        async with asyncio.timeout(LOOKUP_TIMEOUT):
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

    return await fail_fast(bus, read)


async def first_after(bus: Bus, stream: Stream, position: int, key: int | str | None = None) -> Stored | None:
    """The next message with that key, or with any."""
    name, subject = bus.streams.stream(stream), ">" if key is None else bus.streams.subject(stream, key)
    if (found := await fail_fast(bus, lambda: bus.link.next_of(name, subject, position))) is None:
        return None
    assert found.seq is not None and found.time is not None
    return Stored(found.seq, found.time.timestamp(), found.subject or "", found.data or b"")


async def count_after(bus: Bus, log: Log, position: int, key: int | str) -> int:
    """Keys share a log's positions, so a difference of positions is no count."""
    return (await _consumer_info(bus, log, position, bus.streams.subject(log, key))).num_pending or 0


async def position_at(bus: Bus, log: Stream, moment: float) -> int:
    """The position after which all was stored at or after that time."""
    state = (await stream_info(bus, log)).state
    low, high = max(state.first_seq - 1, 0), state.last_seq
    while low < high:
        middle = (low + high) // 2
        if (found := await first_after(bus, log, middle)) is not None and found.time < moment:
            low = found.position
        else:
            high = middle
    return low


async def queue_state(bus: Bus, queue: Queue) -> QueueState:
    consumers = await fail_fast(bus, lambda: consumers_of(bus.link, queue))
    state = (await stream_info(bus, queue)).state
    waiting = min(sum(one.num_pending or 0 for one in consumers), state.messages)
    delivered = {one.delivered.stream_seq if one.delivered else 0: one.num_pending for one in consumers}
    return QueueState(
        waiting=waiting,
        held=min(sum(one.num_ack_pending or 0 for one in consumers), state.messages - waiting),
        delivered=min((position for position, left in delivered.items() if left), default=max(delivered)),
        done=state.last_seq - state.messages,
    )


async def broker_offset(bus: Bus) -> float:
    """How far the broker's clock is ahead of this one. NATS 2.9 shows its clock only in timestamps."""
    asked = time.time()
    created = (await _consumer_info(bus, CONTROL, 0, None)).created.timestamp()
    return clock_offset(asked, created, created, time.time())


async def read_on(bus: Bus, log: Stream, after: int) -> AsyncGenerator[Stored, None]:
    """The messages of all keys, for ever. Unlike the other reads, it waits for a broker that is away."""
    cursor = Cursor(bus.link, log, None, after)
    async with aclosing(cursor.deliveries()) as deliveries:
        async for payload, metadata in deliveries:
            cursor.position = metadata.sequence.stream
            yield Stored(cursor.position, metadata.timestamp.timestamp(), cursor.stored_subject, payload)


async def read_up_to(bus: Bus, log: Stream, after: int, last: int) -> AsyncGenerator[Stored, None]:
    """The messages of all keys up to the position `last`."""
    if after >= last or (first := await first_after(bus, log, after)) is None:
        return
    cursor = Cursor(bus.link, log, None, first.position - 1)
    async with aclosing(cursor.deliveries()) as deliveries:
        while cursor.position < last:
            try:
                async with asyncio.timeout(READ_TIMEOUT):
                    payload, metadata = await anext(deliveries)
            except TimeoutError:
                raise BusError(f"the broker stopped sending the {log.name} log") from None
            cursor.position = metadata.sequence.stream
            if cursor.position <= last:
                yield Stored(cursor.position, metadata.timestamp.timestamp(), cursor.stored_subject, payload)
            if not metadata.num_pending:  # the message at `last` has been erased
                return


async def _consumer_info(bus: Bus, log: Log, after: int, subject: str | None) -> api.ConsumerInfo:
    """Create a consumer, only to see what the broker says of it."""
    js, stream = bus.link.js, bus.streams.stream(log)
    config = api.ConsumerConfig(
        filter_subject=subject,
        deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=after + 1,
        inactive_threshold=2.0,
        mem_storage=True,
        num_replicas=1,
    )

    async def look() -> api.ConsumerInfo:
        info = await js.add_consumer(stream, config)
        with suppress(NotFoundError):
            await js.delete_consumer(stream, info.name)
        return info

    return await fail_fast(bus, look)
