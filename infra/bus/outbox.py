"""Publishes messages so that each is stored once, and in order within its subject.

A subject has one publish in flight, which is retried under the same Nats-Msg-Id until the broker has
stored it. Batches that queue up behind it are merged, so a slow broker gets fewer, larger messages.
"""

import asyncio
import itertools
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nats.js.errors import APIError

from tokenbus.infra.bus.link import Link
from tokenbus.infra.bus.streams import Shelf
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.archive import Part
from tokenbus.schemas.base import BaseBatchReq, Message
from tokenbus.schemas.codec import encode

MAX_PENDING = 1024
MAX_MERGED_ROWS = 4096
PUBLISH_TIMEOUT = 1.0
MAX_IN_FLIGHT = 128
"""Publishes in flight for each stream. Thousands could all time out on a busy host, and at every retry."""
PART_FRAME_BYTES = 128
OVER_LIMIT = "maximum bytes exceeded"


class ShelfFullError(Exception):
    """A full queue soon has room again, and is waited for. A full shelf may have none for hours."""

    def __init__(self, shelf: Shelf) -> None:
        super().__init__(f"the {shelf.name} stream is full. Raise --retention-bytes")


class _Entry(NamedTuple):
    message: Message
    stored: asyncio.Future[int]
    after: Sequence[asyncio.Future[int]]


@dataclass
class _Lane:
    waiting: deque[_Entry] = field(default_factory=deque)
    since: float = field(default_factory=time.monotonic)
    task: asyncio.Task[None] | None = None
    settled: int = 0
    """How many entries have left `waiting`."""


class Outbox:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._lanes: dict[tuple[str, bool], _Lane] = {}
        self._withdrawn: set[asyncio.Future[int]] = set()
        self._in_flight: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(MAX_IN_FLIGHT))
        self._id_prefix = secrets.token_hex(8)
        self._ids = itertools.count()
        self._pending = 0
        self._freed = asyncio.Event()
        self._turn = asyncio.Lock()

    def __len__(self) -> int:
        return self._pending

    @property
    def full(self) -> bool:
        return self._pending >= MAX_PENDING

    @property
    def stuck_for(self) -> float:
        """For how many seconds the oldest publish in flight has been tried."""
        now = time.monotonic()
        return max((now - lane.since for lane in self._lanes.values()), default=0.0)

    async def room(self) -> None:
        """Wait until the outbox is not full. A loop around `put` must call this: `put` never refuses.

        Callers get the room in turn, or one partition's backlog would keep another's rows out for good.
        """
        if self.full:
            async with self._turn:
                while self.full:
                    self._freed.clear()
                    await self._freed.wait()

    def put(
        self,
        subject: str,
        message: Message,
        after: Sequence[asyncio.Future[int]] = (),
        *,
        aside: bool = False,
    ) -> asyncio.Future[int]:
        """Queue a message, to go out once `after` are stored.

        The future gives its position once it is stored. Cancelling that withdraws nothing. Messages that
        go `aside` keep their order only among themselves, so that a large one holds up no small one.
        """
        lane = self._lanes.get((subject, aside))
        if lane is None:
            lane = self._lanes[subject, aside] = _Lane()
            lane.task = asyncio.create_task(self._drain(subject, aside, lane))
        stored: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        lane.waiting.append(_Entry(message, stored, after))
        self._pending += 1
        return stored

    def withdraw(self, stored: asyncio.Future[int]) -> None:
        """Skip a message that is no batch, unless it is on its way. Its position is then 0."""
        if not stored.done():
            self._withdrawn.add(stored)
            stored.add_done_callback(self._withdrawn.discard)

    async def flush(self) -> None:
        """Wait until all that has been put so far is stored, also what its sender has stopped waiting for."""
        for lane, last in [(lane, lane.settled + len(lane.waiting)) for lane in self._lanes.values()]:
            while lane.settled < last:
                self._freed.clear()
                await self._freed.wait()

    def close(self) -> None:
        for lane in self._lanes.values():
            if lane.task is not None:
                cancel(lane.task)
            for entry in lane.waiting:
                entry.stored.cancel()
            lane.settled += len(lane.waiting)
        self._freed.set()

    async def _drain(self, subject: str, aside: bool, lane: _Lane) -> None:
        in_flight = self._in_flight[subject.rpartition(".")[0]]
        while lane.waiting:
            lane.since = time.monotonic()
            if after := lane.waiting[0].after:
                await asyncio.wait(after)
            outcome: int | Exception
            async with in_flight:
                message, count = _merge_front(lane)
                try:
                    is_wanted = lane.waiting[0].stored not in self._withdrawn
                    outcome = await self._publish(subject, message) if is_wanted else 0
                except Exception as error:
                    outcome = error
            for _ in range(count):
                stored = lane.waiting.popleft().stored
                if stored.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    stored.set_exception(outcome)
                else:
                    stored.set_result(outcome)
            lane.settled += count
            self._pending -= count
            self._freed.set()
        del self._lanes[subject, aside]

    async def _publish(self, subject: str, message: Message) -> int:
        link = self._link
        payload = await link.pack(message)
        if len(payload) > link.max_payload:
            if isinstance(message, BaseBatchReq) and len(message) > 1:
                half = len(message) // 2
                await self._publish(subject, message.select(range(half)))
                return await self._publish(subject, message.select(range(half, len(message))))
            if shelf := link.streams.shelf_of(subject):
                return await self._store_in_parts(shelf, subject, payload)
            payload = await link.spill(payload)
        return await self._store(subject, payload)

    async def _store(self, subject: str, payload: bytes) -> int:
        link, headers = self._link, {"Nats-Msg-Id": f"{self._id_prefix}-{next(self._ids)}"}

        async def attempt() -> int:
            try:
                return (await link.js.publish(subject, payload, PUBLISH_TIMEOUT, headers=headers)).seq
            except APIError as error:
                if error.description == OVER_LIMIT and (shelf := link.streams.shelf_of(subject)):
                    raise ShelfFullError(shelf) from None
                raise

        position = await link.retry(attempt)
        link.counters["published"] += 1
        return position

    async def _store_in_parts(self, shelf: Shelf, subject: str, payload: bytes) -> int:
        """The Object Store might discard an object long before the shelf would."""
        link = self._link
        info = await link.retry(lambda: link.js.stream_info(link.streams.stream(shelf)))
        if 0 < (info.config.max_bytes or 0) < len(payload) + (0 if shelf.discards else info.state.bytes):
            raise ShelfFullError(shelf)
        size, whole, position = link.max_payload - PART_FRAME_BYTES, secrets.token_hex(8), 0
        starts = range(0, len(payload), size)
        for start in starts:
            part = Part(whole=whole, count=len(starts), data=payload[start : start + size])
            position = await self._store(subject, encode(part))
        return position


def _merge_front(lane: _Lane) -> tuple[Message, int]:
    """The next message to publish, and how many of those waiting it stands for."""
    first = lane.waiting[0].message
    if len(lane.waiting) == 1 or not isinstance(first, BaseBatchReq):
        return first, 1
    batches: list[BaseBatchReq] = []
    rows = 0
    for message, _, after in lane.waiting:
        if not isinstance(message, type(first)) or rows >= MAX_MERGED_ROWS or (after and batches):
            break
        batches.append(message)
        rows += len(message)
    return type(first).concat(batches), len(batches)
