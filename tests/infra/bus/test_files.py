"""The store of files: results count once whoever wrote them, and what is due is erased."""

import pytest
from msgspec.structs import replace

from tokenbus.gateway.api.batches.housekeeping import ORPHAN_SWEEPS, Sweeper, check_room, keep_seconds
from tokenbus.gateway.api.batches.results import Results
from tokenbus.infra.bus.files import PIECE_BYTES, FileGoneError, FileStore, StoreFullError
from tokenbus.infra.bus.streams import FILES, MIB
from tokenbus.infra.diagnostics.purge import UnfinishedError, purge_running, purge_stopped
from tokenbus.infra.settings import Settings
from tokenbus.schemas.batches import BATCH_PREFIX, FILE_PREFIX, BatchRecord, FileRecord, TokenCounts, new_id

pytestmark = pytest.mark.anyio

FOR_EVER = 10**10


@pytest.fixture
def store(bus):
    return FileStore(bus, patient=True)


def new_batch(input_file=""):
    return BatchRecord(
        id=new_id(BATCH_PREFIX),
        tenant="",
        created_at=0,
        keep_seconds=FOR_EVER,
        input_file=input_file,
        output_file=new_id(FILE_PREFIX),
        error_file=new_id(FILE_PREFIX),
        endpoint=None,
        models=["m"],
        completion_window="24h",
        expires_at=FOR_EVER,
    )


async def put_file(store, data, tenant="", created_at=FOR_EVER):
    name = new_id(FILE_PREFIX)
    end = await store.append(name, await store.create_key(name), data)
    fields = {"tenant": tenant, "created_at": created_at, "size": len(data), "end": end}
    await store.put(file := FileRecord(id=name, keep_seconds=60, filename="f", purpose="batch", **fields))
    return file


async def contents(store, file):
    return b"".join([piece async for piece in store.read(file)])


async def write(results, *lines, failed=False):
    async def has_room():
        pass

    for number, text in lines:
        results.add(number, text + b"\n", TokenCounts(output=0 if failed else 1), failed=failed)
    await results.flush(has_room)


async def test_a_line_counts_once_though_two_gateways_ran_it(store):
    batch, large = new_batch(), b"x" * 3 * PIECE_BYTES
    frozen, heir = Results(store, batch), Results(store, batch)
    await write(frozen, (1, b"one"), (2, large))
    await write(heir, (2, b"two again"), (3, b"three"))
    await write(frozen, (3, b"three failed"), (4, b"four failed"), failed=True)
    await write(heir, (4, b"four failed again"), failed=True)
    results = await Results.stored(store, batch)
    output, errors = results.files(batch)
    await write(frozen, (5, b"too late"))
    assert await contents(store, output) == b"one\n" + large + b"\nthree\n"
    assert await contents(store, errors) == b"four failed\n"
    counted = results.counted(batch)
    assert (counted.completed, counted.failed, counted.tokens.output) == (3, 1, 3)


async def test_a_write_that_was_cut_short_is_no_result_and_a_damaged_file_is_never_read_short(store, bus):
    batch = new_batch()
    await write(Results(store, batch), (1, b"x" * 2 * PIECE_BYTES))
    (output,) = (await Results.stored(store, batch)).files(batch)
    await bus.link.js.delete_msg(bus.streams.stream(FILES), output.end)
    assert 1 not in (await Results.stored(store, batch)).done
    with pytest.raises(FileGoneError):
        await contents(store, output)


async def test_the_sweep_erases_what_has_expired_or_has_no_record_but_nothing_that_a_batch_needs(store):
    fresh, _, needed = [await put_file(store, b"data", created_at=at) for at in (FOR_EVER, 0, 0)]
    await store.put(batch := new_batch(needed.id))
    await store.put(replace(new_batch(), ended_at=1, keep_seconds=60))
    await write(Results(store, batch), (1, b"one"))
    await store.create_key(abandoned := new_id(FILE_PREFIX))
    sweeper = Sweeper(store, Settings())
    await sweeper.sweep()
    assert {one.id for one in await store.records()} == {fresh.id, needed.id, batch.id}
    assert await store.key(abandoned)
    for _ in range(ORPHAN_SWEEPS):
        await sweeper.sweep()
    assert (await store.contents())[1].keys() == {fresh.id, needed.id, batch.output_file}


async def test_only_a_retention_that_was_chosen_limits_files(store):
    assert await keep_seconds(store, Settings()) == 30 * 86400
    assert await keep_seconds(store, Settings(retention_seconds=600)) == 600


async def test_one_key_cannot_take_the_room_of_another(store, bus):
    await bus.link.js.update_stream((await store.info(FILES)).config.evolve(max_bytes=MIB))
    await put_file(store, bytes(MIB * 7 // 10), "heavy")
    await check_room(store, "heavy", keys=1)
    await check_room(store, "light", keys=2, coming=MIB // 10)
    with pytest.raises(StoreFullError):
        await check_room(store, "heavy", keys=2)
    with pytest.raises(StoreFullError):
        await put_file(store, bytes(MIB // 2))


async def test_a_purge_erases_files_but_a_running_batch_only_by_force(store, bus):
    await store.put(new_batch((await put_file(store, b"data")).id))
    with pytest.raises(UnfinishedError):
        await purge_stopped(bus, force=False)
    with pytest.raises(UnfinishedError):
        await purge_running(bus, 0, force=False)
    assert len(await store.records()) == 2
    await purge_stopped(bus, force=True)
    assert await store.records() == [] and await store.contents() == (set(), {})
