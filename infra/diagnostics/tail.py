"""Follows streams for `tokenbus tail`, without taking any message away from the workers.

A work queue allows only its one consumer, and forgets a message once it is done. So what it still holds
is read by position, and what comes later is overheard on its subject, where it has no position yet.
"""

import asyncio
import heapq
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing

from nats.aio.subscription import Subscription

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.reads import Stored, broker_offset, first_after, read_on, read_up_to, stream_info
from tokenbus.infra.bus.streams import Log, Queue, Stream

Seen = tuple[Stream, Stored]

BUFFER = 256
RECENT_IDS = 1024


async def watch(
    bus: Bus, starts: Mapping[Stream, int], follow: Callable[[], None] | None
) -> AsyncGenerator[Seen, None]:
    """What each stream holds after its start, in order of time.

    With `follow`, it goes on with whatever comes, and calls `follow` as soon as nothing new can be missed.
    """
    async with AsyncExitStack() as stack:
        heard: dict[Stream, Subscription] = {}
        for queue in (stream for stream in starts if follow and isinstance(stream, Queue)):
            heard[queue] = await bus.link.nc.subscribe(bus.streams.any_subject(queue))
        ends = {stream: (await stream_info(bus, stream)).state.last_seq for stream in starts}
        if follow is not None:
            follow()
        stored = {
            stream: await stack.enter_async_context(aclosing(_stored(bus, stream, start, ends[stream])))
            for stream, start in starts.items()
        }
        shown: deque[int] = deque(maxlen=RECENT_IDS)
        async for stream, message in _by_time(stored):
            if stream in heard:
                shown.append(hash(message.payload))
            yield stream, message
        if follow is None:
            return

        arrived: asyncio.Queue[Seen | Exception] = asyncio.Queue(BUFFER)

        async def forward(stream: Stream) -> None:
            try:
                if isinstance(stream, Log):
                    source = read_on(bus, stream, ends[stream])
                else:
                    source = _overheard(bus, heard[stream], set(shown))
                async with aclosing(source):
                    async for message in source:
                        await arrived.put((stream, message))
            except Exception as error:
                await arrived.put(error)

        for stream in starts:
            stack.callback(asyncio.create_task(forward(stream)).cancel)
        while not isinstance(seen := await arrived.get(), Exception):
            yield seen
        raise seen


async def _stored(bus: Bus, stream: Stream, after: int, last: int) -> AsyncGenerator[Stored, None]:
    if isinstance(stream, Log):
        async with aclosing(read_up_to(bus, stream, after, last)) as messages:
            async for message in messages:
                yield message
    else:
        while (found := await first_after(bus, stream, after)) is not None and found.position <= last:
            after = found.position
            yield found


async def _by_time(sources: Mapping[Stream, AsyncIterator[Stored]]) -> AsyncIterator[Seen]:
    streams, heads = list(sources), list[tuple[float, int, Stored]]()

    async def advance(index: int) -> None:
        if (head := await anext(sources[streams[index]], None)) is not None:
            heapq.heappush(heads, (head.time, index, head))

    for index in range(len(streams)):
        await advance(index)
    while heads:
        _, index, head = heapq.heappop(heads)
        yield streams[index], head
        await advance(index)


async def _overheard(bus: Bus, heard: Subscription, shown: set[int]) -> AsyncGenerator[Stored, None]:
    """A queue's new messages, each once.

    `shown` has the hashes of those that were read by position, which may have come just after the
    subscription began. A publish that is retried keeps its id.
    """
    offset, ids = await broker_offset(bus), deque[str](maxlen=RECENT_IDS)
    early = heard.pending_msgs
    async for msg in heard.messages:
        early -= 1
        if name := (msg.headers or {}).get("Nats-Msg-Id"):
            if name in ids:
                continue
            ids.append(name)
        if early < 0 or hash(msg.data) not in shown:
            yield Stored(0, time.time() + offset, msg.subject, msg.data)
