"""A broker is given the files that a crash leaves, in which a queue and its consumer are at odds."""

import shutil
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from tests.infra.bus.test_client import one
from tests.support.messages import job
from tests.support.servers import Broker, eventually, own_bus, running, take
from tokenbus.infra.bus import JOBS, queue_repair
from tokenbus.infra.bus.identity import has_unfinished_work, join
from tokenbus.infra.bus.subqueues import open_subqueues
from tokenbus.infra.diagnostics.purge import purge_stopped

pytestmark = pytest.mark.anyio


@pytest.fixture
async def crash(anyio_backend, tmp_path, monkeypatch):
    """`save()` copies a queue's files, and `revert()` restarts the broker on them, but not its consumer."""

    async def restart(change):
        await bus.link.nc.flush()
        broker.process.terminate()
        broker.process.wait()
        change(next(broker.folder.glob(f"**/{bus.streams.stream(JOBS)}/msgs")))
        await eventually(lambda: not bus.connected)
        broker.start()
        await eventually(lambda: bus.connected)

    def put_back(files):
        shutil.rmtree(files)
        shutil.copytree(tmp_path / "saved", files)

    monkeypatch.setattr(queue_repair, "REPAIR_INTERVAL", 0.05)
    with Broker() as broker:
        async with own_bus(broker.url) as bus:
            yield SimpleNamespace(
                bus=bus,
                save=lambda: restart(lambda files: shutil.copytree(files, tmp_path / "saved")),
                revert=lambda: restart(put_back),
            )


async def deliver(bus, count, subqueue=0):
    async with aclosing(bus.puller(JOBS, subqueue).deliveries(one)) as deliveries:
        return await take(deliveries, count)


async def finish(*deliveries):
    for delivery in deliveries:
        await delivery.link.nc.request(delivery.reply, timeout=10)


async def holds(bus, positions):
    state = (await bus.link.js.stream_info(bus.streams.stream(JOBS))).state
    return (state.messages, state.first_seq) == (len(positions), positions[0])


async def test_finished_jobs_that_come_back_are_deleted_and_the_others_stay(crash):
    bus = crash.bus
    for _ in range(6):
        await bus.send(job())
    await crash.save()
    first, second, long, fourth = await deliver(bus, 4)
    await finish(first, second, fourth)
    await crash.revert()
    async with running(queue_repair.QueueRepair(bus.link, JOBS).run()):
        await eventually(lambda: holds(bus, [3, 4, 5, 6]))
        await finish(long)
        await eventually(lambda: holds(bus, [5, 6]))
    assert [delivery.position for delivery in await deliver(bus, 2)] == [5, 6]


async def test_finished_jobs_that_come_back_block_neither_other_flags_nor_a_purge(crash):
    bus = crash.bus
    await join(bus, {"--max-model-len": "100"})
    for _ in range(3):
        await bus.send(job())
    await crash.save()
    await finish(*await deliver(bus, 3))
    await crash.revert()
    assert not await has_unfinished_work(bus)
    await join(bus, {"--max-model-len": "200"})
    await purge_stopped(bus, force=False)


@pytest.mark.parametrize("subqueue", [0, 1])
async def test_the_repair_of_one_subqueue_spares_the_jobs_of_another(crash, subqueue):
    bus = crash.bus
    await open_subqueues(bus.link, 2)
    for index in range(6):
        await bus.send(job(subqueue=(subqueue + 1 + index) % 2))
    await crash.save()
    await finish(*await deliver(bus, 3, subqueue))
    await crash.revert()
    assert await bus.unfinished() == 3
    async with running(queue_repair.QueueRepair(bus.link, JOBS, subqueue).run()):
        await eventually(lambda: holds(bus, [1, 3, 5]))
    assert [delivery.position for delivery in await deliver(bus, 3, 1 - subqueue)] == [1, 3, 5]


@pytest.mark.parametrize(("subqueues", "subqueue"), [(1, 0), (2, 0), (2, 1)])
async def test_no_job_is_skipped_after_a_queue_has_lost_its_end(crash, subqueues, subqueue):
    bus = crash.bus
    await open_subqueues(bus.link, subqueues)
    await finish_one(bus, subqueue)
    await crash.save()
    for _ in range(2):
        await finish_one(bus, subqueue)
    await crash.revert()
    sent = [job(subqueue=subqueue) for _ in range(4)]
    for message in sent:
        await bus.send(message)
    assert [delivery.message for delivery in await deliver(bus, 4, subqueue)] == sent


async def finish_one(bus, subqueue):
    await bus.send(job(subqueue=subqueue))
    await finish(*await deliver(bus, 1, subqueue))


async def test_a_finished_job_is_deleted_even_if_the_broker_no_longer_finds_it_by_its_subject(crash):
    bus = crash.bus
    await open_subqueues(bus.link, 2)
    for subqueue in (0, 0, 0, 1):
        await bus.send(job(subqueue=subqueue))
    await crash.save()
    first, second, third = await deliver(bus, 3)
    await finish(second)
    await crash.revert()
    for delivery, left in ((third, [1, 2, 4]), (first, [2, 4])):
        await finish(delivery)
        await eventually(lambda left=left: holds(bus, left))
    async with running(queue_repair.QueueRepair(bus.link, JOBS).run()):
        await eventually(lambda: holds(bus, [4]), 10)
