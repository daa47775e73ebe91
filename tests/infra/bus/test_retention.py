"""The default retention fits the embedded broker's disk, or the limits of a broker of one's own."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from tests.infra.bus.test_client import verdict
from tests.support.servers import Broker, own_bus
from tokenbus.infra.bus import TEXT, Bus
from tokenbus.infra.bus.retention import FILE_SLACK
from tokenbus.infra.bus.streams import MIB, RESPONSES, Streams
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings

pytestmark = pytest.mark.anyio

GIB = 2**30
DEFAULTS = {one.name: one.max_bytes for one in Streams("m").stream_configs()}


def limited(size, config=""):
    return Broker(f'jetstream {{ store_dir: ".", max_file_store: {size} }}\n{config}', jetstream=False)


async def start(broker, model="m", **flags):
    """The limit of each of the broker's streams, once a server has started on it."""
    settings = Settings(nats_url=broker.url, data_dir=broker.folder, model=model, **flags)
    bus = await Bus.connect(settings, "test", refit=True)
    try:
        return {info.config.name: info.config.max_bytes for info in await bus.link.js.streams_info()}
    finally:
        await bus.close()


def most_disk(limits):
    return sum(limits.values()) + FILE_SLACK * len(limits)


@pytest.fixture
def disk(monkeypatch):
    """Its `broker` passes for an embedded one, on a disk with `free` bytes."""
    with Broker() as broker:
        (broker.folder / "broker.url").write_text(broker.url)
        disk = SimpleNamespace(broker=broker, free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
        yield disk


async def test_each_start_fits_the_free_disk_anew(disk):
    for disk.free in (4 * GIB, GIB, 8 * GIB):
        assert disk.free / 3 < most_disk(await start(disk.broker)) <= disk.free / 2
    disk.free = 100 * GIB
    assert await start(disk.broker) == DEFAULTS


async def test_a_restart_on_a_fuller_disk_discards_nothing(disk):
    disk.free = 100 * GIB
    async with own_bus(disk.broker.url, model="m") as bus:
        for number in range(40):
            await bus.send(verdict(number, "x" * 1_000_000))
        disk.free = 300 * MIB
        limits = await start(disk.broker)
        state = (await bus.link.js.stream_info(bus.streams.stream(TEXT))).state
    assert state.messages == 40
    assert most_disk(limits) - state.bytes < disk.free


async def test_models_share_the_disk_and_the_operators_limits_stay(disk):
    disk.free = 6 * GIB
    given = await start(disk.broker, "given", retention_bytes=GIB)
    await start(disk.broker, "first")
    limits = await start(disk.broker, "second")
    assert most_disk(limits) <= disk.free / 2
    assert limits[Streams("first").stream(TEXT)] == limits[Streams("second").stream(TEXT)]
    assert given.items() <= (await start(disk.broker, "given")).items()


async def test_a_worker_that_starts_on_a_fuller_disk_changes_nothing(disk):
    disk.free = 4 * GIB
    limits = await start(disk.broker)
    disk.free = 50 * MIB
    async with own_bus(disk.broker.url, model="m", data_dir=disk.broker.folder) as bus:
        assert {one.config.name: one.config.max_bytes for one in await bus.link.js.streams_info()} == limits


async def test_too_little_room_for_the_smallest_retention_is_refused(disk):
    disk.free = 200 * MIB
    with pytest.raises(StartupError, match=r"has 200 MiB free, and the smallest retention needs \d+\."):
        await start(disk.broker)
    with limited("20MB") as broker, pytest.raises(StartupError, match="no room for even the smallest"):
        await start(broker)


@pytest.mark.parametrize(
    ("size", "config"),
    [
        ("2GB", ""),
        ("1TB", "accounts { A { jetstream { max_file: 2GB }, users: [{user: a}] } }\nno_auth_user: a"),
    ],
    ids=["server", "account"],
)
async def test_workers_of_two_models_that_start_together_fit_a_brokers_limit(size, config):
    with limited(size, config) as broker:
        await asyncio.gather(*(start(broker, model) for model in "mmmnn"))
        limits = await start(broker)
    assert len(limits) == 2 * len(DEFAULTS)
    assert GIB < sum(limits.values()) <= 2 * GIB


@pytest.mark.parametrize("flags", [{}, {"retention_bytes": 20 * GIB}], ids=["default", "given before"])
async def test_an_upgrade_that_adds_a_stream_fits_a_broker_with_nothing_to_spare(flags, monkeypatch):
    configs, added = Streams.stream_configs, Streams("m").stream(RESPONSES)
    with monkeypatch.context() as release:
        release.setattr(Streams, "stream_configs", lambda self: [c for c in configs(self) if c.name != added])
        with Broker() as roomy:
            before = await start(roomy, **flags)
        with limited(sum(before.values())) as broker:
            assert await start(broker, **flags) == before
            release.undo()
            after = await start(broker)
    assert after.keys() == DEFAULTS.keys()
    assert sum(after.values()) > sum(before.values()) / 2
    assert after[added] > DEFAULTS[added] / 2
