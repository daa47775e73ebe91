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
