"""Keeps a partition's latest snapshot, of any size, whoever else writes one at the same time.

A snapshot is a run of chunks on the partition's subject. A writer that has stored all of its chunks
deletes what lies before the first of them, so a whole one is always there, and leftovers do not last.
"""

import secrets
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
from nats.js import api

from tokenbus.infra.bus.link import Link
from tokenbus.infra.bus.streams import SNAPSHOTS
from tokenbus.schemas.base import FORMAT_VERSION
from tokenbus.schemas.codec import UNREADABLE
from tokenbus.schemas.status import Stage

CHUNK_BYTES = 2**17
"""Rows share the connection, and wait behind one chunk at most."""
FRAME_BYTES = 128


class Snapshot(NamedTuple):
    position: int
    """The last input that the state reflects. All outputs up to that input are stored."""
    state: bytes
    layout: str = ""
    """A digest of the types that the state is made of."""


class _Chunk(msgspec.Struct):
    version: int
    snapshot: str
    position: int
    index: int
    count: int
    data: bytes
    layout: str = ""


class Snapshots:
    def __init__(self, link: Link, stage: Stage, partition: int) -> None:
        self._link = link
        self._stream = link.streams.stream(SNAPSHOTS)
        self._subject = link.streams.subject(SNAPSHOTS, f"{stage}-{partition}")

    async def save(self, snapshot: Snapshot) -> None:
        link, name = self._link, secrets.token_hex(8)
        size = min(link.max_payload - FRAME_BYTES, CHUNK_BYTES)
        starts = range(0, max(len(snapshot.state), 1), size)
        positions = []
        for index, start in enumerate(starts):
            data = snapshot.state[start : start + size]
            chunk = msgspec.msgpack.encode(
                _Chunk(FORMAT_VERSION, name, snapshot.position, index, len(starts), data, snapshot.layout)
            )
            positions.append((await link.retry(partial(link.js.publish, self._subject, chunk))).seq)
        if positions[0] > 1:  # the broker takes 1 to mean everything
            await link.retry(partial(link.js.purge_stream, self._stream, positions[0], self._subject))

    async def load(self) -> Snapshot | None:
        runs: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
        best, after = None, 0
        while stored := await self._link.retry(
            partial(self._link.next_of, self._stream, self._subject, after)
        ):
            after = stored.seq or 0
            if (chunk := self._chunk_in(stored)) is None:
                continue
            run = runs[chunk.snapshot]
            run[chunk.index] = chunk.data
            if len(run) == chunk.count and (best is None or chunk.position >= best.position):
                best = Snapshot(chunk.position, b"".join(run[index] for index in sorted(run)), chunk.layout)
        return best

    async def position(self) -> int:
        """The latest snapshot's position, or 0, without reading all of its state."""
        stored = await self._link.last_of(self._stream, self._subject)
        chunk = stored and self._chunk_in(stored)
        return chunk.position if chunk else 0

    def _chunk_in(self, stored: api.RawStreamMsg) -> _Chunk | None:
        with suppress(*UNREADABLE):
            chunk = msgspec.msgpack.decode(stored.data or b"", type=_Chunk)
            if chunk.version == FORMAT_VERSION and 0 <= chunk.index < chunk.count:
                return chunk
        self._link.count_garbage("no chunk of a snapshot of this version")
        return None
