"""Writes that fail cost the embedded broker a restart, and no message."""

import asyncio
import os
import resource
import shutil
import signal
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.infra.bus.test_client import one, verdict
from tests.support.messages import CARD, ROUTE, job
from tests.support.servers import Broker, eventually, own_bus, running, take
from tests.support.small_disk import small_disk_if_allowed
from tokenbus.gateway.models.health import problems_of
from tokenbus.infra.bus import JOBS, TEXT, connection
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process import disk, supervisor
from tokenbus.infra.process.broker import EmbeddedBroker
from tokenbus.infra.process.supervisor import Child, Supervisor
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.infra.settings import Settings

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(disk, "CHECK_INTERVAL", 0.05)
    monkeypatch.setattr(supervisor, "POLL", 0)


@pytest.fixture
def small_disk():
    with small_disk_if_allowed(64 * 2**20) as small:
        yield small or pytest.skip("mount namespaces are not allowed")


@asynccontextmanager
async def supervised(folder):
    """The embedded broker as `serve` runs it, and a bus on it."""

    async def tend():
        while True:
            parent.tend()
            await asyncio.sleep(0.01)

    broker = EmbeddedBroker(Settings(data_dir=folder))
    child = Child("broker", broker.command, {}, cwd=folder, log=broker.log, obstacle=broker.disk.obstacle)
    try:
        with Supervisor() as parent:
            parent.start(child)
            await eventually(broker.answers)
            async with running(tend()), own_bus(broker.url, model="m") as bus:
                yield child, bus
    finally:
        os.close(broker.lock)


def fail_writes(child, beyond):
    """Like a disk that is full only for a moment, so that its free space is never seen to be low."""
    resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE, (beyond, beyond))


async def checked():
    await asyncio.sleep(4 * disk.CHECK_INTERVAL)


def skip_without_indexes(folder):
    if not any(folder.glob("**/*.idx")):
        pytest.skip("only nats-server 2.9 has this fault")


@pytest.mark.parametrize("room", [0, 300], ids=["unwritten", "half written"])
async def test_an_empty_queue_keeps_its_position_when_a_write_fails(tmp_path, room):
    async with supervised(tmp_path) as (child, bus):
        skip_without_indexes(tmp_path)
        for _ in range(3):
            await bus.send(job())
        for delivery in await take(bus.puller(JOBS).deliveries(one), 3):
            await bus.link.nc.request(delivery.reply)
        await checked()
        fail_writes(child, room)
        async with asyncio.timeout(30):
            assert await bus.send(sent := replace(job(), input_ids=list(range(500)))) == 4
        [delivery] = await take(bus.puller(JOBS).deliveries(one), 1)
        assert delivery.message == sent


async def test_a_log_stays_whole_when_the_first_write_to_a_new_block_fails(tmp_path):
    async with supervised(tmp_path) as (child, bus):
        skip_without_indexes(tmp_path)
        config = (await bus.link.js.stream_info(bus.streams.stream(TEXT))).config
        await bus.link.js.update_stream(config.evolve(max_age=0))  # Expiry would hide a wrong first position.
        sent = [verdict(number, "x" * 1_000_000) for number in range(10)]
        for message in sent[:8]:  # A block has 8 MiB.
            await bus.send(message)
        await checked()
        fail_writes(child, 500_000)
        async with asyncio.timeout(30):
            assert [await bus.send(message) for message in sent[8:]] == [9, 10]
        read = await take(aiter(await bus.follow(TEXT, ROUTE, after=0)), 10)
        assert read == list(enumerate(sent, 1))
        assert (await bus.link.js.stream_info(bus.streams.stream(TEXT))).state.first_seq == 1


async def test_the_broker_is_down_for_as_long_as_room_is_short(tmp_path, monkeypatch, caplog):
    usage = SimpleNamespace(free=2**40)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    async with supervised(tmp_path) as (child, bus):
        usage.free = disk.STOP_BELOW - 1
        await eventually(lambda: not bus.connected)
        [stored] = bus.post(verdict("waits"))
        usage.free = disk.ROOM_TO_RUN - 1
        await checked()
        assert (child.exit_code, disk.is_paused(tmp_path)) == (-signal.SIGKILL, True)
        assert caplog.text.count(f"the disk of {tmp_path} is full") == 1
        usage.free = disk.ROOM_TO_RUN
        assert (await stored, disk.is_paused(tmp_path)) == (1, False)


async def test_a_start_on_a_full_disk_is_refused_and_harms_nothing(small_disk):
    async with supervised(folder := small_disk.path / "data") as (_, bus):
        await bus.send(verdict("kept"))
    with small_disk.full(), pytest.raises(StartupError, match=r"is full\. Free some space"):
        EmbeddedBroker(Settings(data_dir=folder))
    async with supervised(folder) as (_, bus):
        assert await take(aiter(await bus.follow(TEXT, ROUTE, after=0)), 1) == [(1, verdict("kept"))]


async def test_a_broker_without_jetstream_does_not_pass_for_alive(tmp_path):
    broker = EmbeddedBroker(Settings(data_dir=tmp_path))
    with Supervisor() as parent:
        child = parent.start(Child("broker", broker.command, {}, cwd=tmp_path, log=broker.log))
        await eventually(broker.answers)
        config = tmp_path / "broker.conf"
        config.write_text(config.read_text().partition("jetstream")[0])
        child.process.send_signal(signal.SIGHUP)
        await eventually(lambda: not broker.answers())
        assert child.exit_code is None


async def test_the_full_disk_of_ones_own_broker_is_named(small_disk, monkeypatch, caplog):
    monkeypatch.setattr(connection, "DISK_FULL_FOR", 0.5)
    store = f'jetstream {{ store_dir: "{small_disk.path}", max_file_store: 1TB }}'
    with Broker(store, jetstream=False) as broker:
        async with own_bus(broker.url, model="m") as worker, own_bus(broker.url, model="m") as bus:
            gateway = SimpleNamespace(bus=bus, membership=await bus.membership())
            async with running(beat(worker, "detokenizer", "one", CARD, Vitals)):
                with small_disk.full():
                    worker.post(verdict("waits"))
                    await eventually(lambda: problems_of(gateway) == {"disk": "full"})
                await eventually(lambda: "disk" not in problems_of(gateway))
    assert "the broker's disk is full" in caplog.text
