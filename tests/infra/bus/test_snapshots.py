import asyncio
import os

import pytest

from tests.support.servers import Broker, own_bus
from tokenbus.infra.bus.reads import first_after
from tokenbus.infra.bus.snapshots import Snapshot, Snapshots
from tokenbus.infra.bus.streams import SNAPSHOTS

pytestmark = pytest.mark.anyio


async def stored_bytes(bus):
    return (await bus.link.js.stream_info(bus.streams.stream(SNAPSHOTS))).state.bytes


async def test_a_snapshot_may_be_any_size_and_replaces_the_one_before():
    with Broker("max_payload: 16KB") as broker:
        async with own_bus(broker.url) as bus:
            mine, other = (Snapshots(bus.link, "detokenizer", number) for number in (0, 1))
            assert await mine.load() is None
            await other.save(Snapshot(9, b"other"))
            for position, size in enumerate((0, 16_000, 500_000, 10), 1):
                snapshot = Snapshot(position, os.urandom(size))
                await mine.save(snapshot)
                assert await mine.load() == snapshot
            assert await other.load() == Snapshot(9, b"other")
            assert await stored_bytes(bus) < 1000


async def test_writers_that_overlap_or_die_leave_a_whole_snapshot(bus, monkeypatch):
    store = Snapshots(bus.link, "detokenizer", 0)
    snapshots = [Snapshot(position, os.urandom(400_000)) for position in (1, 2, 3)]
    await asyncio.gather(*map(store.save, snapshots))
    assert await store.load() in snapshots

    before, publish, chunks = await stored_bytes(bus), bus.link.js.publish, iter(range(3))

    async def dying(*arguments):
        if next(chunks, None) is None:
            raise SystemError("The writer dies after its third chunk.")
        return await publish(*arguments)

    monkeypatch.setattr(bus.link.js, "publish", dying)
    with pytest.raises(SystemError):
        await store.save(Snapshot(4, bytes(1_000_000)))
    assert await stored_bytes(bus) > before
    assert await store.load() in snapshots


async def keys_of(bus):
    return [name async for _, name in bus.link.keyring.stored("detokenizer-0")]


async def test_a_state_is_sealed_and_only_the_latest_key_is_kept(bus):
    store = Snapshots(bus.link, "detokenizer", 0)
    await store.save(Snapshot(1, b"a secret"))
    assert b"a secret" not in (await first_after(bus, SNAPSHOTS, 0)).payload
    first = await keys_of(bus)
    store.retire_key()
    await store.save(Snapshot(2, b"another"))
    (second,) = await keys_of(bus)
    assert [second] != first and await store.load() == Snapshot(2, b"another")
    await bus.link.keyring.erase("detokenizer-0", second)
    assert await store.load() == Snapshot(2, b"")


async def test_a_writer_whose_key_a_peer_has_erased_leaves_a_snapshot_that_opens(bus):
    woken, peer = (Snapshots(bus.link, "detokenizer", 0) for _ in range(2))
    await woken.save(Snapshot(1, b"first"))
    await peer.save(Snapshot(2, b"second"))
    await woken.save(Snapshot(3, b"third"))
    assert await peer.load() == Snapshot(3, b"third")
    for position in range(4, 24):
        peer.retire_key()
        await asyncio.gather(*(one.save(Snapshot(position, b"state")) for one in (woken, peer)))
        assert await peer.load() == Snapshot(position, b"state")
