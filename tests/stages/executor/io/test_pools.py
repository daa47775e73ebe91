"""A prefill and a decode executor, against an engine that does both."""

import asyncio

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from tests.stages.executor.fleet import EOS, MARKERS, Gate, fleet_of
from tests.stages.executor.harness import random_tokens
from tests.stages.executor.io.test_pause import carry_on, pause
from tests.stages.executor.io.test_routing import executor_of, run
from tests.stages.executor.io.test_takeover import alone, folder, job, same  # noqa: F401
from tests.support.servers import eventually, frozen, running
from tokenbus.infra.runtime.router import Router
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.params import LogprobParams, TextParams, ThinkingParams

pytestmark = pytest.mark.anyio


@pytest.fixture
async def fleet(broker, folder):  # noqa: F811
    async with fleet_of(broker, folder) as fleet:
        yield fleet


@pytest.fixture
def expected(alone):  # noqa: F811
    return alone


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


def long_job(seed, max_tokens=8, **fields):
    return job(max_tokens, prompt=random_tokens(100, seed, 190), **fields)


async def both(fleet, prefill=None, decode=None, **settings):
    """The process and name of each. A prefill executor that came first would take jobs."""
    decoding = await fleet.join(disaggregation_mode="decode", **settings | (decode or {}))
    return await fleet.join(disaggregation_mode="prefill", **settings | (prefill or {})), decoding


async def settled(fleet, name):
    """Its status once it holds nothing: no job, order, staged cache or block."""

    async def idle():
        await fleet.membership.refresh()
        status = fleet.status(name)
        return status and not any(status.tables.values()) and not status.engine.kv_blocks_used and status

    return await eventually(idle)


async def test_the_pools_give_the_tokens_of_one_executor_and_the_decode_side_prefills_nothing(
    fleet, expected
):
    (_, prefill), (_, decode) = await both(fleet)
    scored = LogprobParams(top=2, prompt_from=0)
    grammar = {
        "sampling": {"grammar": LLMatcher.grammar_from_regex("[a-f]{6}")},
        "stop": {"eos_token_ids": [EOS]},
    }
    thinking = {"thinking": ThinkingParams(budget=4), "text": TextParams(split_reasoning=True)}
    jobs = [
        long_job(1, n=3, logprobs=LogprobParams(top=2)),
        long_job(2, sampling={"repetition_penalty": 1.5}, priority=1),
        long_job(3, **grammar),
        job(20, prompt=[*random_tokens(100, 4, 190), *MARKERS.start], **thinking),
        long_job(5, n=2, logprobs=scored),
        long_job(6, 0),
        long_job(7, 0, n=2, logprobs=scored),
    ]
    for one in jobs:
        await fleet.bus.send(one)
    same(await fleet.finish(*jobs), expected(jobs))
    prefill, decode = await settled(fleet, prefill), await settled(fleet, decode)
    assert decode.engine.prefill_tokens == prefill.engine.generation_tokens == 0
    assert prefill.engine.prefill_tokens == sum(len(one.input_ids) - 1 for one in jobs)
    prompt_tokens = sum(len(one.input_ids) * len(one.samples) for one in jobs)
    assert decode.engine.prompt_tokens + prefill.engine.prompt_tokens == prompt_tokens
    assert (decode.pool.transfers, decode.pool.transfer_failures) == (len(jobs) - 1, 0), "the last needs none"
    assert [claim.executor for claim in fleet.claims] == [decode.worker] * len(jobs)
    assert not fleet.notes


async def test_only_what_the_decode_side_lacks_is_ordered(fleet, expected, gate):
    (_, prefill), (_, decode) = await both(fleet, prefill={"step_gate": gate})
    shared = random_tokens(160, 0, 190)
    jobs = [job(4, prompt=shared + random_tokens(tail, tail, 190)) for tail in (5, 6, 81)]
    for one in jobs:
        await fleet.bus.send(one)
    short = await run(fleet, job(4))  # while the prefill executor is stuck
    gate.open()
    same([*await fleet.finish(*jobs), short], expected([*jobs, job(4)]))
    status = await settled(fleet, decode)
    block_bytes = 2 * 2 * 2 * 16 * 16 * 8
    assert (status.pool.transfers, status.pool.transfer_bytes) == (2, (11 + 5) * block_bytes)
    assert status.engine.prefill_tokens == 12 + 6
    assert (await settled(fleet, prefill)).engine.prefill_tokens == 164 + 80


GATES = {"before": "step_gate", "during": "transfer_gate"}


@pytest.mark.parametrize("side", ["prefill", "decode"])
@pytest.mark.parametrize("moment", ["before", "during", "after"])
async def test_either_side_may_die(fleet, expected, gate, side, moment):
    one = long_job(0, n=2, logprobs=LogprobParams(prompt_from=0))
    gates = {"decode": {"step_gate": gate}} if moment == "after" else {"prefill": {GATES[moment]: gate}}
    prefill, decode = await both(fleet, **gates)
    (victim, _), (_, survivor) = (prefill, decode) if side == "prefill" else (decode, prefill)
    await fleet.bus.send(one)
    await eventually(gate.is_reached)
    victim.kill()
    await asyncio.to_thread(victim.join)
    gate.open()
    same(await fleet.finish(one), expected([one]))
    status = await settled(fleet, survivor)
    if side == "prefill":
        assert len(fleet.claims) == 1, "its death is no crash of the job"
        assert status.pool.transfer_failures == bool(status.engine.prefill_tokens) == (moment != "after")
    assert (await run(fleet, long_job(1))).tokens == expected([long_job(1)])[0].tokens


@pytest.mark.parametrize(
    ("side", "moment"), [("prefill", "before"), ("prefill", "during"), ("decode", "during")]
)
async def test_either_side_may_freeze_and_wake(fleet, expected, gate, side, moment):
    one = long_job(0, logprobs=LogprobParams(prompt_from=0))
    prefill, decode = await both(fleet, prefill={GATES[moment]: gate}, silence=3.0)
    await fleet.bus.send(one)
    await eventually(gate.is_reached)
    with frozen((prefill if side == "prefill" else decode)[0].pid):
        gate.open()
        await fleet.finish(one)
    for _, name in (prefill, decode):
        await settled(fleet, name)
    same(fleet.of(one), expected([one]))


@pytest.mark.parametrize("moment", ["before", "during"])
async def test_an_abort_ends_the_order(fleet, gate, moment):
    one = long_job(0)
    (_, prefill), (_, decode) = await both(fleet, prefill={GATES[moment]: gate})
    await fleet.bus.send(one)
    await eventually(gate.is_reached)
    await fleet.bus.send(AbortReq(rid=one.rid, route=one.route, rids=[one.rid]))
    assert (await fleet.finish(one))[0].finish.reason == "abort"
    status = await settled(fleet, decode)
    assert status.engine.steps == status.pool.transfer_failures == 0
    gate.open()
    await settled(fleet, prefill)


async def test_an_order_outlasts_a_pause(fleet, expected, gate):
    one = long_job(0, logprobs=LogprobParams(prompt_from=0))
    (_, prefill), (_, decode) = await both(fleet, prefill={"step_gate": gate, "max_num_batched_tokens": 16})
    await fleet.bus.send(one)
    await eventually(gate.is_reached)
    await fleet.bus.send(pause("retract"))
    await eventually(lambda: fleet.status(decode).paused)
    gate.open()
    await eventually(lambda: fleet.status(prefill).paused)
    await fleet.bus.send(carry_on())
    same(await fleet.finish(one), expected([one]))
    assert (await settled(fleet, decode)).engine.prefill_tokens == 0


async def test_an_executor_with_another_kind_of_cache_gets_no_orders(fleet, expected):
    (_, prefill), (_, decode) = await both(fleet, prefill={"kv_cache_dtype": "fp8"})
    one = long_job(0, logprobs=LogprobParams())
    same([await run(fleet, one)], expected([one]))
    assert (await settled(fleet, prefill)).engine.steps == (await settled(fleet, decode)).pool.transfers == 0


async def test_a_prefill_executor_stands_in_until_the_decode_pool_comes(fleet):
    _, prefill = await fleet.join(disaggregation_mode="prefill")
    await run(fleet, first := long_job(0))
    _, decode = await fleet.join(disaggregation_mode="decode")
    await asyncio.sleep(1.2)  # Its last pull has expired.
    later = [job(2) for _ in range(4)]
    await asyncio.gather(*(run(fleet, one) for one in later))
    assert [executor_of(fleet, one) for one in (first, *later)] == [prefill] + [decode] * 4


async def test_an_order_goes_to_the_prefill_executor_that_has_the_prefix(fleet):
    (_, first), _ = await both(fleet, decode={"enable_prefix_caching": False})
    _, second = await fleet.join(disaggregation_mode="prefill")
    router, asks = Router(fleet.bus), await fleet.bus.link.nc.subscribe(fleet.bus.streams.adverts_wanted)
    async with running(router.run()):
        await asks.next_msg(30)
        history = random_tokens(130, 0, 190)
        await run(fleet, job(1, prompt=history))
        destination = await eventually(lambda: router.route(job(prompt=history)).destination)
    [home] = destination.prefill_savings
    assert not destination.savings
    for last in range(5):
        await settled(fleet, home)
        await run(fleet, replace(job(1, prompt=[*history, last]), destination=destination))
    steps = {name: (await settled(fleet, name)).engine.steps for name in (first, second)}
    assert steps[home] == sum(steps.values()) == 6
