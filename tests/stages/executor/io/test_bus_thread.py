import asyncio
from contextlib import asynccontextmanager
from functools import partial
from queue import SimpleQueue

import pytest
from msgspec.structs import replace

from tests.support.messages import CARD, ROUTE, job, rows
from tests.support.servers import eventually, running, take
from tokenbus.infra.bus import CONTROL, JOBS, PARTITIONS, SAMPLED
from tokenbus.infra.bus.subqueues import LEASE
from tokenbus.infra.runtime import heartbeat
from tokenbus.infra.settings import Settings
from tokenbus.schemas.control import Claim, ClaimVerdict, EndThinkingReq, Progress, StopReq, output_spec
from tokenbus.schemas.ids import new_request_id, partition_of, request_id_of, sample_id
from tokenbus.schemas.status import EngineStatus
from tokenbus.stages.executor.io import bus_thread as bus_thread_module
from tokenbus.stages.executor.io import leases
from tokenbus.stages.executor.io.bus_thread import BusThread
from tokenbus.stages.executor.io.commands import UNLIMITED, Report, Start, expected_tokens
from tokenbus.stages.executor.io.takeover import HistoryReader

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def executor(bus, room, tokens=UNLIMITED, state_tokens=0):
    commands = SimpleQueue()
    bus_thread = BusThread(bus, CARD, "executor-1", commands, Settings())
    bus_thread.update(Report(room, None, EngineStatus(), token_limit=tokens, state_tokens=state_tokens))

    async def next_command():
        await eventually(lambda: not commands.empty())
        return commands.get()

    async with running(bus_thread.run(await bus.follow(CONTROL))):
        yield bus_thread, next_command


async def holds(bus, count):
    return (await bus.link.js.stream_info(bus.streams.stream(JOBS))).state.messages == count


async def test_an_executor_that_has_loaded_says_so_without_waiting_for_its_heartbeat(bus, monkeypatch):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_INTERVAL", 3600)
    membership = await bus.membership()
    bus_thread = BusThread(bus, CARD, "executor-1", SimpleQueue(), Settings())
    async with running(bus_thread.run(await bus.follow(CONTROL))):
        await eventually(lambda: membership.problems().get("executor") == "starting")
        bus_thread.update(Report(1, None, EngineStatus()))
        await eventually(lambda: "executor" not in membership.problems())


async def test_only_what_fits_is_taken_but_priority_is_taken_even_when_full(bus, monkeypatch):
    monkeypatch.setattr(bus_thread_module, "LOOK_AHEAD", 0)
    jobs, urgent = [job() for _ in range(5)], job(priority=1)
    for one in jobs:
        await bus.send(one)
    async with executor(bus, room=2) as (bus_thread, next_command):
        assert {(await next_command()).job.rid for _ in range(2)} == {one.rid for one in jobs[:2]}
        await bus.send(urgent)
        assert (await next_command()).job == urgent
        assert (await bus.backlog()).jobs == 3
        bus_thread.update(Report(4, None, EngineStatus()))
        assert (await next_command()).job == jobs[2]
        assert (await bus.backlog()).jobs == 2


async def test_the_cache_is_filled_without_a_step_and_a_full_one_still_takes_priority(bus):
    jobs, urgent = [job() for _ in range(50)], job(priority=1)
    for one in jobs:
        await bus.send(one)
    tokens = 40 * expected_tokens(urgent)
    async with executor(bus, room=64, tokens=tokens) as (bus_thread, next_command):
        assert {(await next_command()).job.rid for _ in range(40)} == {one.rid for one in jobs[:40]}
        await bus.send(urgent)
        bus_thread.update(Report(64, None, EngineStatus(), token_limit=tokens))
        assert (await next_command()).job == urgent
        assert (await bus.backlog()).jobs == 10


async def test_each_sample_counts_with_its_recurrent_state(bus):
    jobs, urgent = [job() for _ in range(8)], job(priority=1)
    for one in jobs:
        await bus.send(one)
    tokens = 5 * (expected_tokens(urgent) + 2000)
    async with executor(bus, room=64, tokens=tokens, state_tokens=2000) as (_, next_command):
        assert {(await next_command()).job.rid for _ in range(5)} == {one.rid for one in jobs[:5]}
        await bus.send(urgent)
        assert (await next_command()).job == urgent
        assert (await bus.backlog()).jobs == 3


async def test_a_stream_that_is_redelivered_behind_waiting_jobs_starts_before_them(bus, monkeypatch):
    monkeypatch.setattr(leases, "YIELD_TIMEOUT", 60)
    *waiting, stream, new = [job() for _ in range(4)]
    async with executor(bus, room=3) as (_, next_command):
        for one in (*waiting, stream):
            await bus.send(one)
            first = (await next_command()).attempt
    await bus.send(replace(rows([stream.rid], 0, [7]), attempts=[first]))
    await bus.send(new)
    await asyncio.sleep(LEASE + 0.5)
    async with executor(bus, room=8, tokens=expected_tokens(new)) as (_, next_command):
        await eventually(partial(logged, bus, 8))
        for one in (*waiting, stream):
            log = await bus.follow(SAMPLED, partition_of(one.rid, PARTITIONS), after=4)
            attempt = await anext(position async for position, claim in log if claim.rid == one.rid)
            known = {"first_attempt": first, "samples": [Progress(rid=one.rid, tokens=int(one is stream))]}
            await bus.send(ClaimVerdict(rid=one.rid, route=ROUTE, attempt=attempt, granted=True, **known))
        started = [(await next_command()).job.rid for _ in range(4)]
    assert started[0] == stream.rid and new.rid in started


async def test_the_attempt_is_the_claims_position_and_the_job_is_held_until_every_sample_stops(bus):
    work = job(n=2)
    rids = [sample.rid for sample in work.samples]
    log = aiter(await bus.follow(SAMPLED, partition_of(work.rid, PARTITIONS)))
    async with executor(bus, room=8) as (_, next_command):
        await bus.send(work)
        await bus.send(work)  # as a tokenizer does that repeats its work
        [(position, claim)] = await take(log, 1)
        assert (claim.rids, claim.executor) == (rids, "executor-1")
        assert await next_command() == Start(work, position)
        await bus.send(StopReq(rids=["another's", rids[0]]))
        assert await next_command() == StopReq(rids=rids[:1])
        assert await holds(bus, 2)
        await bus.send(StopReq(rids=rids))
        assert await next_command() == StopReq(rids=rids[1:])
        await eventually(partial(holds, bus, 0))
        assert await bus.end_of(SAMPLED) == 1


async def test_orders_that_overtake_the_claim_take_effect(bus):
    work = job(n=2)
    stopped, kept = work.samples
    order = EndThinkingReq(rid=work.rid, route=ROUTE, rids=[kept.rid])
    gate = asyncio.get_running_loop().create_future()
    partition = bus.streams.subject(SAMPLED, partition_of(work.rid, PARTITIONS))
    bus.outbox.put(partition, order, after=[gate])  # the claim waits behind this
    async with executor(bus, room=8) as (_, next_command):
        await bus.send(work)
        await eventually(lambda: len(bus.outbox) == 2)
        await bus.send(StopReq(rids=[stopped.rid]))
        await bus.outbox.put(bus.streams.subject(CONTROL), order)
        await eventually(lambda: bus.counters["received"] == 3)
        gate.set_result(0)
        assert (await next_command()).job.samples == [kept]
        assert await next_command() == order


async def test_a_job_is_renewed_until_the_engine_stalls_and_then_given_up(bus, monkeypatch):
    monkeypatch.setattr(bus_thread_module, "RENEW_INTERVAL", 0.02)
    renewals = await bus.link.nc.subscribe(f"$JS.ACK.{bus.streams.stream(JOBS)}.>")
    membership, work = await bus.membership(), job()
    async with executor(bus, room=1) as (bus_thread, next_command):
        await bus.send(work)
        await next_command()
        assert (await renewals.next_msg(30)).data == b"+WPI"
        bus_thread.update(Report(8, float("-inf"), EngineStatus()))
        assert await next_command() == StopReq(rids=[work.rid])
        await eventually(lambda: membership.problems().get("executor") == "stalled")
        async with executor(bus, room=1):
            await eventually(partial(logged, bus, 2))


async def test_a_job_whose_stop_never_comes_is_claimed_again(bus, monkeypatch):
    monkeypatch.setattr(bus_thread_module, "RENEW_INTERVAL", 0.02)
    monkeypatch.setattr(leases, "ANSWER_TIMEOUT", 0.1)
    work = job()
    log = aiter(await bus.follow(SAMPLED, partition_of(work.rid, PARTITIONS)))
    async with executor(bus, room=8) as (bus_thread, next_command):
        await bus.send(work)
        await next_command()
        bus_thread.update(Report(9, None, EngineStatus(), ended=[work.rid]))
        first, note, second, _, third = [message for _, message in await take(log, 5)]  # nor a verdict
        assert (first.optimistic, note.event, second.optimistic, third) == (True, "released", False, second)
        await eventually(partial(stops, bus, work))


async def test_the_end_of_a_job_that_went_back_is_not_taken_for_its_next_attempts(bus):
    work = job()
    log = aiter(await bus.follow(SAMPLED, partition_of(work.rid, PARTITIONS)))
    verdict = partial(ClaimVerdict, rid=work.rid, route=ROUTE, samples=[Progress(rid=work.rid, tokens=0)])
    async with executor(bus, room=8) as (bus_thread, next_command):
        await bus.send(work)
        await bus.send(verdict(attempt=(await next_command()).attempt, granted=False))
        assert await next_command() == StopReq(rids=[work.rid])
        (first, _), (second, _) = await take(log, 2)
        bus_thread.update(Report(9, None, EngineStatus(), ended=[work.rid]))
        await bus.send(verdict(attempt=second, first_attempt=first, granted=True))
        assert (await next_command()).attempt == second


async def stops(bus, work):
    await bus.send(StopReq(rids=[work.rid]))
    return await holds(bus, 0)


async def test_jobs_of_one_partition_are_read_back_in_one_scan(bus):
    rids = [sample_id(new_request_id(), 0)]
    rids += [sample_id(request_id_of(rids[0]), index) for index in range(1, 20)]
    verdicts, spec = [], output_spec(job(), CARD)
    for index, rid in enumerate(rids):
        claim = Claim(rid=rid, route=ROUTE, rids=[rid], executor="", spec=spec)
        first = await bus.send(claim)
        refused = await bus.send(replace(claim, optimistic=True))
        for attempt, offset, tokens in [(refused, 0, [99]), (first, 0, [index]), (first, 0, [index, 1])]:
            await bus.send(replace(rows([rid], offset, tokens), attempts=[attempt]))
        second = await bus.send(claim)
        for attempt, offset, tokens in [(first, 2, [99]), (second, 2, [2])]:
            await bus.send(replace(rows([rid], offset, tokens), attempts=[attempt]))
        known = {"first_attempt": first, "samples": [Progress(rid=rid, tokens=3)]}
        verdicts.append(
            ClaimVerdict(rid=rid, route=ROUTE, attempt=await bus.send(claim), granted=True, **known)
        )
    history_reader = HistoryReader(bus)
    async with running(history_reader.run()):
        outputs = await asyncio.gather(*map(history_reader.outputs, verdicts))
    assert outputs == [{rid: [index, 1, 2]} for index, rid in enumerate(rids)]
    assert bus.counters["received"] == await bus.end_of(SAMPLED)


async def logged(bus, count):
    return await bus.end_of(SAMPLED) >= count
