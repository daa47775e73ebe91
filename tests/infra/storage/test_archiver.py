import asyncio

import pytest

from tests.support.archive import archived_text, entered, limit, messages_in, text_rows
from tests.support.messages import ROUTE
from tests.support.servers import Broker, eventually, own_bus
from tokenbus.infra.bus import TEXT, BusError
from tokenbus.infra.bus.archive import erase_from, find_shelved, shelve
from tokenbus.infra.bus.streams import CHECKPOINTS, ONGOING, RESULTS
from tokenbus.infra.settings import Settings
from tokenbus.infra.storage import archiver as module
from tokenbus.infra.storage import look_after_storage
from tokenbus.infra.storage.archiver import Archiver
from tokenbus.infra.tasks import end
from tokenbus.schemas.archive import ArchiveEntry, Part, Transcript
from tokenbus.schemas.codec import encode
from tokenbus.schemas.ids import new_request_id

pytestmark = pytest.mark.anyio

TEXT_OF_ALL = "abcdefghijkl"


@pytest.fixture(autouse=True)
def short_transcripts(monkeypatch):
    monkeypatch.setattr(module, "MAX_UNSAVED_ROWS", 3)


async def say(bus, record, start, end):
    for offset in range(start, end):
        await bus.send(
            text_rows(offset, {record.rid: TEXT_OF_ALL[offset]}, last=offset == len(TEXT_OF_ALL) - 1)
        )


async def is_whole_among_the_results(bus, record):
    shelved = await find_shelved(bus, record.rid)
    return shelved.shelf is RESULTS and await archived_text(bus, record.rid) == TEXT_OF_ALL


async def test_a_successor_goes_on_from_the_last_checkpoint(bus):
    record, first = await entered(bus), Archiver(bus)
    await say(bus, record, 0, 5)
    await first.checkpoint([record.rid])
    await bus.link.js.purge_stream(bus.streams.stream(TEXT))
    await say(bus, record, 5, 7)
    await first.catch_up()  # It dies with these rows in memory.
    await say(bus, record, 7, 12)
    await Archiver(bus).round()
    assert await is_whole_among_the_results(bus, record)
    assert await messages_in(bus, ONGOING, CHECKPOINTS) == 0


async def test_two_archivers_at_once_lose_nothing_and_leave_nothing(bus):
    records, both = [await entered(bus) for _ in range(4)], (Archiver(bus), Archiver(bus))
    for turn, start in enumerate(range(0, 12, 2)):
        for record in records:
            await say(bus, record, start, start + 2)
        await both[turn % 2].checkpoint([records[turn % 4].rid])
        await asyncio.gather(*(one.round() for one in both))
    assert all([await is_whole_among_the_results(bus, record) for record in records])
    assert await messages_in(bus, ONGOING, CHECKPOINTS) == 0 and not any(one.ongoing for one in both)


async def test_storage_work_ends_although_its_cancellation_meets_a_failure(bus, broker, monkeypatch):
    """As when a worker wakes from a freeze: its reads time out, and it hears that it has been replaced."""
    shelving = asyncio.Event()

    async def time_out_as_cancelled(*_):
        if shelving.is_set():
            return
        shelving.set()
        try:
            await asyncio.Future()
        finally:
            raise BusError("the broker does not answer")

    monkeypatch.setattr(Archiver, "_shelve", time_out_as_cancelled)
    await say(bus, await entered(bus), 0, 12)
    work = asyncio.create_task(look_after_storage(Settings(nats_url=broker, model=bus.streams.model)))
    await shelving.wait()
    await asyncio.wait_for(end([work]), 30)
    assert work.cancelled()


async def test_full_shelves_cost_a_request_no_token(bus):
    record, archiver = await entered(bus), Archiver(bus)
    for shelf in (CHECKPOINTS, RESULTS):
        await limit(bus, shelf, max_bytes=64)
    for start in (0, 6):
        await say(bus, record, start, start + 6)
        await archiver.round()
    assert (await find_shelved(bus, record.rid)).shelf is ONGOING
    await limit(bus, RESULTS, max_bytes=2**20)
    await archiver.round()
    assert await is_whole_among_the_results(bus, record)


async def test_strays_are_erased_even_behind_a_request_that_runs_on(bus):
    lasting, released, archiver = await entered(bus), await entered(bus), Archiver(bus)
    for record in (lasting, released):
        await say(bus, record, 0, 2)
    await archiver.checkpoint([lasting.rid, released.rid])
    await say(bus, released, 2, 12)
    await erase_from(bus, ONGOING, released.rid, [ArchiveEntry])  # by a peer, which then died
    half = encode(Part(whole="name", count=2, data=b"of an entry"))
    await bus.link.js.publish(bus.streams.subject(ONGOING, new_request_id()), half)
    await shelve(bus, CHECKPOINTS, Transcript(rid=new_request_id(), route=ROUTE, end=1, rows=[]))
    for _ in range(2):
        await archiver.round()
    assert (await messages_in(bus, ONGOING), await messages_in(bus, CHECKPOINTS)) == (1, 1)
    assert await archived_text(bus, lasting.rid) == "ab"


async def test_entries_are_found_at_positions_that_a_power_cut_has_freed():
    with Broker() as broker:
        async with own_bus(broker.url) as bus:
            archiver, _ = Archiver(bus), await entered(bus)
            await archiver.round()
            await bus.link.js.delete_stream(bus.streams.stream(ONGOING))
            broker.kill()
            await eventually(lambda: not bus.connected)
            broker.start()
            records = [await entered(bus) for _ in range(2)]
            await archiver.catch_up()
            assert {record.rid for record in records} <= archiver.ongoing.keys()
