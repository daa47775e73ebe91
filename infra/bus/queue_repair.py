"""Brings a queue and its consumer back into agreement after the broker has crashed.

The broker saves the two apart, and a little late. So a crash can leave any of these:

- A lease on a deleted message. nats-server 2.9.10 tries to deliver it whenever the lease runs out, and every
  try uses up a wake-up of the consumer, so a few dozen starve the queue.
- A message that was acknowledged, back in the queue. It is never delivered, and passes for unfinished work.
- After a power cut, a consumer that has passed the queue's end. It would skip the next messages, which would
  then look acknowledged. So no process publishes to a queue before it has ruled this out.
"""

import asyncio
import json
import logging
from contextlib import suppress
from functools import partial

from nats.js import api
from nats.js.errors import NotFoundError

from tokenbus.infra.bus.link import API_TIMEOUT, TRANSIENT, Link
from tokenbus.infra.bus.streams import Queue
from tokenbus.infra.bus.subqueues import consumer_name, consumers_of, create_consumer

logger = logging.getLogger(__name__)

REPAIR_INTERVAL = 2.0
"""Seconds between checks for a restart: less than a lease. A cluster changes leader without a reconnect."""


class QueueRepair:
    def __init__(self, link: Link, queue: Queue, subqueue: int = 0) -> None:
        self._link, self._consumer = link, consumer_name(subqueue)
        self._create = partial(create_consumer, link, queue, subqueue)
        self._stream, self._subject = link.streams.stream(queue), link.streams.subqueue(queue, subqueue)
        self._rewinding = asyncio.Lock()
        self._rewound_at: int | None = None
        """The connection's count of reconnects when the consumer was last compared with the queue's end."""
        self._epoch: tuple[int, str | None] | None = None
        self._doubtful_to = 0
        """The last position that may be of an acknowledged message, or 0 once all of those are deleted."""

    async def rewind(self) -> None:
        """Once after each reconnect, start the consumer anew if it has passed the queue's end."""
        js = self._link.js
        async with self._rewinding:
            if (reconnects := self._link.nc.stats["reconnects"]) == self._rewound_at:
                return
            with suppress(NotFoundError):  # The broker has lost its storage, and both are declared anew.
                info = await js.consumer_info(self._stream, self._consumer)
                replicated = info.cluster and info.cluster.replicas  # then a new leader only lags
                if not replicated and _delivered(info) > (await js.stream_info(self._stream)).state.last_seq:
                    logger.warning("the broker has lost the latest messages of %s", self._stream)
                    await js.delete_consumer(self._stream, self._consumer)
                    await self._link.retry(self._create)
            self._rewound_at = reconnects

    async def run(self) -> None:
        while not self._link.nc.is_closed:
            await asyncio.sleep(REPAIR_INTERVAL)
            if self._link.nc.is_connected:
                with suppress(*TRANSIENT):
                    await self._repair()

    async def _repair(self) -> None:
        await self.rewind()
        reconnects = self._link.nc.stats["reconnects"]
        try:
            info = await self._link.js.consumer_info(self._stream, self._consumer)
        except NotFoundError:  # a process died as it rewound
            info = await self._create()
        if (epoch := (reconnects, info.cluster.leader if info.cluster else None)) != self._epoch:
            await self._clear_leases(info)
            self._epoch, self._doubtful_to = epoch, _delivered(info)
        if self._doubtful_to:
            # The broker does not say which messages have a lease, but none before the oldest does.
            settled = _ack_floor(info) if info.num_ack_pending else _delivered(info)
            await self._delete_up_to(min(settled, self._doubtful_to), self._subject)
            if settled >= self._doubtful_to:
                # 2.9.10 can lose track of a subject's first message, when a later one is deleted before it.
                if await self._count() > (info.num_pending or 0) + (info.num_ack_pending or 0):
                    await self._delete_up_to(self._doubtful_to, ">")
                self._doubtful_to = 0

    async def _count(self) -> int:
        info = await self._link.js.stream_info(self._stream, subjects_filter=self._subject)
        return (info.state.subjects or {}).get(self._subject, 0)

    async def _clear_leases(self, info: api.ConsumerInfo) -> None:
        """Acknowledging a deleted message again clears its lease, and harms nothing."""
        if not info.num_ack_pending:
            return
        subject = f"$JS.API.STREAM.INFO.{self._stream}"
        reply = await self._link.nc.request(subject, b'{"deleted_details": true}', API_TIMEOUT)
        for position in json.loads(reply.data).get("state", {}).get("deleted", ()):
            if _ack_floor(info) < position <= _delivered(info):
                await self._link.tell(f"$JS.ACK.{self._stream}.{self._consumer}.1.{position}.0.0.0")

    async def _delete_up_to(self, last: int, among: str) -> None:
        """Delete the subqueue's messages. They are looked for `among` a subject or a wildcard."""
        position = 0
        while position < last and (message := await self._link.next_of(self._stream, among, position)):
            if (position := message.seq or last + 1) <= last and message.subject == self._subject:
                # The reply is an error if another process was quicker.
                request = json.dumps({"seq": position, "no_erase": True}).encode()
                await self._link.nc.request(f"$JS.API.STREAM.MSG.DELETE.{self._stream}", request, API_TIMEOUT)


async def count_unfinished(link: Link, queue: Queue) -> int:
    """A queue's messages, without those that a crash has brought back. It changes nothing."""
    state = (await link.js.stream_info(link.streams.stream(queue))).state
    try:
        consumers = await consumers_of(link, queue)
    except NotFoundError:
        return state.messages
    waiting = sum(
        (one.num_pending or 0) if one.config.filter_subject else max(state.last_seq - _delivered(one), 0)
        for one in consumers
    )
    return min(state.messages, waiting + sum(one.num_ack_pending or 0 for one in consumers))


def _delivered(info: api.ConsumerInfo) -> int:
    return info.delivered.stream_seq if info.delivered else 0


def _ack_floor(info: api.ConsumerInfo) -> int:
    return info.ack_floor.stream_seq if info.ack_floor else 0
