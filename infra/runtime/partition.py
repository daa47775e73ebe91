"""Runs an output stage's logic on one partition: from its snapshot on, and snapshotting as it goes.

A snapshot is stored only after all outputs up to its position. So a new owner repeats about a second
of rows, however long the streams are, and readers drop what it repeats.

A snapshot is only a cache of the log. If its state has other types than ours, as after an upgrade, the state
is rebuilt from the log, and nothing is published until the snapshot's position.
"""

import asyncio
import hashlib
import itertools
import logging
import math
import random
import time
from contextlib import aclosing
from functools import cache, partial
from typing import Any, ClassVar, Protocol

import msgspec

from tokenbus.infra.bus import CONTROL, Bus, Cursor
from tokenbus.infra.bus.snapshots import INPUTS, Snapshot, Snapshots
from tokenbus.infra.runtime.leases import LEASE
from tokenbus.schemas.base import Failure, Message
from tokenbus.schemas.control import Claim
from tokenbus.schemas.status import Stage

logger = logging.getLogger(__name__)

SNAPSHOT_INTERVAL = 1.0
SNAPSHOT_SHARE = 0.02
"""The most of its time that a partition spends on encoding snapshots."""
CHECK_EVERY = 5
"""After so many turns, an owner makes sure that a stale one has not replaced its snapshot."""
UNSAVED = -1
DISCARDED = Failure(
    message="The log discarded part of this stream before it was read.", status=500, code="log_truncated"
)


class Logic(Protocol):
    STATE: ClassVar[type[msgspec.Struct]]
    """What `snapshot` encodes."""

    def handle(self, message: Any, position: int, stored: float, /) -> list[Message]: ...
    def fail_all(self, failure: Failure, /) -> list[Message]: ...
    def snapshot(self) -> bytes: ...
    def restore(self, data: bytes, /) -> None: ...
    def __len__(self) -> int: ...


@cache
def layout_of(state: type[msgspec.Struct]) -> str:
    return hashlib.sha256(msgspec.json.encode(msgspec.json.schema(state))).hexdigest()[:12]


class Partition:
    def __init__(self, bus: Bus, stage: Stage, number: int, logic: Logic) -> None:
        self.logic = logic
        self._bus = bus
        self._log = INPUTS[stage]
        self._number = number
        self._snapshots = Snapshots(bus.link, stage, number)
        self._cursor: Cursor | None = None
        self._changes = self._saved = self._rebuilding_to = 0
        self._saved_position = self._handled_to = 0
        self._awake_by = math.inf
        """If `keep_snapshots` has not had its turn by then, the process was frozen."""
        self._was_frozen = False
        self._encoding_time = 0.0
        self._latest_rows: list[asyncio.Future[int]] = []

    @property
    def position(self) -> int:
        return 0 if self._cursor is None else self._cursor.position

    @property
    def handled(self) -> int:
        return self._changes

    async def read(self) -> None:
        cursor = self._cursor = await self._bus.follow(self._log, self._number, after=0)
        # An owner that was away must not fail samples that another has carried on. What that one has
        # handled may have been discarded or erased since.
        cursor.before_reading = partial(self._restore, cursor)
        async with aclosing(aiter(cursor)) as messages:
            async for position, message in messages:
                if self._was_frozen or time.monotonic() > self._awake_by:
                    self._was_frozen, self._awake_by = False, math.inf
                    cursor.position = position - 1  # A snapshot may be taken meanwhile, without this message.
                    if await self._restore(cursor) >= position:
                        continue
                    cursor.position = position
                self._handled_to = position
                if cursor.truncated:
                    self._fail_live_samples(cursor)
                if isinstance(message, Claim) and not all(map(self._is_own, message.rids)):
                    # No abort could reach its samples, so they would live for ever.
                    self._bus.link.count_garbage("a claim in another partition's log")
                    continue
                self._changes += 1
                try:
                    outputs = self.logic.handle(message, position, cursor.stored_time)
                    if position > self._rebuilding_to:
                        self._publish(outputs)
                except Exception:
                    self._bus.counters["errors"] += 1
                    logger.exception("failed on position %d of the %s log", position, self._log.name)
                await self._bus.outbox.room()

    async def keep_snapshots(self) -> None:
        await asyncio.sleep(random.random() * SNAPSHOT_INTERVAL)  # so that partitions take turns
        for turn in itertools.count(1):
            wait = max(SNAPSHOT_INTERVAL, self._encoding_time / SNAPSHOT_SHARE)
            self._was_frozen |= time.monotonic() > self._awake_by
            awake_by = self._awake_by = time.monotonic() + wait + LEASE
            await asyncio.sleep(wait)
            if time.monotonic() > awake_by:  # It was frozen, and a peer's snapshot is newer.
                continue
            if (
                turn % CHECK_EVERY == 0
                and await self._bus.link.retry(self._snapshots.position) < self._saved_position
            ):
                self._saved = UNSAVED
            await self.save()

    async def save(self) -> None:
        """Store a snapshot, unless nothing has changed since the last."""
        if self._cursor is not None and self._cursor.truncated:
            self._fail_live_samples(self._cursor)
        # A sample may be silent for long. Its snapshot must keep ahead of what the log discards meanwhile.
        moved = len(self.logic) and self.position != self._saved_position
        # An erasure waits for a snapshot past the last message, even if that message was skipped.
        skipped = self._cursor is not None and self._cursor.last_message > self._saved_position
        changes = self._changes
        if (
            changes != self._saved or moved or skipped or self._snapshots.is_due
        ) and self.position >= self._rebuilding_to:
            began = time.thread_time()
            snapshot = Snapshot(self.position, self.logic.snapshot(), layout_of(self.logic.STATE))
            self._encoding_time = time.thread_time() - began
            await self._bus.outbox.flush()
            await self._snapshots.save(snapshot)
            self._saved, self._saved_position = changes, snapshot.position

    async def hand_over(self) -> None:
        """Store a last snapshot, and leave no key to any earlier one."""
        self._snapshots.retire_key()
        await self.save()

    def _is_own(self, rid: str) -> bool:
        return self._bus.streams.partition_of(rid) == self._number

    async def _restore(self, cursor: Cursor) -> int:
        """Go on from the stored snapshot, if that is ahead. Returns its position then, and otherwise 0."""
        snapshot = await self._snapshots.load()
        if snapshot is None or snapshot.position <= max(self._handled_to, self._saved_position):
            return 0
        if snapshot.layout != layout_of(self.logic.STATE):
            logger.info("rebuilding partition %d from its log: its snapshot cannot be read", self._number)
            self._rebuilding_to = min(snapshot.position, await self._bus.end_of(self._log))
            return 0
        try:
            self.logic.restore(snapshot.state)
        except Exception:
            self._bus.counters["errors"] += 1
            logger.exception("cannot use the snapshot of partition %d; reading its log", self._number)
            return 0
        cursor.position, self._saved_position = max(cursor.position, snapshot.position), snapshot.position
        self._saved = UNSAVED  # Saving erases the last owner's key, which opens its earlier snapshots too.
        return snapshot.position

    def _fail_live_samples(self, cursor: Cursor) -> None:
        """Any live sample may have lost its finish. One that lost its beginning fails on its next row."""
        cursor.truncated = False
        if count := len(self.logic):
            self._bus.counters["errors"] += 1
            logger.error(
                "the %s log discarded unread messages, so %d samples fail. Raise --retention-bytes.",
                self._log.name,
                count,
            )
            self._changes += 1
            self._publish(self.logic.fail_all(DISCARDED))

    def _publish(self, outputs: list[Message]) -> None:
        for output in outputs:
            if not isinstance(output, CONTROL.carries):
                self._latest_rows = self._bus.post(output) or self._latest_rows
        # An executor gives up its job on a StopReq, so the finish must be stored first.
        for output in outputs:
            if isinstance(output, CONTROL.carries):
                self._bus.outbox.put(self._bus.streams.subject(CONTROL), output, after=self._latest_rows)
