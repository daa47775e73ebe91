import asyncio
import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.messages import CARD, ROUTE, job, new_rid, rows
from tests.support.servers import eventually, running
from tokenbus.infra.bus import JOBS, PARTITIONS, SAMPLED, TOKENS
from tokenbus.infra.diagnostics.backlog import Lane, Meter, look_back
from tokenbus.infra.diagnostics.backlog.report import FLOW, PREFILL_POOL, LaneId, find_bottleneck, stage_load
from tokenbus.infra.diagnostics.backlog.traffic import Span, Traffic, Wait, busy_time, in_order, wait_stats
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.schemas.ids import new_request_id, partition_of
from tokenbus.schemas.outputs import BatchTokenIDOutput, Extras, Finish
from tokenbus.schemas.pools import PoolStatus
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import GenerateOptions
from tokenbus.schemas.status import EngineStatus


def verdict_on(lags, states=None):
    stages = []
    for stage in FLOW:
        lag = lags.get(stage, 0.001)
        lane = Lane(name="0", depth=1, oldest=lag, rate=1.0, lag=lag)
        stages.append(stage_load(stage, (states or {}).get(stage, "up"), 1, "messages", [lane]))
    return find_bottleneck(stages, 100.0)


@pytest.mark.parametrize(
    ("lags", "states", "blamed"),
    [
        ({}, {}, None),
        ({"executor": 0.05, "gateway": 0.08}, {}, None),
        ({"tokenizer": 3.0, "executor": 0.3}, {}, "tokenizer"),
        ({"executor": 30.0, "detokenizer": 0.3}, {}, "executor"),
        ({"executor": 1.5, "output-processor": 1.0}, {}, "output-processor"),
        ({"executor": 300.0, "gateway": 5.0}, {}, "gateway"),
        ({"executor": 30.0}, {"detokenizer": "silent"}, "detokenizer"),
        ({"detokenizer": 9.0}, {"tokenizer": "starting", "detokenizer": "silent"}, "detokenizer"),
        ({}, {"executor": "paused"}, "executor"),
        ({"tokenizer": 9.0}, dict.fromkeys(FLOW, "silent"), None),
    ],
)
def test_the_verdict(lags, states, blamed):
    assert verdict_on(lags, states).stage == blamed


@pytest.mark.parametrize(("prefill_lag", "pool"), [(3.0, "prefill"), (0.2, "decode")])
def test_the_verdict_names_the_pool_though_the_queue_grows_for_either(prefill_lag, pool):
    lags = {"jobs": 30.0, PREFILL_POOL: prefill_lag}
    lanes = [Lane(name=name, depth=2, oldest=lag, rate=1.0, lag=lag) for name, lag in lags.items()]
    load = replace(stage_load("executor", "up", 2, "jobs", lanes), pools={"prefill": 1, "decode": 1})
    assert (find_bottleneck([load], 100.0).pool, load.depth, load.rate) == (pool, 4, 1.0)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 15)), max_size=12))
def test_a_tally_equals_looking_at_every_moment(pairs):
    waits, span = [Wait(since, since + length) for since, length in pairs], Span(5, 25)
    ages = [[tick + 0.5 - w.since for w in waits if w.since < tick + 0.5 < w.until] for tick in range(5, 25)]
    found = wait_stats(waits, span)
    assert found.area == pytest.approx(sum(max(now, default=0) for now in ages))
    assert found.depth == max(map(len, ages))
    assert found.done == sum(5 <= wait.until < 25 for wait in waits)
    assert busy_time(waits, span) == sum(map(bool, ages))


def test_what_was_overtaken_waited_no_longer_than_what_overtook_it():
    slow_client, given_up = Wait(1, 60), Wait(2, 2, served=False)
    assert [wait.until for wait in in_order([Wait(3, 4), slow_client, given_up, Wait(5)])] == [
        4,
        2,
        4,
        math.inf,
    ]


def judged(rid, offset, *, finish=False):
    batch = rows([rid], offset, kind=BatchTokenIDOutput, reasoning_tokens=[0])
    batch.extras[0] = Extras(finish=Finish(reason="stop")) if finish else None
    return batch


def test_rows_past_a_finish_wait_for_nothing_and_unread_ones_wait_still():
    ended = new_rid()
    number = partition_of(ended, PARTITIONS)
    unread = next(rid for rid in iter(new_rid, None) if partition_of(rid, PARTITIONS) == number)
    traffic = Traffic(0, PARTITIONS)
    for at, batch in [
        (1, rows([ended], 0)),
        (2, rows([ended], 1)),
        (4, rows([ended], 2)),
        (9, rows([unread])),
    ]:
        traffic.add(SAMPLED, at, batch)
    traffic.add(TOKENS, 3, judged(ended, 0, finish=True))
    waits = traffic.waits()[LaneId("output-processor", str(number))]
    assert [wait[:2] for wait in waits] == [(1, 3), (2, 3), (4, 4), (9, math.inf)]


def lanes_of(report, stage):
    return {lane.name: lane for load in report.stages if load.stage == stage for lane in load.lanes}


@pytest.mark.anyio
async def test_a_partitions_depth_is_its_own_messages_and_not_a_difference_of_positions(bus):
    rids = [new_rid() for _ in range(40)]
    stored = [(await bus.send(rows([rid])), partition_of(rid, PARTITIONS)) for rid in rids]
    reached = {number: 5 + 7 * number for number in range(PARTITIONS)}
    membership = await bus.membership()
    async with running(beat(bus, "output-processor", "one", CARD, lambda: Vitals(partitions=reached))):
        await eventually(membership.workers)
        lanes = lanes_of(await Meter(bus, membership).measure(), "output-processor")
    assert {int(name): lane.depth for name, lane in lanes.items()} == {
        number: sum(own == number and position > reached[number] for position, own in stored)
        for number in range(PARTITIONS)
    }


@pytest.mark.anyio
async def test_jobs_that_an_executor_holds_without_a_slot_count_and_running_ones_do_not(bus):
    async def three():
        return 3

    for _ in range(2):
        await bus.send(job())
    running_were_sent = time.time()
    for _ in range(3):
        await bus.send(job())
    deliveries = bus.puller(JOBS).deliveries(three)
    held = [await anext(deliveries) for _ in range(3)]
    vitals = Vitals(tables={"jobs": 3, "samples": 3}, engine=EngineStatus(running=2, waiting=1))
    membership = await bus.membership()
    meter = Meter(bus, membership)
    assert lanes_of(await meter.measure(), "executor")["jobs"].depth == 5  # as if their holder were dead
    async with running(beat(bus, "executor", "one", CARD, lambda: vitals)):
        await eventually(membership.workers)
        report = await meter.measure()
    await deliveries.aclose()
    lane = lanes_of(report, "executor")["jobs"]
    assert lane.depth == 3
    assert (
        running_were_sent <= report.until - lane.oldest == pytest.approx(held[2].stored_time, abs=1e-4, rel=0)
    )


@pytest.mark.anyio
async def test_a_long_step_of_the_prefill_pool_counts_only_without_a_decode_pool(bus):
    def member(pool, **load):
        vitals = Vitals(engine=EngineStatus(**load), pool=PoolStatus(name=pool))
        return running(beat(bus, "executor", pool, CARD, lambda: vitals))

    membership = await bus.membership()
    meter = Meter(bus, membership)
    async with member("prefill", running=1):
        await eventually(membership.workers)
        await meter.measure()
        assert lanes_of(await meter.measure(), "executor")["steps"].oldest > 0
        async with member("decode"):
            await eventually(lambda: len(membership.executors()) == 2)
            assert lanes_of(await meter.measure(), "executor")["steps"].oldest == 0


@pytest.mark.anyio
async def test_a_window_with_too_many_messages_is_sampled_to_the_same_verdict(bus):
    since, rid = time.time(), new_rid()
    for offset in range(300):
        await bus.send(rows([rid], offset))
        await bus.send(judged(rid, offset, finish=offset == 299))
        await asyncio.sleep(0.002)
    whole, sampled = [await look_back(bus, since, time.time(), budget) for budget in (300, 50)]
    assert whole.coverage == 1 > sampled.coverage
    assert whole.verdict.stage == sampled.verdict.stage == "detokenizer"
    assert whole.tokens_per_second * (whole.until - whole.since) == pytest.approx(300)
    assert lanes_of(whole, "detokenizer")[str(partition_of(rid, PARTITIONS))].depth == 300


@pytest.mark.anyio
async def test_a_gateways_lag_is_that_of_the_few_messages_that_its_records_date(bus):
    began, rid = time.time(), new_request_id()
    common = {"route": ROUTE, "partition": 0, "num_prompts": 1, "n": 1, "seed": 0, "priority": 0, "grace": 0}
    common |= {"options": GenerateOptions(), "lifetime": "plain", "id_prefix": "cmpl", "deadline": 0}
    await bus.send(rows([f"{rid}0000"], offset=9))
    await bus.send(RequestRecord(rid=rid, received_time=began, tokenized_time=began - 1, **common))
    (gateway,) = lanes_of(await look_back(bus, began - 60, time.time()), "gateway").values()
    assert 1 <= gateway.lag == gateway.oldest <= time.time() - began + 1
