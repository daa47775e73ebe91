"""A worker gets its work in spite of the broker's faults."""

import asyncio
from contextlib import aclosing

import pytest

from tests.support.messages import job
from tests.support.servers import Broker, eventually, frozen, own_bus, running, take
from tokenbus.infra.bus import JOBS, inbox, queue
from tokenbus.infra.bus.queue import Leftovers
from tokenbus.infra.bus.subqueues import LEASE

pytestmark = pytest.mark.anyio


async def one():
    return 1


async def a_leftover():
    return Leftovers(1)


@pytest.fixture
def patient(monkeypatch):
    """No long wait ends within a test, so none can stand in for the echo."""
    monkeypatch.setattr(inbox, "ECHO_TIMEOUT", 3600)
    monkeypatch.setattr(queue, "PULL_EXPIRY", 3600)


async def test_a_pull_that_the_broker_drops_is_made_again(bus, patient, monkeypatch):
    tell, dropped = bus.link.tell, []

    async def tell_but_for_one_pull(subject, *rest):
        if ".MSG.NEXT." in subject and not dropped:
            dropped.append(subject)
        else:
            await tell(subject, *rest)

    monkeypatch.setattr(bus.link, "tell", tell_but_for_one_pull)
    await bus.send(sent := job())
    async with aclosing(bus.puller(JOBS).deliveries(a_leftover)) as deliveries:
        [delivery] = await take(deliveries, 1)
    assert (len(dropped), delivery.message, delivery.count) == (1, sent, 1)


async def test_an_answer_that_is_only_late_is_waited_for(patient):
    with Broker() as broker:
        async with own_bus(broker.url) as bus, inbox.Inbox(bus.link) as box:
            subject = await box.renew()
            with frozen(broker.process.pid):
                await bus.link.tell(subject, b"late", "somewhere")
                sent = bus.link.nc.stats["out_msgs"]
                expecting = asyncio.create_task(box.expect(due=0))
                await eventually(lambda: bus.link.nc.stats["out_msgs"] > sent)
            assert (await expecting).data == b"late"
            assert await box.expect(due=0) is None  # Neither echo passes for a message.


async def test_leases_on_deleted_messages_do_not_starve_a_queue():
    """The broker is given the files of a crash between saving a queue and saving its consumer."""

    async def restart(consumer_state=None):
        await bus.link.nc.flush()
        broker.process.terminate()
        broker.process.wait()
        [file] = broker.folder.glob(f"**/{stream}/obs/*/o.dat")
        file.write_bytes(consumer_state := consumer_state or file.read_bytes())
        await eventually(lambda: not bus.connected)
        broker.start()
        await eventually(lambda: bus.connected)
        return consumer_state

    async def hold():
        while True:
            await long_job.renew()
            await asyncio.sleep(0.2)

    with Broker() as broker:
        async with own_bus(broker.url) as bus, aclosing(bus.puller(JOBS).deliveries(one)) as deliveries:
            stream = bus.streams.stream(JOBS)
            for _ in range(100):
                await bus.send(job())
            long_job, *done = await take(deliveries, 100)
            async with running(hold()):
                all_leased = await restart()
                for delivery in done:
                    await bus.link.nc.request(delivery.reply, timeout=10)
                await restart(all_leased)
                await asyncio.sleep(LEASE + 0.5)
                await bus.send(new := job())
                async with asyncio.timeout(30):
                    while (await anext(deliveries)).message != new:
                        pass  # the long job, should its lease have run out
                assert (await bus.link.js.stream_info(stream)).state.messages == 2
