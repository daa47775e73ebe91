"""Looks into streams without taking anything from them: by position, by time, and how much is left.

Times are on the broker's clock. Like those of `lookups`, these raise BusError and do not retry.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import NamedTuple

from nats.js import api
from nats.js.errors import NotFoundError

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.cursor import Cursor
from tokenbus.infra.bus.link import BusError
from tokenbus.infra.bus.lookups import describe, promptly
from tokenbus.infra.bus.queue import CONSUMER
from tokenbus.infra.bus.streams import CONTROL, Log, Queue, Stream
from tokenbus.schemas.timeline import clock_offset

PATIENCE = 15.0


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
    """The position of the latest that was."""
    done: int
    """Since the queue was made."""


async def first_after(bus: Bus, stream: Stream, position: int, key: int | str | None = None) -> Stored | None:
    """The next message with that key, or with any."""
    name, subject = bus.layout.stream(stream), ">" if key is None else bus.layout.subject(stream, key)
    if (found := await promptly(bus, lambda: bus.link.next_of(name, subject, position))) is None:
        return None
    assert found.seq is not None and found.time is not None
    return Stored(found.seq, found.time.timestamp(), found.subject or "", found.data or b"")


async def count_after(bus: Bus, log: Log, position: int, key: int | str) -> int:
    """Keys share a log's positions, so a difference of positions is no count."""
    return (await _glance(bus, log, position, bus.layout.subject(log, key))).num_pending or 0


async def position_at(bus: Bus, log: Stream, moment: float) -> int:
    """The position after which all was stored at or after that time."""
    state = (await describe(bus, log)).state
    low, high = max(state.first_seq - 1, 0), state.last_seq
    while low < high:
        middle = (low + high) // 2
        if (found := await first_after(bus, log, middle)) is not None and found.time < moment:
            low = found.position
        else:
            high = middle
    return low


async def queue_state(bus: Bus, queue: Queue) -> QueueState:
    info = await promptly(bus, lambda: bus.link.js.consumer_info(bus.layout.stream(queue), CONSUMER))
    state = (await describe(bus, queue)).state
    waiting = min(info.num_pending or 0, state.messages)
    return QueueState(
        waiting=waiting,
        held=min(info.num_ack_pending or 0, state.messages - waiting),
        delivered=info.delivered.stream_seq if info.delivered else 0,
        done=state.last_seq - state.messages,
    )


async def broker_offset(bus: Bus) -> float:
    """How far the broker's clock is ahead of this one. NATS 2.9 tells it only by what it dates."""
    asked = time.time()
    created = (await _glance(bus, CONTROL, 0, None)).created.timestamp()
    return clock_offset(asked, created, created, time.time())


async def read_on(bus: Bus, log: Log, after: int) -> AsyncGenerator[Stored, None]:
    """The messages of all keys, for ever. Unlike the rest, it waits for a broker that is away."""
    cursor = Cursor(bus.link, log, None, after)
    async with aclosing(cursor.deliveries()) as deliveries:
        async for payload, metadata in deliveries:
            cursor.position = metadata.sequence.stream
            yield Stored(cursor.position, metadata.timestamp.timestamp(), cursor.stored_subject, payload)


async def read_up_to(bus: Bus, log: Log, after: int, last: int) -> AsyncGenerator[Stored, None]:
    """`last` is the position of a message."""
    if (first := await first_after(bus, log, after)) is None:
        return
    async with aclosing(read_on(bus, log, after := first.position - 1)) as messages:
        while after < last:
            try:
                async with asyncio.timeout(PATIENCE):
                    stored = await anext(messages)
            except TimeoutError:
                raise BusError(f"the broker stopped sending the {log.name} log") from None
            if (after := stored.position) <= last:
                yield stored


async def _glance(bus: Bus, log: Log, after: int, subject: str | None) -> api.ConsumerInfo:
    """What the broker says of a consumer that is gone again at once."""
    js, stream = bus.link.js, bus.layout.stream(log)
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

    return await promptly(bus, look)
