"""A process's handle on the bus of one model. Use it from one event loop.

bus = await Bus.connect(settings, "gateway")
roster = await bus.roster()             # .workers(), .problems(), await .card(), await .refresh()
replies = await bus.follow(TEXT, route)  # from now on; a route is up to 64 of [0-9A-Za-z_-]
await bus.send(GenerateReqInput(...))    # or bus.post(AbortReq(...)), which does not wait
async for position, message in replies: ...  # BatchStrOutput and TokenizerVerdict
"""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from typing import NamedTuple, Self

from nats.js import api
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError

from tokenbus.infra.bus.cursor import Cursor
from tokenbus.infra.bus.layout import ALL, MIB, QUEUES, Layout, Log, Queue
from tokenbus.infra.bus.link import TRANSIENT, BusError, Link, redact
from tokenbus.infra.bus.outbox import Outbox
from tokenbus.infra.bus.queue import CONSUMER, CONSUMER_CONFIG, Puller
from tokenbus.infra.bus.roster import Roster
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.base import Message

logger = logging.getLogger(__name__)


class Backlog(NamedTuple):
    """What waits on the bus, not yet taken by any worker."""

    requests: int
    """For a tokenizer."""
    jobs: int
    """For an executor, of any priority. A job is one prompt."""


class Bus:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.layout = link.layout
        self.outbox = Outbox(link)
        self._redeclaring: asyncio.Task[None] | None = None

    @classmethod
    async def connect(cls, settings: Settings, name: str) -> Self:
        """Connect to `settings.nats_url`, and create the streams that are missing. Raises StartupError."""
        if settings.nats_url is None:
            raise StartupError("A stage needs a broker. Give --nats-url, or a running server's --data-dir.")
        bus = cls(Link(Layout(settings.served_model_name or settings.model)))
        await bus.link.connect(settings.nats_url, f"tokenbus {name}")
        try:
            await bus._declare()
        except TRANSIENT as error:
            await bus.close()
            if isinstance(error, ServiceUnavailableError) and error.err_code is None:
                problem = "has no JetStream. Start it with `nats-server -js`."
            else:
                reason = error.description if isinstance(error, APIError) else error
                problem = f"cannot create the streams ({reason}). Check its storage limits and permissions."
            raise StartupError(f"The NATS server at {redact(settings.nats_url)} {problem}") from None
        bus.link.on_reconnect.add(bus._redeclare)
        return bus

    async def close(self) -> None:
        """Disconnect. What has not been stored yet is dropped."""
        self.outbox.close()
        if self._redeclaring is not None:
            self._redeclaring.cancel()
        with suppress(*TRANSIENT):
            await self.link.nc.close()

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
        parts = [self.outbox.put(subject, part) for subject, part in self.layout.address(message)]
        return max([await stored for stored in parts], default=0)

    def post(self, message: Message) -> list[asyncio.Future[int]]:
        """`send` without waiting: a future for each subject. Failures are logged. See `outbox.full`."""
        parts = [self.outbox.put(subject, part) for subject, part in self.layout.address(message)]
        for stored in parts:
            stored.add_done_callback(self._log_failure)
        return parts

    async def follow(self, log: Log, key: int | str = ALL, *, after: int | None = None) -> Cursor:
        """Read a partition or route of a log, after a position. By default: all that is stored from now."""
        return Cursor(self.link, log, key, await self.end_of(log) if after is None else after)

    async def end_of(self, log: Log) -> int:
        """The position of a log's latest message."""
        info = await self.link.retry(lambda: self.link.js.stream_info(self.layout.stream(log)))
        return info.state.last_seq

    def puller(self, queue: Queue) -> Puller:
        return Puller(self.link, queue)

    async def roster(self) -> Roster:
        """Start to track the workers' heartbeats. Call it once."""
        roster = Roster(self.link)
        await roster.listen()
        return roster

    async def backlog(self) -> Backlog:
        """Ask the broker. Raises BusError, within a second, if it is away."""
        if not self.connected:
            raise BusError("the broker is away")
        asks = (self.link.js.consumer_info(self.layout.stream(queue), CONSUMER, 1.0) for queue in QUEUES)
        try:
            requests, *jobs = (info.num_pending or 0 for info in await asyncio.gather(*asks))
        except TRANSIENT as error:
            raise BusError(f"the broker does not answer ({error})") from error
        return Backlog(requests, sum(jobs))

    def _log_failure(self, stored: asyncio.Future[int]) -> None:
        if not stored.cancelled() and (error := stored.exception()) is not None:
            self.counters["errors"] += 1
            logger.error("a message was not stored: %s", error)

    async def _declare(self) -> None:
        """Create what is missing. What exists is left alone, so an operator may change its limits."""
        js = self.link.js
        for config in self.layout.stream_configs():
            try:
                await js.stream_info(config.name or "")
            except NotFoundError:
                await js.add_stream(config)
        for queue in QUEUES:
            try:
                await js.consumer_info(self.layout.stream(queue), CONSUMER)
            except NotFoundError:
                await js.add_consumer(self.layout.stream(queue), CONSUMER_CONFIG)
        try:
            await js.key_value(self.layout.state)
        except NotFoundError:
            await js.create_key_value(api.KeyValueConfig(bucket=self.layout.state, max_bytes=64 * MIB))

    def _redeclare(self) -> None:
        """The broker may have come back without its storage."""
        if self._redeclaring is None or self._redeclaring.done():
            self._redeclaring = asyncio.create_task(self.link.retry(self._declare))
