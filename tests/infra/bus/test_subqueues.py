"""Subqueues are served apart, and count as one queue."""

from contextlib import aclosing

import pytest

from tests.infra.bus.test_queue import one
from tests.support.messages import job
from tests.support.servers import take
from tokenbus.infra.bus import JOBS
from tokenbus.infra.bus.reads import queue_state
from tokenbus.infra.bus.subqueues import open_subqueues, subqueues_of
from tokenbus.infra.bus.unfinished import aborts_of_all

pytestmark = pytest.mark.anyio


async def pulled(bus, subqueue, count):
    async with aclosing(bus.puller(JOBS, subqueue).deliveries(one)) as deliveries:
        return await take(deliveries, count)


async def test_opening_more_keeps_the_jobs_and_leases_of_the_first(bus):
    earlier, keyed = [job() for _ in range(3)], [job(subqueue=2) for _ in range(2)]
    for waiting in earlier:
        await bus.send(waiting)
    [held] = await pulled(bus, 0, 1)
    for _ in range(2):
        await open_subqueues(bus.link, 3)
    for waiting in keyed:
        await bus.send(waiting)
    [passing] = await pulled(bus, 2, 1)
    assert passing.message == keyed[0]
    assert (await queue_state(bus, JOBS))[:3] == (3, 2, held.position)
    assert (await bus.backlog()).jobs == 3
    assert {rid for abort in await aborts_of_all(bus) for rid in abort.rids} == {
        j.rid for j in earlier + keyed
    }
    await held.ack()
    assert [delivery.message for delivery in await pulled(bus, 0, 2)] == earlier[1:]


async def test_a_worker_finds_those_that_are_opened_later(bus):
    async with aclosing(subqueues_of(bus.link, JOBS)) as numbers:
        assert await take(numbers, 1) == [0]
        await open_subqueues(bus.link, 3)
        assert sorted(await take(numbers, 2)) == [1, 2]
