"""Takes work from a queue. The unacknowledged message is the worker's lease on it.

There is no limit on deliveries: it would fail the batch-mates of a request that kills its worker.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Self

from nats.aio.msg import Msg

from tokenbus.infra.bus.inbox import Inbox, status_code
from tokenbus.infra.bus.link import RETRY_WAIT, Link, reference_in
from tokenbus.infra.bus.queue_repair import QueueRepair
from tokenbus.infra.bus.streams import Queue
from tokenbus.infra.bus.subqueues import consumer_name
from tokenbus.infra.process.journal import note_lease
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.base import BaseReq, Message
from tokenbus.schemas.codec import ObjectRef
from tokenbus.schemas.ids import key_name_of
from tokenbus.schemas.requests import TokenizedGenerateReqInput

RENEW_INTERVAL = 0.75
PULL_EXPIRY = 1.0
BRIEF_EXPIRY = 0.005
EXPIRED = "408"
MAX_ERASURES = 256
"""More messages than this may not wait to be overwritten, or their leases would run out."""


class Leftovers(int):
    """A number of messages that a busy worker would take, but only if no idle one is waiting for them.

    The broker deals in turn to all pulls that are open, so such a pull stays open only for BRIEF_EXPIRY.
    """


@dataclass(frozen=True)
class Delivery:
    message: Message
    position: int
    count: int
    """1 the first time that it is delivered."""
    link: Link
    reply: str
    stored_time: float
    stream: str
    payload: bytes
    """What the queue holds of it."""

    @classmethod
    def of(cls, link: Link, msg: Msg, message: Message) -> Self:
        link.counters["received"] += 1
        meta = msg.metadata
        note_lease(msg.reply, held=True)
        position, stored = meta.sequence.stream, meta.timestamp.timestamp()
        return cls(message, position, meta.num_delivered, link, msg.reply, stored, meta.stream, msg.data)

    async def renew(self) -> None:
        """Keep the message for another lease."""
        note_lease(self.reply, held=True)
        await self.link.tell(self.reply, b"+WPI")

    async def give_back(self) -> None:
        """Have the message delivered again now."""
        note_lease(self.reply, held=False)
        await self.link.tell(self.reply, b"-NAK")

    async def ack(self, *, overwrite: bool = False) -> None:
        """Delete the message, even if another worker holds it by now. A lost ack means another delivery.

        Its bytes stay in their file, out of reach of any later erasure, until all messages beside it are
        done. Where that may take long, `overwrite` it. That costs the broker a sync.
        """
        link = self.link
        note_lease(self.reply, held=False)
        is_sealed = isinstance(self.message, BaseReq) and key_name_of(self.message.rid) is not None
        if overwrite and not is_sealed and link.erasures < MAX_ERASURES:
            link.erase_soon(self._erase)
        else:
            await link.tell(self.reply)
        if isinstance(self.message, ObjectRef) or _has_tiles(self.message):  # to make room for other objects
            link.erase_soon(partial(link.erase_object, self.payload))

    async def _erase(self) -> None:
        try:
            await self.link.eraser.erase(self.stream, self.position)
        finally:
            await self.link.tell(self.reply)


def _has_tiles(message: Message) -> bool:
    return isinstance(message, TokenizedGenerateReqInput) and bool(message.tiles)


class Puller:
    def __init__(self, link: Link, queue: Queue, subqueue: int, *, fetches: bool = True) -> None:
        """Unless it `fetches`, it delivers a large message as its `ObjectRef`, and none waits behind that."""
        self._link = link
        self._fetches = fetches
        self._queue = queue
        self._subqueue = subqueue
        self._subject = f"$JS.API.CONSUMER.MSG.NEXT.{link.streams.stream(queue)}.{consumer_name(subqueue)}"

    async def deliveries(self, wanted: Callable[[], Awaitable[int]]) -> AsyncGenerator[Delivery, None]:
        """Yield messages as they arrive. Before each pull, `wanted` waits for room and says how many."""
        clearing = asyncio.create_task(QueueRepair(self._link, self._queue, self._subqueue).run())
        try:
            async with aclosing(self._pull(wanted)) as deliveries:
                async for delivery in deliveries:
                    yield delivery
        finally:
            cancel(clearing)

    async def _pull(self, wanted: Callable[[], Awaitable[int]]) -> AsyncGenerator[Delivery, None]:
        link = self._link
        while True:
            async with Inbox(link) as inbox:
                reply = await link.retry(inbox.renew)
                msg = None
                while True:
                    owed = await wanted()
                    expiry = BRIEF_EXPIRY if isinstance(owed, Leftovers) else PULL_EXPIRY
                    request = json.dumps({"batch": owed, "expires": int(expiry * 1e9)})
                    await link.tell(self._subject, request.encode(), reply)
                    # nats-server 2.9.10 ends a pull without a word if a message comes just as it expires.
                    due = time.monotonic() + expiry
                    while owed and (msg := await inbox.expect(due)) and not status_code(msg):
                        owed -= 1
                        reference = None if self._fetches else reference_in(msg.data)
                        message = reference or await link.unpack(msg.data, self._queue.carries)
                        if message is None:
                            await link.tell(msg.reply)
                        else:
                            yield Delivery.of(link, msg, message)
                    if msg is None:
                        break  # the pull may still be open, so leave its inbox
                    if status_code(msg) not in (None, EXPIRED):
                        await asyncio.sleep(RETRY_WAIT)
