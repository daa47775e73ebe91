"""The queues' consumers. Each hands out its messages first in, first out, so each API key has its own.

A subqueue is one subject of a queue, with a consumer of its own. Subqueue 0 is the subject `all`. It is the
only one until a gateway opens more, for several keys or for batch work. None is ever closed, so every message
has a consumer.
"""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import suppress

from nats.js import api

from tokenbus.infra.bus.link import API_TIMEOUT, TRANSIENT, Link
from tokenbus.infra.bus.streams import JOBS, QUEUES, REQUESTS, Queue
from tokenbus.schemas.requests import BATCH_SUBQUEUE, SUBQUEUES

CONSUMER = "workers"
LEASE = 3.0
POLL_INTERVAL = 1.0

CONSUMER_CONFIG = api.ConsumerConfig(
    durable_name=CONSUMER, ack_policy=api.AckPolicy.EXPLICIT, ack_wait=LEASE, max_ack_pending=-1
)


def consumer_name(subqueue: int) -> str:
    return f"{CONSUMER}-{subqueue}" if subqueue else CONSUMER


async def create_consumer(link: Link, queue: Queue, subqueue: int) -> api.ConsumerInfo:
    """A work queue's consumers may not overlap. The first has no filter for as long as it is alone."""
    config = CONSUMER_CONFIG.evolve(durable_name=consumer_name(subqueue))
    if subqueue or await _numbers(link, queue) - {0}:
        config = config.evolve(filter_subject=link.streams.subqueue(queue, subqueue))
    return await link.js.add_consumer(link.streams.stream(queue), config)


async def open_subqueues(link: Link, count: int) -> None:
    """Create the consumers that are missing. It is tried once."""
    for queue in QUEUES if count > 1 else ():
        await _open(link, queue, set(range(1, count)))


async def open_batch_subqueue(link: Link) -> None:
    for queue in (REQUESTS, JOBS):
        await _open(link, queue, {BATCH_SUBQUEUE})


async def _open(link: Link, queue: Queue, numbers: set[int]) -> None:
    stream = link.streams.stream(queue)
    if not (first := (await link.js.consumer_info(stream, CONSUMER)).config).filter_subject:
        await link.js.add_consumer(stream, first.evolve(filter_subject=link.streams.subqueue(queue, 0)))
    for number in numbers - await _numbers(link, queue):
        await create_consumer(link, queue, number)


async def keep_subqueues_open(link: Link, count: int) -> None:
    """The broker may come back without its storage."""
    while count > 1:
        await asyncio.sleep(POLL_INTERVAL)
        await link.retry(lambda: open_subqueues(link, count))


async def subqueues_of(link: Link, queue: Queue) -> AsyncIterator[int]:
    """Yield each subqueue's number once, and go on looking for new ones."""
    known = {0}
    yield 0
    while True:
        found = known
        if link.nc.is_connected:
            with suppress(*TRANSIENT):
                found = await _numbers(link, queue)
        for number in found - known:
            known.add(number)
            yield number
        await asyncio.sleep(POLL_INTERVAL)


async def consumers_of(link: Link, queue: Queue) -> list[api.ConsumerInfo]:
    """The state of each subqueue's consumer. It is tried once."""
    stream = link.streams.stream(queue)
    names = map(consumer_name, await _numbers(link, queue) | {0})
    return [*await asyncio.gather(*(link.js.consumer_info(stream, name) for name in names))]


async def delivered_up_to(link: Link, queue: Queue, subqueue: int) -> float:
    """The position up to which a subqueue's messages have gone to workers: infinite if all have."""
    info = await link.js.consumer_info(link.streams.stream(queue), consumer_name(subqueue))
    return info.delivered.stream_seq if info.num_pending and info.delivered else math.inf


async def _numbers(link: Link, queue: Queue) -> set[int]:
    reply = await link.nc.request(f"$JS.API.CONSUMER.NAMES.{link.streams.stream(queue)}", b"", API_TIMEOUT)
    names = set(json.loads(reply.data).get("consumers") or ())
    return {number for number in SUBQUEUES if consumer_name(number) in names}
