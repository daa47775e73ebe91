"""Pauses change no token: in an engine at every step, and in executors that die during one."""

import asyncio
import time

import pytest

from tests.stages.executor.fleet import fleet_of, new_engine
from tests.stages.executor.harness import Recorder, make_job, random_tokens, run, save_model
from tests.stages.executor.io.test_takeover import every_kind, job, same
from tests.support.servers import eventually, running
from tokenbus.gateway.models import broadcast
from tokenbus.gateway.models.broadcast import Acks, Broadcaster
from tokenbus.infra.bus.state import read_pause
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.orders import CheckReqInput, ContinueGenerationReqInput, PauseGenerationReqInput

pytestmark = pytest.mark.anyio

OBEYED = Acks([], [], [])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    save_model(path)
    return path


@pytest.fixture
async def fleet(broker, folder):
    async with fleet_of(broker, folder) as fleet:
        fleet.broadcaster = Broadcaster(fleet.bus, fleet.membership, lambda _: None)
        async with running(fleet.broadcaster.run()):
            yield fleet


def pause(mode):
    return PauseGenerationReqInput(rid=new_request_id(), route="test", mode=mode, time=time.time())


def carry_on():
    return ContinueGenerationReqInput(rid=new_request_id(), route="test")


def seen(results):
    def rounded(positions):
        return [(at.token.token_id, round(at.token.logprob or 0, 4)) for at in positions]

    return [(one.tokens, rounded(one.logprobs), rounded(one.prompt_logprobs)) for one in results]


class Halting:
    """An engine that is halted after every few steps, and flushed if it has retracted."""

    def __init__(self, engine, retract, period):
        self._engine, self._retract, self._period, self._calls = engine, retract, period, 0

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def step(self):
        self._calls += 1
        if self._calls % self._period:
            return self._engine.step()
        rows = self._engine.halt(self._retract)
        if self._retract:
            assert (self.stats().running, self.stats().kv_blocks_used) == (0, 0)
            self._engine.flush_cache()
        return rows


@pytest.mark.parametrize("drafts", [0, 3])
def test_halting_at_any_step_changes_nothing(folder, drafts):
    chant = job(30, prompt=[3, 4, 5] * 6, sampling={"logit_bias": [(3, 30.0), (4, 29.0)]})
    jobs = [*every_kind(), chant]
    expected = seen(run(new_engine(folder), jobs))
    for retract, period in [(False, 2), (True, 5)]:
        engine = new_engine(folder, speculative_ngram=drafts, max_num_batched_tokens=64)
        assert seen(run(Halting(engine, retract, period), jobs)) == expected
        assert (engine.stats().preemptions > 0, engine.stats().accepted_tokens > 0) == (retract, drafts > 0)


def test_a_flushed_cache_has_no_prefix_and_fills_again(folder):
    engine, prompt = new_engine(folder), random_tokens(40, 1)

    def cached_tokens():
        (result,) = Recorder(engine, [make_job(prompt, 1)]).finish().values()
        return result.extras[0].stats.cached_tokens

    assert [cached_tokens(), cached_tokens()] == [0, 32]
    engine.flush_cache()
    assert [cached_tokens(), cached_tokens()] == [0, 32]


@pytest.mark.parametrize("mode", ["retract", "in_place"])
async def test_an_executor_that_dies_during_a_pause_changes_nothing(fleet, broker, folder, mode):
    jobs = every_kind()
    async with fleet_of(broker, folder) as calm:
        await calm.join()
        for one in jobs:
            await calm.bus.send(one)
        expected = await calm.finish(*jobs)

    process, first = await fleet.join(pace=0.03)
    for one in jobs:
        await fleet.bus.send(one)
    await eventually(lambda: len(fleet.of(jobs[1])[0].tokens) > 2)
    assert await fleet.broadcaster.send(pause(mode)) == OBEYED
    _, second = await fleet.join()
    assert fleet.status(second).paused == fleet.status(first).paused == mode
    assert not fleet.of(jobs[1])[0].finish
    process.kill()
    assert await fleet.broadcaster.send(CheckReqInput(rid="check", route="test")) == Acks([], [], [first])
    assert fleet.status(second).engine.steps == 0  # although the first one's leases have run out

    assert await fleet.broadcaster.send(carry_on()) == OBEYED
    same(await fleet.finish(*jobs), expected)


async def test_orders_that_race_are_all_confirmed_and_end_in_the_stored_state(fleet):
    names = [(await fleet.join())[1] for _ in range(2)]
    for last in (pause("in_place"), carry_on()):
        orders = [*(one for _ in range(20) for one in (carry_on(), pause("retract"))), last]
        assert await asyncio.gather(*map(fleet.broadcaster.send, orders)) == [OBEYED] * len(orders)
        stored = await read_pause(fleet.bus)
        assert stored == (last if isinstance(last, PauseGenerationReqInput) else None)
        await fleet.membership.refresh(5)
        assert [fleet.status(name).paused for name in names] == [stored and stored.mode] * 2


async def test_an_executor_that_is_stuck_in_a_step_is_named(fleet, monkeypatch):
    stuck = job()
    _, name = await fleet.join(hang_on=(stuck.rid, 3))
    await fleet.bus.send(stuck)
    await eventually(lambda: len(fleet.of(stuck)[0].tokens) == 3)
    await fleet.join()
    monkeypatch.setattr(broadcast, "ACK_TIMEOUT", 1.5)
    assert await fleet.broadcaster.send(pause("retract")) == Acks([], [name], [])
