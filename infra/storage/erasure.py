"""Takes prompts and outputs off the broker's disk: a private request's by its key, and any other's on demand.

An ordinary request lies in the clear, and its rows share their messages with its neighbours'. Each message
that names it is overwritten whole, but only once the output stages are past it and the neighbours' rows are
in the archive. They lose their evidence of those steps, and none of their tokens.

A process that was frozen meanwhile writes what it had when it wakes, so the search goes on for a while.
"""

import asyncio
import logging
import math
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace
from nats.js.errors import APIError

from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS, Bus, BusError, notices
from tokenbus.infra.bus.archive import SUFFIXES, enter, erase_from, find_record, shelve
from tokenbus.infra.bus.keyring import REQUEST_KEYS
from tokenbus.infra.bus.link import reference_in
from tokenbus.infra.bus.notices import HeardLeases
from tokenbus.infra.bus.outbox import ShelfFullError
from tokenbus.infra.bus.reads import (
    Stored,
    fail_fast,
    first_after,
    last_position,
    message_at,
    position_at,
    read_up_to,
    stream_info,
)
from tokenbus.infra.bus.snapshots import has_handled, wait_until_handled
from tokenbus.infra.bus.streams import (
    OBJECTS,
    ONGOING,
    PROMPTS,
    QUEUES,
    RECORDS,
    RESPONSES,
    TURNS,
    Log,
    Stream,
)
from tokenbus.infra.storage.archiver import Archiver
from tokenbus.schemas.archive import EraseReq, ErasureNote
from tokenbus.schemas.base import BaseReq
from tokenbus.schemas.codec import encode
from tokenbus.schemas.conversations import ResponseDeletion, result_key
from tokenbus.schemas.ids import key_name_of, new_key_name, new_private_id, request_id_of
from tokenbus.schemas.outputs import BatchStrOutput
from tokenbus.schemas.records import Outcome, RequestRecord
from tokenbus.schemas.sealed import ERASED, Sealed, without_content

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
LOG_SLACK = 2.0
"""The same for the stages' logs, once the tokenizer's verdict has set the arrival on the broker's clock."""
QUIET_MESSAGES = 20_000
"""A first search ends this many messages after its requests' end and last mention. Repeats come sooner."""
READERS_TIMEOUT = 10.0
RECHECK_SECONDS, RECHECKS = 10.0, 4
"""An erased request is searched for again at this interval, so many times after any gateway has named it."""
ERASE_SHARE = 0.5
"""The most of its time that a log spends on being synced for erasures. It takes no rows meanwhile."""


async def ask_to_erase(bus: Bus, record: RequestRecord) -> None:
    """Have a request ended and erased. Once this returns, that will happen. Raises BusError."""
    order = EraseReq(rid=record.rid, route=record.route, record=without_content(record))
    try:
        await fail_fast(bus, lambda: shelve(bus, ONGOING, order))
    except ShelfFullError as error:
        raise BusError(str(error)) from None


async def is_erased(bus: Bus, request_id: str) -> bool:
    """After `ask_to_erase`."""
    return await first_after(bus, ONGOING, 0, request_id + SUFFIXES[EraseReq]) is None


class NeedsStagesError(Exception):
    """The output stages have yet to read some of the request's messages."""


async def erase_unaided(bus: Bus) -> None:
    """Carry out what was asked, on a bus that has no workers. Raises NeedsStagesError."""

    async def require_handled(bus: Bus, log: Stream, position: int) -> None:
        if not await has_handled(bus, log, position):
            raise NeedsStagesError

    archiver = Archiver(bus)
    await archiver.catch_up()
    erasures = Erasures(bus, archiver, HeardLeases(), require_handled)
    await erasures.begin()
    await erasures.round()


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
        # One that has ended may stay among the ongoing for hours, if its last shelf is full.
        live = [rid for rid, one in self._archiver.ongoing.items() if one.unfinished]
        wanted = {*map(key_name_of, (*live, *self._leases.wanted()))}
        for name in list(self._unwanted):
            self._unwanted[name] = 0 if name in wanted else self._unwanted[name] + 1
            if self._unwanted[name] >= KEY_ROUNDS:
                await self._keyring.erase(REQUEST_KEYS, name)
                del self._unwanted[name]


@dataclass
class _Search:
    """The requests that are being erased together, and how far each stream has been searched."""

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

    def __init__(
        self,
        bus: Bus,
        archiver: Archiver,
        leases: HeardLeases,
        until_handled: Callable[[Bus, Stream, int], Awaitable[None]] = wait_until_handled,
    ) -> None:
        self._bus, self._archiver, self._leases, self._until_handled = bus, archiver, leases, until_handled
        self._erased = _Search({})
        """The requests that have an `ErasureNote`."""
        self._rechecks: Counter[str] = Counter()
        self._rechecked = time.monotonic()
        self._begun: set[str] = set()

    async def begin(self) -> None:
        """Erase what needs no stage's help. While a `round` waits, retention could drop it unerased."""
        orders = self._archiver.to_erase
        self._begun &= orders.keys()
        for rid, given in list(orders.items()):
            if rid not in self._begun:
                if (record := await find_record(self._bus, rid) or given).outcome is None:
                    await self._bus.send(record.abort())
                await self._erase_own(record)
                self._begun.add(rid)

    async def round(self) -> None:
        archiver = self._archiver
        # A successor does not know how far the search for a noted request had come.
        if asked := archiver.to_erase.keys() | (archiver.erased - self._erased.records.keys()):
            await self._erase_asked(asked)
        if self._erased.records and time.monotonic() - self._rechecked > RECHECK_SECONDS:
            await self._recheck()

    async def _erase_asked(self, asked: set[str]) -> None:
        bus, archiver = self._bus, self._archiver
        found = {rid: await find_record(bus, rid) or archiver.to_erase.get(rid) for rid in asked}
        search = _Search({rid: record for rid, record in found.items() if record})
        if search.records:
            await self._erase_all(search)
            if not self._erased.records:
                self._erased, self._rechecked = _Search({}, search.searched), time.monotonic()
        for rid in asked:
            if record := search.records.get(rid):
                if rid not in archiver.erased:
                    await shelve(bus, ONGOING, ErasureNote(rid=rid, route=record.route))
                self._erased.records[rid] = await find_record(bus, rid) or record
                self._rechecks[rid] = 0
            else:
                await self._let_go(rid)
            await erase_from(bus, ONGOING, rid, [EraseReq])
            archiver.to_erase.pop(rid, None)

    async def _recheck(self) -> None:
        await self._erase_all(self._erased)
        self._rechecked, wanted = time.monotonic(), self._leases.wanted()
        for rid in list(self._erased.records):
            self._rechecks[rid] = 0 if rid in wanted else self._rechecks[rid] + 1
            if self._rechecks[rid] >= RECHECKS:
                await self._let_go(rid)

    async def _let_go(self, request_id: str) -> None:
        await erase_from(self._bus, ONGOING, request_id, [ErasureNote])
        self._archiver.erased.discard(request_id)
        self._erased.records.pop(request_id, None)
        del self._rechecks[request_id]

    async def _erase_all(self, search: _Search) -> None:
        await self._withdraw(search)
        while await self._erase_shared(search):
            pass
        for record in search.records.values():
            await self._erase_own(record)

    async def _withdraw(self, search: _Search) -> None:
        """Abort what has not ended, and erase what is still queued. An executor would log its prompt."""
        bus, records = self._bus, search.records.values()
        for record in records:
            if record.outcome is None:
                await bus.send(record.abort())
        # A completed request has left the queues, but a frozen tokenizer may have put its jobs back.
        is_queued = any(
            one.outcome is None or one.outcome.kind != "completed" or one.rid in self._archiver.erased
            for one in records
        )
        for queue in QUEUES:
            last = (await stream_info(bus, queue)).state.last_seq
            after = await self._start_of(search, queue) if is_queued or search is self._erased else last
            while after < last and (stored := await first_after(bus, queue, after)):
                after = stored.position
                if await self._mentions(search.pattern, stored):
                    await self._keep_subqueue_in_sight(queue, stored)
                    await self._erase(queue, stored)
            search.searched[queue] = last

    async def _keep_subqueue_in_sight(self, queue: Stream, erased: Stored) -> None:
        """If a subject's last message is deleted out of turn, nats-server 2.9.10 can skip one that waits.

        So a message follows it that nobody has a key for, and that workers drop without a word.
        """
        bus, key = self._bus, erased.subject.rpartition(".")[2]
        first = await first_after(bus, queue, 0, key)
        if (
            first
            and first.position < erased.position
            and not await first_after(bus, queue, erased.position, key)
        ):
            blank = Sealed(rid=new_private_id(new_key_name()), route="none", data=b"")
            with suppress(APIError):  # The queue is full, so it is far from its last message.
                await bus.link.js.publish(erased.subject, encode(blank))

    async def _start_of(self, search: _Search, stream: Stream) -> int:
        if stream in search.searched:
            return search.searched[stream]
        is_timed = stream in (SAMPLED, TOKENS, TEXT) and all(
            one.tokenized_time for one in search.records.values()
        )
        return await position_at(
            self._bus, stream, search.arrival - (LOG_SLACK if is_timed else ARRIVAL_SLACK)
        )

    async def _erase_shared(self, search: _Search) -> bool:
        """Returns whether it found anything. The stages may then be writing still."""
        await asyncio.sleep(SETTLE_SECONDS)
        found = False
        for stream in SHARED:
            last = (await stream_info(self._bus, stream)).state.last_seq
            mentions, neighbours = await self._find(search, stream, last)
            if mentions and stream in (SAMPLED, TOKENS):
                await self._until_handled(self._bus, stream, mentions[-1].position)
            if mentions and stream is TEXT:
                await self._secure(neighbours, mentions[-1].position)
            for stored in mentions:
                await self._erase(stream, stored)
                found = True
            search.searched[stream] = last
        return found

    async def _find(self, search: _Search, stream: Stream, last: int) -> tuple[list[Stored], set[str]]:
        """The messages that mention the requests, and who else has text in those."""
        bus, pattern, end, quiet = self._bus, search.pattern, search.end, 0
        after = await self._start_of(search, stream)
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
                elif quiet > QUIET_MESSAGES and stream not in search.searched:
                    break
                await asyncio.sleep(0)  # Live rows share the loop.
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
        # The new record comes first, since the archive may have the only other.
        outcome = record.outcome or Outcome(kind="aborted", failure=ERASED, finished_time=time.time())
        kept = {
            (RECORDS, rid): await self._end_with(RECORDS, without_content(replace(record, outcome=outcome)))
        }
        await self._archiver.forget(rid)
        if await first_after(bus, RESPONSES, 0, rid):
            kept[RESPONSES, rid] = await self._end_with(
                RESPONSES, ResponseDeletion(rid=rid, route=record.route)
            )
        for log, key in ((PROMPTS, rid), (RESPONSES, rid), (RESPONSES, result_key(rid)), (RECORDS, rid)):
            # What is later than the kept message may be the one that another archiver keeps.
            after, before = 0, kept.get((log, key), math.inf)
            while (stored := await first_after(bus, log, after, key)) and stored.position < before:
                after = stored.position
                await self._erase(log, stored)

    async def _end_with(self, log: Log, message: BaseReq) -> int:
        """Store a message unless it is the last under its request's key already. Returns its position."""
        position = await last_position(self._bus, log, message.rid)
        if position and await message_at(self._bus, log, position) == message:
            return position
        return await self._bus.send(message)
