"""A process's handle on the bus of one model. Use it from one event loop.

bus = await Bus.connect(settings, "gateway")
membership = await bus.membership()             # .workers(), .problems(), await .card(), await .refresh()
replies = await bus.follow(TEXT, route)  # from now on; a route is up to 64 of [0-9A-Za-z_-]
await bus.send(GenerateReqInput(...))    # or bus.post(AbortReq(...)), which does not wait
async for position, message in replies: ...  # BatchStrOutput and TokenizerVerdict
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

from nats.js import api
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError

from tokenbus.infra.bus.cursor import Cursor
from tokenbus.infra.bus.link import TRANSIENT, BusError, Link
from tokenbus.infra.bus.membership import Membership
from tokenbus.infra.bus.outbox import Outbox
from tokenbus.infra.bus.queue import CONSUMER, CONSUMER_CONFIG, Puller
from tokenbus.infra.bus.streams import ALL, DUPLICATE_WINDOW, MIB, QUEUES, Log, Queue, Stream, Streams
from tokenbus.infra.errors import StartupError
from tokenbus.infra.redaction import redact
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.base import Message

logger = logging.getLogger(__name__)
FILE_SLACK = 8 * MIB
"""The broker frees a stream's disk a file at a time, so each may take this much more than it holds."""
ELECTION_TIMEOUT = 30.0
"""How long a cluster may be without a leader, or short of nodes, before starting up fails."""
NO_PEERS = 10005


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

    @classmethod
    async def connect(cls, settings: Settings, name: str) -> Self:
        """Connect to `settings.nats_url`, and create the streams that are missing. Raises StartupError."""
        bus = cls(Link(Streams(settings.served_name)), settings)
        await bus.link.connect(settings, f"tokenbus {name}")
        try:
            await _declare_at_start(bus.link, settings)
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
        with suppress(*TRANSIENT):
            await self.link.nc.close()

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

    def post(self, message: Message, after: Sequence[asyncio.Future[int]] = ()) -> list[asyncio.Future[int]]:
        """`send` without waiting: a future for each subject. Failures are logged. See `outbox.full`."""
        parts = [self.outbox.put(subject, part, after) for subject, part in self.streams.address(message)]
        for stored in parts:
            stored.add_done_callback(self._log_failure)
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

    def puller(self, queue: Queue) -> Puller:
        return Puller(self.link, queue)

    async def membership(self) -> Membership:
        """Start to track the workers' heartbeats. Call it once."""
        membership = Membership(self.link)
        await membership.listen()
        return membership

    async def backlog(self) -> Backlog:
        """Ask the broker. Raises BusError, within a second, if the broker is away."""
        if not self.connected:
            raise BusError("the broker is away")
        asks = (self.link.js.consumer_info(self.streams.stream(queue), CONSUMER, 1.0) for queue in QUEUES)
        try:
            requests, *jobs = (info.num_pending or 0 for info in await asyncio.gather(*asks))
        except TRANSIENT as error:
            raise BusError(f"the broker does not answer ({error})") from error
        return Backlog(requests, sum(jobs))

    def _log_failure(self, stored: asyncio.Future[int]) -> None:
        if not stored.cancelled() and (error := stored.exception()) is not None:
            self.counters["errors"] += 1
            logger.error("a message was not stored: %s", error)

    def _redeclare(self) -> None:
        """The broker may have come back without its storage."""
        if self._redeclaring is None or self._redeclaring.done():
            self._redeclaring = asyncio.create_task(
                self.link.retry(lambda: _declare(self.link, self._settings))
            )


async def _declare(link: Link, settings: Settings) -> None:
    """Create the model's streams. Those that exist keep their limits, but for what a flag asks for."""
    js, configs = link.js, link.streams.stream_configs()
    scale = None
    if settings.retention_bytes is not None:
        scale = (settings.retention_bytes - FILE_SLACK * len(configs)) / sum(
            one.max_bytes or 0 for one in configs
        )
    for default in configs:
        try:
            found = (await js.stream_info(default.name or "")).config
        except NotFoundError:
            await js.add_stream(_with_flags(default, default, settings, scale))
        else:
            if (asked := _with_flags(found, default, settings, scale)) != found:
                await js.update_stream(asked)
    for queue in QUEUES:
        try:
            await js.consumer_info(link.streams.stream(queue), CONSUMER)
        except NotFoundError:
            await js.add_consumer(link.streams.stream(queue), CONSUMER_CONFIG)


async def _declare_at_start(link: Link, settings: Settings) -> None:
    """`_declare`, retried while a cluster elects a leader. Raises StartupError."""
    deadline = time.monotonic() + ELECTION_TIMEOUT
    while True:
        try:
            return await _declare(link, settings)
        except TRANSIENT as error:
            if isinstance(error, ServiceUnavailableError) and error.err_code is None:
                problem = "has no JetStream. Start it with `nats-server -js`."
            elif _is_temporary(error) and time.monotonic() < deadline:
                await asyncio.sleep(0.2)
                continue
            else:
                reason = error.description if isinstance(error, APIError) else error
                problem = (
                    f"cannot create the streams ({reason}). "
                    "Check its permissions and storage limits, --retention-bytes and --nats-replicas."
                )
            raise StartupError(f"The NATS server at {redact(settings.nats_url or '')} {problem}") from None


def _is_temporary(error: Exception) -> bool:
    return not isinstance(error, APIError) or error.code == 503 or error.err_code == NO_PEERS


def _with_flags(
    config: api.StreamConfig, default: api.StreamConfig, settings: Settings, scale: float | None
) -> api.StreamConfig:
    if scale is not None:
        config = config.evolve(max_bytes=max(int((default.max_bytes or 0) * scale), MIB))
    if settings.retention_seconds is not None and default.max_age:
        age = float(settings.retention_seconds)
        config = config.evolve(max_age=age, duplicate_window=min(age, DUPLICATE_WINDOW))
    if settings.nats_replicas is not None:
        config = config.evolve(num_replicas=settings.nats_replicas)
    return config
