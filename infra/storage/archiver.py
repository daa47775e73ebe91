"""Copies the rows of the archive's ongoing requests from the text log, and shelves each request as it ends.

Rows are read as they come, but stored only when there are many or the log is moving on. A successor reads
the log again from each request's last transcript.
"""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass, field

from msgspec.structs import replace
from nats.js import api

from tokenbus.infra.bus import TEXT, Bus
from tokenbus.infra.bus.archive import (
    SUFFIXES,
    all_of,
    erase_from,
    find_record,
    find_shelved,
    first_of,
    note_saved,
    rows_in_log,
    shelve,
)
from tokenbus.infra.bus.outbox import ShelfFullError
from tokenbus.infra.bus.reads import Stored, first_after, latest, share_of_limit, stream_info
from tokenbus.infra.bus.streams import CHECKPOINTS, LABELS, ONGOING, RESPONSES, RESULTS, TRANSCRIPTS, Stream
from tokenbus.infra.tasks import TaskGroup
from tokenbus.schemas.archive import (
    CHECKPOINT_SHARE,
    ArchiveEntry,
    EraseReq,
    ErasureNote,
    TextRow,
    Transcript,
)
from tokenbus.schemas.conversations import ResponseInput
from tokenbus.schemas.ids import REQUEST_ID_LENGTH, request_id_of
from tokenbus.schemas.records import RequestRecord

logger = logging.getLogger(__name__)

ROUND = 0.25
MAX_UNSAVED_ROWS = 1024
READ_AT_ONCE, SHELVED_AT_ONCE = 128, 32
SETTLE_SECONDS = 1.0
"""An ended request is shelved after this long, by when its gateway has stored its last record."""
LABEL_INTERVAL = 5.0
"""Seconds between two copies of a request's labels, so that they cannot keep a small log turning."""
FULL_WAIT = 30.0
MAX_HELD_ROWS = 2**20
"""The rows, of all requests, that may wait in memory for room among the checkpoints."""


@dataclass(eq=False)
class Ongoing:
    entry: ArchiveEntry
    read_to: int
    """The position in the text log up to which its rows have been read."""
    unfinished: set[str]
    """Its samples without a finish. A failure ends all of them."""
    labels_after: int
    """Its labels lie after this position of their log."""
    unsaved: list[TextRow] = field(default_factory=list)
    save_at: float = 0.0
    """No save is tried before then, since the last one found no room."""
    ended_at: float | None = None
    shelve_at: float = 0.0
    """It is not shelved before then, since its shelf had no room or its client may come back."""

    def note(self, row: TextRow) -> None:
        if row.extras is not None and (finish := row.extras.finish) is not None:
            if finish.failure is not None and row.sample in self.unfinished:
                self.unfinished.clear()
            self.unfinished.discard(row.sample)


class Archiver:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.ongoing: dict[str, Ongoing] = {}
        self.to_erase: dict[str, RequestRecord] = {}
        """The requests that have an `EraseReq`."""
        self.erased: set[str] = set()
        """Those that have an `ErasureNote`."""
        self._turn = asyncio.Lock()
        self._entries_read = self._reconnects = 0
        self._saved_at = -1
        self._swept: dict[Stream, tuple[int, int]] = {}
        """For a shelf, the position up to which it has no strays, and where it ended at the last look."""
        self._saved_time = self._labelled_time = time.monotonic()

    async def round(self) -> None:
        async with self._turn:
            await self._read_entries()
            await self._save_due(await self._read_log())
            await self._shelve_ended(time.monotonic())
            if time.monotonic() - self._labelled_time > LABEL_INTERVAL:
                self._labelled_time = time.monotonic()
                await self._renew_labels()
                await self._erase_strays()

    async def catch_up(self) -> None:
        """Read all entries and rows that are stored by now."""
        async with self._turn:
            await self._read_entries()
            if self.ongoing:
                await self._read_log()

    async def checkpoint(self, request_ids: Iterable[str]) -> None:
        """Store these requests' rows now, so that the text log may lose them. Raises ShelfFullError."""
        await self.catch_up()
        async with self._turn:
            for one in filter(None, map(self.ongoing.get, request_ids)):
                await self._save(one)

    async def forget(self, request_id: str) -> None:
        """Erase all that the archive has of a request."""
        async with self._turn:
            self.ongoing.pop(request_id, None)
            for shelf in (ONGOING, CHECKPOINTS, RESULTS, TRANSCRIPTS):
                kinds = [kind for kind in shelf.carries if kind not in (EraseReq, ErasureNote)]
                await erase_from(self._bus, shelf, request_id, kinds)

    async def _read_entries(self) -> None:
        bus = self._bus
        last, reconnects = (await stream_info(bus, ONGOING)).state.last_seq, bus.link.nc.stats["reconnects"]
        if last < self._entries_read or reconnects != self._reconnects:
            # A broker that has lost messages gives out their positions again, perhaps at once.
            self._entries_read, self._swept, self._reconnects = 0, {}, reconnects
        while (start := self._entries_read) < last:
            # One at a time, a busy broker's answers would come more slowly than new entries.
            window = range(start, min(start + READ_AT_ONCE, last))
            found = [
                *filter(None, await asyncio.gather(*(first_after(bus, ONGOING, after) for after in window)))
            ]
            keys = {stored.subject.rpartition(".")[2] for stored in found}
            for outcome in await asyncio.gather(*map(self._read_key, keys), return_exceptions=True):
                if outcome is not None:  # raised only now, so that no reading goes on outside the turn
                    raise outcome
            self._entries_read = min(max((stored.position for stored in found), default=last), last)

    async def _read_key(self, key: str) -> None:
        if key.endswith(SUFFIXES[EraseReq]):
            if order := await first_of(self._bus, ONGOING, request_id_of(key), EraseReq):
                self.to_erase[order.rid] = order.record
        elif key.endswith(SUFFIXES[ErasureNote]):
            self.erased.add(request_id_of(key))
        elif key not in self.ongoing and (entry := await first_of(self._bus, ONGOING, key, ArchiveEntry)):
            await self._take(entry)

    async def _take(self, entry: ArchiveEntry) -> None:
        record = entry.record
        if await find_shelved(self._bus, entry.rid, (RESULTS, TRANSCRIPTS)):
            await self._release(entry.rid)
            return
        samples = {rid[REQUEST_ID_LENGTH:] for rid in record.sample_ids()}
        one = Ongoing(entry, max(record.first_position - 1, 0), samples, record.log_ends.get(LABELS.name, 0))
        async for transcript in all_of(self._bus, CHECKPOINTS, entry.rid, Transcript):
            one.read_to = max(one.read_to, transcript.end)
            for row in transcript.rows:
                one.note(row)
        self.ongoing[entry.rid] = one

    async def _read_log(self) -> api.StreamInfo:
        log = await stream_info(self._bus, TEXT)
        last = log.state.last_seq
        read_to = {rid: one.read_to for rid, one in self.ongoing.items() if one.unfinished}
        async with aclosing(rows_in_log(self._bus, read_to, last)) as rows:
            async for request_id, row in rows:
                one = self.ongoing[request_id]
                if len(one.unsaved) >= MAX_UNSAVED_ROWS and row.position > one.read_to:
                    await self._save_if_room(one)
                one.note(row)
                one.unsaved.append(row)
                one.read_to = row.position
        for request_id in read_to:
            self.ongoing[request_id].read_to = last
        return log

    async def _save_due(self, log: api.StreamInfo) -> None:
        """Store every request's rows well before the log can discard them, for their size or their age."""
        last, now = log.state.last_seq, time.monotonic()
        aged = 0 < (log.config.max_age or 0) * CHECKPOINT_SHARE < now - self._saved_time
        if aged or self._saved_at < 0 or share_of_limit(log, abs(last - self._saved_at)) > CHECKPOINT_SHARE:
            await asyncio.gather(*(self._save_if_room(one) for one in self.ongoing.values() if one.unsaved))
            await note_saved(self._bus, last)
            self._saved_at, self._saved_time = last, now

    async def _save(self, one: Ongoing) -> None:
        if one.unsaved:
            await shelve(self._bus, CHECKPOINTS, _transcript(one))
            one.unsaved = []

    async def _save_if_room(self, one: Ongoing) -> None:
        """Without room, its rows wait in memory, and until it ends its readers depend on the log again."""
        if time.monotonic() < one.save_at:
            return
        try:
            await self._save(one)
        except ShelfFullError as error:
            self._bus.counters["errors"] += 1
            logger.error("request %s has no checkpoint: %s", one.entry.rid, error)
            one.save_at = time.monotonic() + FULL_WAIT
            if sum(len(other.unsaved) for other in self.ongoing.values()) > MAX_HELD_ROWS:
                one.unsaved = []

    async def _shelve_ended(self, now: float) -> None:
        due = []
        for one in self.ongoing.values():
            if not one.unfinished:
                one.ended_at = one.ended_at or now
                if max(one.ended_at + SETTLE_SECONDS, one.shelve_at) <= now:
                    due.append(one)
        for start in range(0, len(due), SHELVED_AT_ONCE):
            if time.monotonic() - now > ROUND:  # The log must be read again first.
                break
            async with TaskGroup() as tasks:
                for one in due[start : start + SHELVED_AT_ONCE]:
                    tasks.create_task(self._shelve(one))

    async def _shelve(self, one: Ongoing) -> None:
        """The entry is stored last, so a request that has one on its last shelf is whole there."""
        bus, entry = self._bus, one.entry
        if await first_after(bus, ONGOING, 0, entry.rid) is None:  # It is purged, erased or shelved.
            await self._release(entry.rid)
            del self.ongoing[entry.rid]
            return
        shelf = RESULTS if entry.record.lifetime == "background" else TRANSCRIPTS
        record = await find_record(bus, entry.rid) or entry.record
        now = time.monotonic()
        if _awaits_client(record) and (waited := now - (one.ended_at or now)) < record.grace:
            await self._save_if_room(one)
            one.shelve_at = now + min(waited, record.grace - waited)  # A reader may settle it meanwhile.
            return
        given = await first_of(bus, CHECKPOINTS, entry.rid, ResponseInput) or await latest(
            bus, RESPONSES, entry.rid
        )
        try:
            async for transcript in all_of(bus, CHECKPOINTS, entry.rid, Transcript):
                await shelve(bus, shelf, transcript)
            if one.unsaved:
                await shelve(bus, shelf, _transcript(one))
            if isinstance(given, ResponseInput):
                await shelve(bus, shelf, given)
            await shelve(bus, shelf, replace(entry, record=record, labels=[]))
        except ShelfFullError as error:
            logger.warning("request %s stays among the checkpoints for now: %s", entry.rid, error)
            await self._save_if_room(one)
            one.shelve_at = time.monotonic() + FULL_WAIT
        else:
            await self._release(entry.rid)
            del self.ongoing[entry.rid]

    async def _release(self, request_id: str) -> None:
        await erase_from(self._bus, ONGOING, request_id, [ArchiveEntry])
        await erase_from(self._bus, CHECKPOINTS, request_id, CHECKPOINTS.carries)

    async def _renew_labels(self) -> None:
        """Log again the labels that their log may have discarded, so that callers' names still abort."""
        if labelled := [one for one in self.ongoing.values() if one.entry.labels and one.unfinished]:
            log = (await stream_info(self._bus, LABELS)).state
            for one in labelled:
                if one.labels_after + 1 < log.first_seq:
                    one.labels_after = log.last_seq
                    for label in one.entry.labels:
                        await self._bus.outbox.room()
                        self._bus.post(label)

    async def _erase_strays(self) -> None:
        """These shelves never expire. A crash can leave half an entry there, or checkpoints without one.

        Each message is looked at once, a turn after it was stored. An entry is whole by then.
        """
        bus, deadline = self._bus, time.monotonic() + ROUND
        for shelf in (ONGOING, CHECKPOINTS):
            after, due = self._swept.get(shelf, (0, 0))
            while after < due and time.monotonic() < deadline:  # The log must be read again soon.
                if (stored := await first_after(bus, shelf, after)) is None or stored.position > due:
                    break
                if await self._is_stray(stored):
                    await bus.link.erase_subject(bus.streams.stream(shelf), stored.subject)
                after = stored.position
            self._swept[shelf] = after, (await stream_info(bus, shelf)).state.last_seq

    async def _is_stray(self, stored: Stored) -> bool:
        is_order = stored.subject.endswith((SUFFIXES[EraseReq], SUFFIXES[ErasureNote]))
        if is_order or (request_id := _request_of(stored)) in self.ongoing:
            return False
        return await first_of(self._bus, ONGOING, request_id, ArchiveEntry) is None


def _awaits_client(record: RequestRecord) -> bool:
    """Whether an ended request's client has yet to read its end. TRANSCRIPTS could drop it in seconds."""
    outcome = record.outcome
    return record.lifetime == "resumable" and (
        outcome is None or (outcome.kind == "completed" and outcome.unread)
    )


def _request_of(stored: Stored) -> str:
    return request_id_of(stored.subject.rpartition(".")[2])


def _transcript(one: Ongoing) -> Transcript:
    return Transcript(rid=one.entry.rid, route=one.entry.route, end=one.read_to, rows=one.unsaved)
