"""Takes prompts and outputs off the broker's disk: a private request's by its key, and any other's on demand.

An ordinary request lies in the clear, and its rows share their messages with its neighbours'. Each message
that names it is overwritten whole, but only once the output stages are past it and the neighbours' rows are
in the archive. They lose their evidence of those steps, and none of their tokens.
"""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS, Bus, notices
from tokenbus.infra.bus.archive import SUFFIXES, enter, erase_from, find_record, shelve
from tokenbus.infra.bus.keyring import REQUEST_KEYS
from tokenbus.infra.bus.link import reference_in
from tokenbus.infra.bus.notices import HeardLeases
from tokenbus.infra.bus.reads import (
    Stored,
    fail_fast,
    first_after,
    position_at,
    read_up_to,
    stream_info,
)
from tokenbus.infra.bus.snapshots import wait_until_handled
from tokenbus.infra.bus.streams import OBJECTS, ONGOING, PROMPTS, QUEUES, RECORDS, RESPONSES, TURNS, Stream
from tokenbus.infra.storage.archiver import Archiver
from tokenbus.schemas.archive import EraseReq
from tokenbus.schemas.conversations import ResponseDeletion, result_key
from tokenbus.schemas.ids import key_name_of, request_id_of
from tokenbus.schemas.outputs import BatchStrOutput
from tokenbus.schemas.records import Outcome, RequestRecord
from tokenbus.schemas.sealed import ERASED, without_content

logger = logging.getLogger(__name__)

KEY_ROUNDS = 30
"""A key is erased after this many seconds in which nobody wanted any of its requests. That is longer than a
gateway may be silent, and leaves half a minute to read a finished reply again."""

SHARED = (SAMPLED, TOKENS, TEXT, TURNS, OBJECTS)
"""The streams whose subjects do not say which requests a message is about."""
SETTLE_SECONDS = 1.0
"""How long the stages get to write their last about a request, before each search for it."""
ARRIVAL_SLACK = 60.0
"""A search starts this many seconds before the request's arrival, since clocks may differ."""
QUIET_MESSAGES = 20_000
"""A search ends this many messages after its requests' end and last mention. Repeats come well within it."""
READERS_TIMEOUT = 10.0
ERASE_SHARE = 0.5
"""The most of its time that a log spends on being synced for erasures. It takes no rows meanwhile."""


async def ask_to_erase(bus: Bus, record: RequestRecord) -> None:
    """Have a request ended and erased. Once this returns, that will happen. Raises BusError."""
    order = EraseReq(rid=record.rid, route=record.route)
    await fail_fast(bus, lambda: shelve(bus, ONGOING, order))


async def is_erased(bus: Bus, request_id: str) -> bool:
    """After `ask_to_erase`."""
    return await first_after(bus, ONGOING, 0, request_id + SUFFIXES[EraseReq]) is None


async def erase_unaided(bus: Bus) -> None:
    """Carry out what was asked, on a bus that has no workers. It waits for ever if that needs any."""
    archiver = Archiver(bus)
    await archiver.catch_up()
    await Erasures(bus, archiver, HeardLeases()).round()


class KeySweeper:
    """Erases the keys of private requests that have ended. A round counts only if the broker answers."""

    def __init__(self, bus: Bus, archiver: Archiver, leases: HeardLeases) -> None:
        self._keyring, self._bus, self._archiver, self._leases = bus.link.keyring, bus, archiver, leases
        self._unwanted: Counter[str] = Counter()
        """For how many rounds each key has been unwanted."""
        self._read_to = self._rounds = 0

    async def round(self) -> None:
        if not self._bus.connected:
            return
        if (rounds := self._rounds + 1) % KEY_ROUNDS == 0:
            self._read_to = 0  # After a power cut, the broker gives out positions again.
        async for position, name in self._keyring.stored(REQUEST_KEYS, self._read_to):
            self._unwanted.setdefault(name, 0)
            self._read_to = position
        self._rounds = rounds
        if not self._unwanted:
            return
        await self._archiver.catch_up()
        wanted = {*map(key_name_of, (*self._archiver.ongoing, *self._leases.wanted()))}
        for name in list(self._unwanted):
            self._unwanted[name] = 0 if name in wanted else self._unwanted[name] + 1
            if self._unwanted[name] >= KEY_ROUNDS:
                await self._keyring.erase(REQUEST_KEYS, name)
                del self._unwanted[name]


@dataclass
class _Search:
    """The requests that are being erased together, and how far each shared stream has been searched."""

    records: dict[str, RequestRecord]
    searched: dict[Stream, int] = field(default_factory=dict)

    @property
    def pattern(self) -> re.Pattern[bytes]:
        return re.compile("|".join(self.records).encode())

    @property
    def arrival(self) -> float:
        return min(one.received_time + one.clock_offset for one in self.records.values())

    @property
    def end(self) -> float:
        outcomes = [one.outcome for one in self.records.values()]
        return max(outcome.finished_time if outcome else float("inf") for outcome in outcomes)


class Erasures:
    """Carries out each `EraseReq`."""

    def __init__(self, bus: Bus, archiver: Archiver, leases: HeardLeases) -> None:
        self._bus, self._archiver, self._leases = bus, archiver, leases
        self._erased: dict[str, RequestRecord | None] = {}
        """Requests that a gateway may still have open, and whose record or result it may yet store."""

    async def round(self) -> None:
        bus, asked = self._bus, self._archiver.to_erase
        found = {rid: await find_record(bus, rid) for rid in asked - self._erased.keys()}
        if records := {rid: record for rid, record in found.items() if record is not None}:
            search = _Search(records)
            await self._withdraw(search)
            while await self._erase_shared(search):
                pass
            for record in records.values():
                await self._erase_own(record)
        self._erased |= found
        for request_id in self._erased.keys() - self._leases.wanted():
            if erased := self._erased[request_id]:
                await self._erase_own(erased)
            await erase_from(bus, ONGOING, request_id, [EraseReq])
            asked.discard(request_id)
            del self._erased[request_id]

    async def _withdraw(self, search: _Search) -> None:
        """Abort what has not ended, and erase what is still queued. An executor would log its prompt."""
        bus, records = self._bus, search.records.values()
        for record in records:
            if record.outcome is None:
                await bus.send(record.abort())
        if any(one.outcome is None or one.outcome.kind != "completed" for one in records):
            for queue in QUEUES:
                after = await position_at(bus, queue, search.arrival - ARRIVAL_SLACK)
                last = (await stream_info(bus, queue)).state.last_seq
                while after < last and (stored := await first_after(bus, queue, after)):
                    after = stored.position
                    if await self._mentions(search.pattern, stored):
                        await self._erase(queue, stored)

    async def _erase_shared(self, search: _Search) -> bool:
        """Returns whether it found anything. The stages may then be writing still."""
        await asyncio.sleep(SETTLE_SECONDS)
        found = False
        for stream in SHARED:
            mentions, neighbours = await self._find(search, stream)
            if mentions and stream in (SAMPLED, TOKENS):
                await wait_until_handled(self._bus, stream, mentions[-1].position)
            if mentions and stream is TEXT:
                await self._secure(neighbours, mentions[-1].position)
            for stored in mentions:
                await self._erase(stream, stored)
                found = True
        return found

    async def _find(self, search: _Search, stream: Stream) -> tuple[list[Stored], set[str]]:
        """The messages that mention the requests, and who else has text in those."""
        bus, pattern, end, quiet = self._bus, search.pattern, search.end, 0
        if (after := search.searched.get(stream)) is None:
            after = await position_at(bus, stream, search.arrival - ARRIVAL_SLACK)
        last = (await stream_info(bus, stream)).state.last_seq
        mentions, neighbours = [], set[str]()
        async with aclosing(read_up_to(bus, stream, after, last)) as messages:
            async for stored in messages:
                quiet += stored.time > end
                if await self._mentions(pattern, stored):
                    quiet = 0
                    mentions.append(stored if reference_in(stored.payload) else stored._replace(payload=b""))
                    if stream is TEXT and isinstance(
                        batch := await bus.link.unpack(stored.payload, TEXT.carries), BatchStrOutput
                    ):
                        neighbours.update(map(request_id_of, batch.rids))
                elif quiet > QUIET_MESSAGES:
                    break
                await asyncio.sleep(0)  # Live rows share the loop.
        search.searched[stream] = last
        return mentions, neighbours - search.records.keys()

    async def _mentions(self, pattern: re.Pattern[bytes], stored: Stored) -> bool:
        return pattern.search(await self._bus.link.resolve(stored.payload)) is not None

    async def _secure(self, neighbours: Collection[str], position: int) -> None:
        """Archive the neighbours' rows, and let the gateways' readers get past that position of the log."""
        for request_id in neighbours:
            if (record := await find_record(self._bus, request_id)) and not record.erased:
                await enter(self._bus, record)
        await self._archiver.checkpoint(neighbours)
        await asyncio.sleep(notices.INTERVAL)  # for leases that include every reader which began before
        with suppress(TimeoutError):  # A reader that meets a gap turns to the archive.
            async with asyncio.timeout(READERS_TIMEOUT):
                while self._leases.is_reading(TEXT, position):  # noqa: ASYNC110 (leases come on a timer)
                    await asyncio.sleep(notices.INTERVAL / 4)

    async def _erase(self, stream: Stream, stored: Stored) -> None:
        link, name, began = self._bus.link, self._bus.streams.stream(stream), time.monotonic()
        if stream is OBJECTS:  # Only an object's first chunk need name the request.
            await link.erase_subject(name, stored.subject)
        else:
            await link.erase_object(stored.payload)
            await link.eraser.erase(name, stored.position)
        await asyncio.sleep((time.monotonic() - began) * (1 / ERASE_SHARE - 1))

    async def _erase_own(self, record: RequestRecord) -> None:
        """Erase what lies under the request's own keys. A record of its times and counts stays."""
        bus, rid = self._bus, record.rid
        record = await find_record(bus, rid) or record
        await self._archiver.forget(rid)
        kept = {RESPONSES: 0, RECORDS: 0}
        if await first_after(bus, RESPONSES, 0, rid):
            kept[RESPONSES] = await bus.send(ResponseDeletion(rid=rid, route=record.route))
        outcome = record.outcome or Outcome(kind="aborted", failure=ERASED, finished_time=time.time())
        kept[RECORDS] = await bus.send(without_content(replace(record, outcome=outcome)))
        for log, key in ((PROMPTS, rid), (RESPONSES, rid), (RESPONSES, result_key(rid)), (RECORDS, rid)):
            after = 0
            while stored := await first_after(bus, log, after, key):
                if (after := stored.position) != kept.get(log):
                    await self._erase(log, stored)
