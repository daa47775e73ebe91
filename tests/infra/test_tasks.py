import asyncio
from contextlib import suppress

import pytest

from tokenbus.infra.tasks import TaskGroup, end

pytestmark = pytest.mark.anyio


async def deaf_once(started):
    with suppress(asyncio.CancelledError):
        started.set()
        await asyncio.Event().wait()
    await asyncio.Event().wait()


async def in_a_group(started):
    async with TaskGroup() as tasks:
        tasks.create_task(deaf_once(started))


@pytest.mark.parametrize("work", [deaf_once, in_a_group])
async def test_a_task_that_swallows_a_cancellation_still_ends(work):
    task = asyncio.create_task(work(started := asyncio.Event()))
    await started.wait()
    await asyncio.wait_for(end([task]), 30)
    assert task.cancelled()


async def test_a_group_reports_a_failure_although_another_task_swallows_its_cancellation():
    async def fail():
        async with TaskGroup() as tasks:
            tasks.create_task(deaf_once(started := asyncio.Event()))
            await started.wait()
            raise KeyError

    [task], _ = await asyncio.wait([asyncio.create_task(fail())], timeout=30)
    assert task.exception().subgroup(KeyError)


@pytest.mark.parametrize("kind", ["request", "flush"])
async def test_a_cancellation_that_comes_with_the_brokers_answer_is_kept(bus, kind):
    """Or a time-out around a loop of such calls would never end it."""
    nc = bus.link.nc
    task = asyncio.create_task(nc.request("$JS.API.INFO", timeout=30) if kind == "request" else nc.flush(30))
    await asyncio.sleep(0)
    answer = [*nc._resp_map.values(), *nc._pongs][-1 if kind == "flush" else 0]
    answer.add_done_callback(lambda _: task.cancel())
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_cancellation_while_a_publish_waits_for_the_socket_is_kept(bus):
    bus.link.nc._max_pending_size = 1
    task = asyncio.create_task(bus.link.tell("nobody", b"listens"))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
