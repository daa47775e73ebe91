"""The archive keeps a request under keys of its own, so that it can go on however far the logs have moved.

An `ArchiveEntry` in ONGOING puts a request in the archiver's care. Until it ends, its rows are copied from
the text log to CHECKPOINTS. Then all of it moves to RESULTS if it is background work, and to TRANSCRIPTS
if not. Its output is thus its transcripts, followed by whatever the text log has after the last of them.

As with `reads`, someone is waiting for each read, so it raises BusError when the broker is away.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from time import monotonic
from typing import NamedTuple, TypeVar

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.reads import fail_fast, first_after, latest, message_at, read_up_to
from tokenbus.infra.bus.streams import CHECKPOINTS, ONGOING, PAUSE, RECORDS, RESULTS, TEXT, TRANSCRIPTS, Shelf
from tokenbus.schemas.archive import ArchiveEntry, EraseReq, ErasureNote, Part, TextRow, Transcript
from tokenbus.schemas.base import BaseReq, Message
from tokenbus.schemas.conversations import ResponseInput
from tokenbus.schemas.ids import REQUEST_ID_LENGTH
from tokenbus.schemas.outputs import BatchStrOutput
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import GenerateReqInput, TokenizerVerdict

M = TypeVar("M", bound=BaseReq)

SUFFIXES: dict[type[Message], str] = {
    ArchiveEntry: "",
    EraseReq: "-erase",
    ErasureNote: "-erased",
    GenerateReqInput: "-request",
    ResponseInput: "-input",
    Transcript: "-rows",
}
"""What follows the request's id in the key of each kind of message."""
MAX_SCAN_SLICE = 0.002


class Shelved(NamedTuple):
    entry: ArchiveEntry
    shelf: Shelf

    @property
    def has_ended(self) -> bool:
        return self.shelf is not ONGOING

    @property
    def contents(self) -> Shelf:
        """Where the request's other messages are."""
        return self.shelf if self.has_ended else CHECKPOINTS


def shelve(
    bus: Bus, shelf: Shelf, message: BaseReq, after: Sequence[asyncio.Future[int]] = ()
) -> asyncio.Future[int]:
    """The future may raise ShelfFullError."""
    return bus.outbox.put(bus.streams.subject(shelf, message.rid + SUFFIXES[type(message)]), message, after)


async def erase_from(bus: Bus, shelf: Shelf, request_id: str, kinds: Sequence[type[Message]]) -> None:
    for kind in kinds:
        subject = bus.streams.subject(shelf, request_id + SUFFIXES[kind])
        await bus.link.erase_subject(bus.streams.stream(shelf), subject)


async def saved_up_to(bus: Bus) -> int | None:
    """The position in the text log before which the archiver needs nothing. None until it has said."""
    stored = await fail_fast(bus, lambda: bus.link.last_of(bus.streams.stream(PAUSE), bus.streams.archived))
    return int(stored.data) if stored and stored.data and stored.data.isdigit() else None


async def note_saved(bus: Bus, position: int) -> None:
    await fail_fast(bus, lambda: bus.link.js.publish(bus.streams.archived, b"%d" % position))


async def all_of(bus: Bus, shelf: Shelf, request_id: str, kind: type[M]) -> AsyncGenerator[M, None]:
    """A request's messages of one kind, in order."""
    parts: defaultdict[str, list[bytes]] = defaultdict(list)
    after = 0
    while stored := await first_after(bus, shelf, after, request_id + SUFFIXES[kind]):
        after, message = stored.position, await bus.link.unpack(stored.payload, (kind, Part))
        if isinstance(message, Part):
            parts[message.whole].append(message.data)
            if len(parts[message.whole]) == message.count:
                message = await bus.link.unpack(b"".join(parts.pop(message.whole)), (kind,))
        if isinstance(message, kind) and message.rid == request_id:
            yield message


async def first_of(bus: Bus, shelf: Shelf, request_id: str, kind: type[M]) -> M | None:
    async with aclosing(all_of(bus, shelf, request_id, kind)) as messages:
        return await anext(messages, None)


async def find_shelved(
    bus: Bus, request_id: str, shelves: Sequence[Shelf] = (ONGOING, RESULTS, TRANSCRIPTS)
) -> Shelved | None:
    """The shelves are searched in the order in which a request moves, so one that moves is not missed."""
    for shelf in shelves:
        if (entry := await first_of(bus, shelf, request_id, ArchiveEntry)) is not None:
            return Shelved(entry, shelf)
    return None


async def find_record(bus: Bus, request_id: str) -> RequestRecord | None:
    record = await latest(bus, RECORDS, request_id)
    if isinstance(record, RequestRecord) and record.rid == request_id:
        return record
    shelved = await find_shelved(bus, request_id)
    return shelved.entry.record if shelved else None


async def find_verdict(bus: Bus, record: RequestRecord) -> TokenizerVerdict | None:
    verdict = await message_at(bus, TEXT, record.verdict_position) if record.verdict_position else None
    if isinstance(verdict, TokenizerVerdict) and verdict.rid == record.rid:
        return verdict
    shelved = await find_shelved(bus, record.rid)
    return shelved.entry.verdict if shelved else None


async def find_input(bus: Bus, request_id: str) -> ResponseInput | None:
    for shelf in (CHECKPOINTS, RESULTS, TRANSCRIPTS):
        if (given := await first_of(bus, shelf, request_id, ResponseInput)) is not None:
            return given
    return None


async def enter(bus: Bus, record: RequestRecord) -> None:
    """Put a request in the archive on its gateway's behalf, unless it is there. Raises ShelfFullError."""
    if await find_shelved(bus, record.rid) is None:
        verdict = await find_verdict(bus, record)
        await shelve(
            bus, ONGOING, ArchiveEntry(rid=record.rid, route=record.route, record=record, verdict=verdict)
        )


async def transcripts(bus: Bus, shelved: Shelved) -> AsyncGenerator[Transcript, None]:
    """Rows may repeat. If the request moves meanwhile, some may be missing, and their offsets show that."""
    request_id, end = shelved.entry.rid, -1
    reading: Shelved | None = shelved
    while reading is not None:
        async with aclosing(all_of(bus, reading.contents, request_id, Transcript)) as stored:
            async for transcript in stored:
                if transcript.end > end:
                    end = transcript.end
                    yield transcript
        moved = None if reading.has_ended else await find_shelved(bus, request_id)
        reading = moved if moved and moved.has_ended else None


async def rows_in_log(
    bus: Bus, read_to: Mapping[str, int], last: int
) -> AsyncGenerator[tuple[str, TextRow], None]:
    """Each request's rows after its own position in the text log, with its id, in one scan up to `last`."""
    turn_ends = 0.0
    async with aclosing(read_up_to(bus, TEXT, min(read_to.values(), default=last), last)) as messages:
        async for position, time, _, payload in messages:
            if isinstance(batch := await bus.link.unpack(payload, TEXT.carries), BatchStrOutput):
                for index, rid in enumerate(batch.rids):
                    if read_to.get(request_id := rid[:REQUEST_ID_LENGTH], position) < position:
                        yield request_id, _row_of(batch, index, position, time)
            if (
                monotonic() > turn_ends
            ):  # Live rows share the loop, but a turn for each message would starve this.
                await asyncio.sleep(0)
                turn_ends = monotonic() + MAX_SCAN_SLICE


def _row_of(batch: BatchStrOutput, index: int, position: int, time: float) -> TextRow:
    return TextRow(
        position,
        time,
        batch.rids[index][REQUEST_ID_LENGTH:],
        batch.attempts[index],
        batch.offsets[index],
        batch.token_ids[index],
        batch.texts[index],
        batch.reasonings[index],
        batch.reasoning_tokens[index],
        batch.extras[index],
    )
