"""Keeps a partition's latest snapshot, of any size, whoever else writes one at the same time.

A snapshot is a run of chunks on the partition's subject. A writer that has stored all of its chunks
deletes what lies before the first of them, so a whole one is always there, and leftovers do not last.

A state holds text of its live samples, and a deleted snapshot's bytes stay in the broker's file. So snapshots
are sealed, under a key that is replaced and erased every few seconds.
"""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
from nats.js import api

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.keyring import Key
from tokenbus.infra.bus.link import Link
from tokenbus.infra.bus.reads import fail_fast, first_after
from tokenbus.infra.bus.streams import SAMPLED, SNAPSHOTS, TOKENS, Log, Stream
from tokenbus.schemas.base import FORMAT_VERSION
from tokenbus.schemas.codec import UNREADABLE
from tokenbus.schemas.status import Stage

CHUNK_BYTES = 2**17
"""Rows share the connection, and wait behind one chunk at most."""
FRAME_BYTES = 160
KEY_SECONDS = 10.0
POLL_INTERVAL = 0.2

INPUTS: dict[Stage, Log] = {"output-processor": SAMPLED, "detokenizer": TOKENS}


class Snapshot(NamedTuple):
    position: int
    """The last input that the state reflects. All outputs up to that input are stored."""
    state: bytes
    layout: str = ""
    """A digest of the types that the state is made of. Empty if the state cannot be read."""


class _Chunk(msgspec.Struct):
    version: int
    snapshot: str
    position: int
    index: int
    count: int
    data: bytes
    layout: str = ""
    key: str = ""


class Snapshots:
    def __init__(self, link: Link, stage: Stage, partition: int) -> None:
        self._link = link
        self._stream = link.streams.stream(SNAPSHOTS)
        self._name = f"{stage}-{partition}"
        self._subject = link.streams.subject(SNAPSHOTS, self._name)
        self._key: tuple[str, Key] | None = None
        self._key_time = -math.inf
        self._saves = 0
        """How many snapshots the key has sealed."""

    @property
    def is_due(self) -> bool:
        """Whether the key is old, and can open earlier snapshots than the latest."""
        return self._saves > 1 and time.monotonic() - self._key_time > KEY_SECONDS

    def retire_key(self) -> None:
        self._key_time = -math.inf

    async def save(self, snapshot: Snapshot) -> None:
        """Another writer may erase this one's key at any moment, and then the snapshot is stored again."""
        while not await self._try_to_save(snapshot):
            self.retire_key()

    async def _try_to_save(self, snapshot: Snapshot) -> bool:
        link, name = self._link, secrets.token_hex(8)
        if self._key is None or time.monotonic() - self._key_time > KEY_SECONDS:
            self._key = await link.retry(partial(link.keyring.make, self._name))
            self._key_time, self._saves = time.monotonic(), 0
        key_name, key = self._key
        sealed = key.seal(snapshot.state)
        size = min(link.max_payload - FRAME_BYTES, CHUNK_BYTES)
        starts = range(0, len(sealed), size)
        positions = []
        for index, start in enumerate(starts):
            data = sealed[start : start + size]
            chunk = _Chunk(
                FORMAT_VERSION, name, snapshot.position, index, len(starts), data, snapshot.layout, key_name
            )
            publish = partial(link.js.publish, self._subject, msgspec.msgpack.encode(chunk))
            positions.append((await link.retry(publish)).seq)
        if not await link.keyring.read(self._name, key_name):
            return False
        if positions[0] > 1:  # the broker takes 1 to mean everything
            await link.retry(partial(link.js.purge_stream, self._stream, positions[0], self._subject))
        if not self._saves:
            await link.retry(partial(self._erase_keys_before, key_name))
            # A later snapshot may be under one of those keys, and be about to replace this one.
            last = await link.retry(self._last_chunk)
            if last and not await link.keyring.read(self._name, last.key):
                return False
        self._saves += 1
        return True

    async def load(self) -> Snapshot | None:
        """Its owner may replace a snapshot, and erase its key, between the reading of the two."""
        tried = None
        while found := await self._whole():
            for last, sealed in found:
                state = (await self._link.keyring.read(self._name, last.key)).open(sealed)
                if state is not None:
                    return Snapshot(last.position, state, last.layout)
            if (best := found[0][0]).snapshot == tried:
                return Snapshot(best.position, b"")
            tried = best.snapshot
        return None

    async def _whole(self) -> list[tuple[_Chunk, bytes]]:
        """The last chunk and the data of each whole snapshot. The one that has come furthest is first."""
        runs: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
        found, after = [], 0
        while stored := await self._link.retry(
            partial(self._link.next_of, self._stream, self._subject, after)
        ):
            after = stored.seq or 0
            if (chunk := self._chunk_in(stored)) is None:
                continue
            run = runs[chunk.snapshot]
            run[chunk.index] = chunk.data
            if len(run) == chunk.count:
                found.append((chunk, b"".join(run[index] for index in sorted(run))))
        return sorted(found, key=lambda whole: whole[0].position)[::-1]

    async def _erase_keys_before(self, own: str) -> None:
        names = [name async for _, name in self._link.keyring.stored(self._name)]
        for name in names[: names.index(own) if own in names else 0]:
            await self._link.keyring.erase(self._name, name)

    async def position(self) -> int:
        """The latest snapshot's position, or 0, without reading all of its state."""
        chunk = await self._last_chunk()
        return chunk.position if chunk else 0

    async def _last_chunk(self) -> _Chunk | None:
        stored = await self._link.last_of(self._stream, self._subject)
        return self._chunk_in(stored) if stored else None

    def _chunk_in(self, stored: api.RawStreamMsg) -> _Chunk | None:
        with suppress(*UNREADABLE):
            chunk = msgspec.msgpack.decode(stored.data or b"", type=_Chunk)
            if chunk.version == FORMAT_VERSION and 0 <= chunk.index < chunk.count:
                return chunk
        self._link.count_garbage("no chunk of a snapshot of this version")
        return None


async def has_handled(bus: Bus, log: Stream, position: int) -> bool:
    """Whether the stage that reads a log has stored its output and its state up to there. Raises BusError."""
    stage, read = next((stage, read) for stage, read in INPUTS.items() if read is log)
    for partition in range(bus.streams.partitions):
        saved = await fail_fast(bus, Snapshots(bus.link, stage, partition).position)
        if (unread := await first_after(bus, read, saved, partition)) and unread.position <= position:
            return False
    return True


async def wait_until_handled(bus: Bus, log: Stream, position: int | None = None) -> None:
    """By default, up to where the log ends now. Raises BusError."""
    position = await bus.end_of(log) if position is None else position
    while not await has_handled(bus, log, position):  # noqa: ASYNC110 (the broker has no event for it)
        await asyncio.sleep(POLL_INTERVAL)
