"""Who gets the tokenizer's time next."""

import asyncio
from types import SimpleNamespace

import pytest

from tokenbus.infra.runtime import turns as turns_module
from tokenbus.infra.runtime.turns import Turns

pytestmark = pytest.mark.anyio


@pytest.fixture
def work(monkeypatch):
    """Takes a turn that lasts `seconds`, and notes its name in `work.order`."""
    clock, turns = SimpleNamespace(now=0), Turns()
    monkeypatch.setattr(turns_module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def work(name, subqueue=0, size=0, seconds=1):
        async with turns.take(subqueue, size):
            work.order += name
            await asyncio.sleep(0)
            clock.now += seconds

    work.order = ""
    return work


async def test_subqueues_get_equal_time_and_save_none_up(work):
    await asyncio.gather(*(work("a", seconds=3) for _ in range(9)))
    work.order = ""
    await asyncio.gather(*(work("a", seconds=3) for _ in range(3)), *(work("b", 1) for _ in range(12)))
    assert work.order == "abbbabbbabbbbbb"


async def test_small_work_passes_large_work_but_not_for_ever(work):
    async def small_ones():
        for _ in range(10):
            await work("s", size=10)

    await asyncio.gather(small_ones(), work("L", size=45), small_ones())
    assert 4 <= work.order.index("L") <= 10


async def test_a_cancelled_waiter_loses_no_turn(work):
    tasks = [asyncio.create_task(work(name)) for name in "abc"]
    await asyncio.sleep(0)
    tasks[1].cancel()
    await asyncio.wait(tasks)
    assert work.order == "ac"
