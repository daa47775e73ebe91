"""A supervisor gives back the jobs of a worker that it has seen exit, and no others."""

import asyncio
import os
import sys
from contextlib import aclosing

import pytest

from tests.support.messages import CARD, job
from tests.support.servers import eventually, running, take, wait_until
from tokenbus.infra.bus import JOBS, exits
from tokenbus.infra.bus.subqueues import CONSUMER_CONFIG
from tokenbus.infra.process.broker import free_port
from tokenbus.infra.process.lifecycle import Holdings
from tokenbus.infra.process.supervisor import Child, Supervisor
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.infra.settings import Settings

pytestmark = pytest.mark.anyio

WORKER = """
import asyncio, os, sys
from tokenbus.infra.bus import JOBS, Bus, queue
from tokenbus.infra.bus.handover import Handover
from tokenbus.infra.process.lifecycle import report
from tokenbus.infra.settings import Settings

queue.PULL_EXPIRY = 3600

async def four():  # so that it dies with a pull open
    return 4

async def main():
    bus = await Bus.connect(Settings(nats_url=sys.argv[1], model=sys.argv[2]), "doomed")
    deliveries = bus.puller(JOBS).deliveries(four)
    done, passed_on, held = [await anext(deliveries) for _ in range(3)]
    await done.ack()
    handover = Handover(bus.link, "doomed")
    handover._ask = lambda *_: asyncio.sleep(0, "heir")
    await handover.give("heir", None, passed_on)
    report("joined", f"executor-doomed {sys.argv[2]}")
    await bus.link.flush()
    os.kill(os.getpid(), 9)

asyncio.run(main())
"""


async def one():
    return 1


@pytest.fixture(autouse=True)
async def endless_leases(bus, monkeypatch):
    monkeypatch.setattr(exits, "LEASE", 3600)
    monkeypatch.setattr(exits, "TIMEOUT", 60)
    monkeypatch.setattr(exits, "ROLL_CALL", 1.0)
    await bus.link.js.delete_consumer(stream := bus.streams.stream(JOBS), CONSUMER_CONFIG.durable_name)
    await bus.link.js.add_consumer(stream, CONSUMER_CONFIG.evolve(ack_wait=3600))


async def test_only_the_jobs_that_a_dead_worker_still_held_come_back(bus, broker):
    for sent in (jobs := [job() for _ in range(3)]):
        await bus.send(sent)
    ended = []
    with Supervisor() as supervisor:
        supervisor.on_exits = ended.extend
        command = [sys.executable, "-c", WORKER, broker, bus.streams.model]
        supervisor.start(Child("worker", command, dict(os.environ), backoff=3600))
        wait_until(lambda: supervisor.tend() or ended)
    await exits.announce_exits(Settings(nats_url=broker, model=bus.streams.model), ended)
    await bus.send(later := job())
    async with aclosing(bus.puller(JOBS).deliveries(one)) as deliveries:
        first, second = await take(deliveries, 2)
    assert {(one.message.rid, one.count) for one in (first, second)} == {(jobs[2].rid, 2), (later.rid, 1)}


@pytest.mark.parametrize("stranger", [None, "tokenizer", "executor"])
async def test_a_job_that_reached_it_as_it_died_comes_back_unless_a_stranger_may_have_it(
    bus, broker, stranger
):
    for sent in (jobs := [job() for _ in range(2)]):
        await bus.send(sent)
    async with aclosing(bus.puller(JOBS).deliveries(one)) as deliveries:
        _, survivors = await take(deliveries, 2)
        dead = Holdings([("executor-dead", bus.streams.model)], {})
        survivor = Holdings([("executor-ours", bus.streams.model)], {survivors.reply: 0.0})
        stage, name = (stranger, "theirs") if stranger else ("executor", "executor-ours")
        async with running(beat(bus, stage, name, CARD, Vitals)):
            await eventually((await bus.membership()).workers)
            await exits.announce_exits(
                Settings(nats_url=broker, model=bus.streams.model), [dead], lambda: [survivor]
            )
        await bus.send(later := job())
        expected = [later.rid] if stranger == "executor" else [jobs[0].rid, later.rid]
        assert [one.message.rid for one in await take(deliveries, len(expected))] == expected


async def test_a_broker_that_is_away_is_no_error():
    async with asyncio.timeout(30):
        await exits.announce_exits(
            Settings(nats_url=f"nats://127.0.0.1:{free_port()}"), [Holdings([("worker", "model")], {})]
        )
