"""A process's handle on the bus of one model. Use it from one event loop.

bus = await Bus.connect(settings, "gateway")
membership = await bus.membership()             # .workers(), .problems(), await .card(), await .refresh()
replies = await bus.follow(TEXT, route)  # from now on; a route is up to 64 of [0-9A-Za-z_-]
await bus.send(GenerateReqInput(...))    # or bus.post(AbortReq(...)), which does not wait
async for position, message in replies: ...  # BatchStrOutput and TokenizerVerdict
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, Self

from tokenbus.infra.bus.cursor import Cursor
from tokenbus.infra.bus.declare import declare, declare_at_start
from tokenbus.infra.bus.link import TRANSIENT, BusError, Link
from tokenbus.infra.bus.membership import Membership
from tokenbus.infra.bus.outbox import Outbox
from tokenbus.infra.bus.queue import Puller
from tokenbus.infra.bus.queue_repair import QueueRepair, count_unfinished
from tokenbus.infra.bus.streams import ALL, QUEUES, Log, Queue, Stream, Streams
from tokenbus.infra.bus.subqueues import consumers_of
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.base import Message
from tokenbus.schemas.requests import SUBQUEUES

logger = logging.getLogger(__name__)


class Backlog(NamedTuple):
    """What waits on the bus, not yet taken by any worker."""

    requests: int
    """Requests that wait for a tokenizer."""
    jobs: int
    """Jobs of any priority that wait for an executor. A job is one prompt."""


class Bus:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._settings = settings
        self.link = link
        self.streams = link.streams
        self.outbox = Outbox(link)
        self._redeclaring: asyncio.Task[None] | None = None
        for queue, number in product(QUEUES, SUBQUEUES):
            subject = self.streams.subqueue(queue, number)
            link.nc.before_request[subject] = QueueRepair(link, queue, number).rewind

    @classmethod
    async def connect(cls, settings: Settings, name: str, *, refit: bool = False) -> Self:
        """Connect to `settings.nats_url`, and create the streams that are missing. Raises StartupError.

        With `refit`, the default retention is fitted anew to the embedded broker's disk.
        """
        bus = cls(Link(Streams(settings.served_name)), settings)
        await bus.link.connect(settings, f"tokenbus {name}")
        try:
            await declare_at_start(bus.link, settings, refit=refit)
        except StartupError:
            await bus.close()
            raise
        bus.link.on_reconnect.add(bus._redeclare)
        return bus

    async def close(self) -> None:
        """Disconnect. What has not been stored yet is dropped."""
        self.outbox.close()
        if self._redeclaring is not None:
            cancel(self._redeclaring)
        await self.link.close()

    aclose = close

    @property
    def connected(self) -> bool:
        return self.link.nc.is_connected

    @property
    def counters(self) -> Counter[str]:
        """This process's totals: "received", "published", "garbage" and "errors"."""
        return self.link.counters

    async def send(self, message: Message) -> int:
        """Store a message of any size where its type belongs, and return its position.

        It waits as long as the broker is away or the queue is full. If cancelled, the message may
        still be stored. Raises CodecError for what msgpack cannot hold, such as a lone surrogate.
        """
        await self.outbox.room()
        parts = [self.outbox.put(subject, part) for subject, part in self.streams.address(message)]
        return max([await stored for stored in parts], default=0)

    def post(
        self, message: Message, after: Sequence[asyncio.Future[int]] = (), *, aside: bool = False
    ) -> list[asyncio.Future[int]]:
        """`send` without waiting: a future for each subject. Failures are logged. See `outbox.full`."""
        parts = [
            self.outbox.put(subject, part, after, aside=aside)
            for subject, part in self.streams.address(message)
        ]
        for stored in parts:
            stored.add_done_callback(self.log_failure)
        return parts

    async def follow(self, log: Log, key: int | str = ALL, *, after: int | None = None) -> Cursor:
        """Read a partition or route of a log, after a position. By default: all that is stored from now."""
        return Cursor(self.link, log, key, await self.end_of(log) if after is None else after)

    async def end_of(self, log: Stream) -> int:
        """The position of a log's latest message."""
        info = await self.link.retry(lambda: self.link.js.stream_info(self.streams.stream(log)))
        return info.state.last_seq

    async def object_capacity(self) -> int:
        """The bytes that the Object Store holds before it discards any."""
        info = await self.link.retry(lambda: self.link.js.stream_info(f"OBJ_{self.streams.objects}"))
        return info.config.max_bytes or 0

    def puller(self, queue: Queue, subqueue: int = 0, *, fetches: bool = True) -> Puller:
        return Puller(self.link, queue, subqueue, fetches=fetches)

    async def membership(self) -> Membership:
        """Start to track the workers' heartbeats. Call it once."""
        membership = Membership(self.link)
        await membership.listen()
        return membership

    async def backlog(self) -> Backlog:
        """Ask the broker. Raises BusError, within a second, if the broker is away."""
        if not self.connected:
            raise BusError("the broker is away")
        try:
            async with asyncio.timeout(1.0):
                queues = await asyncio.gather(*(consumers_of(self.link, queue) for queue in QUEUES))
        except TRANSIENT as error:
            raise BusError(f"the broker does not answer ({error})") from error
        requests, *jobs = (sum(info.num_pending or 0 for info in consumers) for consumers in queues)
        return Backlog(requests, sum(jobs))

    async def unfinished(self) -> int:
        """How many requests and jobs wait or run. It is tried once."""
        return sum([await count_unfinished(self.link, queue) for queue in QUEUES])

    def log_failure(self, stored: asyncio.Future[int]) -> None:
        if not stored.cancelled() and (error := stored.exception()) is not None:
            self.counters["errors"] += 1
            logger.error("a message was not stored: %s", error)

    def _redeclare(self) -> None:
        """The broker may have come back without its storage."""
        if self._redeclaring is None or self._redeclaring.done():
            self._redeclaring = asyncio.create_task(
                self.link.retry(lambda: declare(self.link, self._settings))
            )
