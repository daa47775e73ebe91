import asyncio
from contextlib import suppress

import pytest

from tokenbus.infra.tasks import end

pytestmark = pytest.mark.anyio


async def test_a_task_that_swallows_a_cancellation_still_ends():
    async def deaf_once():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    task = asyncio.create_task(deaf_once())
    await asyncio.sleep(0)
    await end([task])
    assert task.cancelled()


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
