"""Which jobs an executor takes, and what becomes of those that were only waiting when it died."""

import asyncio
from collections import Counter

import pytest

from tests.stages.executor.fleet import LEASE, fleet_of
from tests.stages.executor.harness import random_tokens, save_model
from tests.stages.executor.io.test_takeover import job
from tests.support.servers import eventually
from tokenbus.infra.bus import JOBS, notices
from tokenbus.infra.bus.subqueues import CONSUMER_CONFIG, open_batch_subqueue, open_subqueues
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.ids import request_id_of
from tokenbus.schemas.params import BATCH_PRIORITY
from tokenbus.schemas.records import Withdrawal
from tokenbus.schemas.requests import BATCH_SUBQUEUE

pytestmark = pytest.mark.anyio

CACHE_FOR_TWO = {"slots": 64, "blocks": 18}
"""For two jobs of `long_jobs`."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    save_model(path)
    return path


@pytest.fixture
async def fleet(broker, folder):
    async with fleet_of(broker, folder) as running:
        yield running


def long_jobs(count, max_tokens=40, **fields):
    return [
        job(max_tokens, prompt=random_tokens(140 - max_tokens, seed, 190), **fields) for seed in range(count)
    ]


async def send(fleet, jobs):
    for one in jobs:
        await fleet.bus.send(one)


async def advance(fleet, streams):
    known = [len(reply.tokens) for reply in fleet.of(*streams)]
    await eventually(
        lambda: all(len(reply.tokens) > n + 2 for reply, n in zip(fleet.of(*streams), known, strict=True))
    )


async def some_run(fleet, jobs, count):
    """Of jobs that are taken together, any may begin first, since their claims are stored side by side."""
    await eventually(lambda: sum(len(reply.tokens) > 2 for reply in fleet.of(*jobs)) >= count)


@pytest.mark.parametrize("priority", [0, 1])
async def test_an_executor_that_joins_gets_its_share_of_what_the_first_cannot_hold(fleet, priority):
    jobs = long_jobs(48, max_tokens=12, priority=priority)
    await fleet.join(pace=0.03, **CACHE_FOR_TWO)
    await send(fleet, jobs)
    await eventually(lambda: any(reply.tokens for reply in fleet.of(*jobs)))
    _, second = await fleet.join(pace=0.03, **CACHE_FOR_TWO)
    await fleet.finish(*jobs)
    assert 16 <= Counter(claim.executor for claim in fleet.claims)[second] <= 32


async def test_jobs_that_share_a_prefix_fill_the_batch_of_a_cache_that_would_hold_two_apart(fleet):
    prompt = random_tokens(224, 0, 190)
    jobs = [job(15, prompt=[*prompt, last]) for last in range(16)]
    await send(fleet, jobs)
    await fleet.join(blocks=32, pace=0.1)
    await eventually(lambda: all(reply.tokens for reply in fleet.of(*jobs)))
    assert not any(reply.finish for reply in fleet.of(*jobs))


@pytest.mark.parametrize("sizes", [{"slots": 2}, CACHE_FOR_TWO], ids=["slots", "cache"])
async def test_interrupted_streams_go_on_before_waiting_jobs_begin(fleet, sizes):
    streams, waiting = long_jobs(2), long_jobs(22, max_tokens=2)[2:]
    first, _ = await fleet.join(pace=0.05, **sizes)
    await send(fleet, streams)
    await advance(fleet, streams)
    await send(fleet, waiting)
    await advance(fleet, streams)
    first.kill()
    await asyncio.sleep(2 * LEASE)
    await fleet.join(pace=0.02, **sizes)
    await advance(fleet, streams)
    assert not any(reply.tokens for reply in fleet.of(*waiting))
    await fleet.finish(*streams, *waiting)


async def test_interrupted_streams_displace_later_jobs_that_began_before_their_leases_ran_out(fleet):
    await fleet.bus.link.js.add_consumer(fleet.bus.streams.stream(JOBS), CONSUMER_CONFIG)
    streams, later = (
        [job(240, received_time=1.0) for _ in range(2)],
        [job(240, received_time=2.0) for _ in range(20)],
    )
    first, _ = await fleet.join(slots=2, pace=0.05)
    await send(fleet, streams)
    await advance(fleet, streams)
    await send(fleet, later)
    await advance(fleet, streams)
    first.kill()
    await fleet.join(slots=2, pace=0.05)
    await eventually(lambda: any(reply.tokens for reply in fleet.of(*later)))
    await advance(fleet, streams)
    assert not any(reply.finish for reply in fleet.of(*later))


async def test_jobs_that_only_waited_through_crashes_are_no_suspects(fleet):
    jobs = long_jobs(6, max_tokens=100)
    await send(fleet, jobs)

    def tokens():
        return sum(len(reply.tokens) for reply in fleet.of(*jobs))

    for crashes in (1, 2):
        process, _ = await fleet.join(slots=2, pace=0.1)
        await eventually(lambda: len(fleet.claims) >= crashes * len(jobs))  # noqa: B023
        known = tokens()
        await eventually(lambda: tokens() > known + 4)  # noqa: B023
        process.kill()
        await asyncio.sleep(2 * LEASE)
    innocent = {one.rid for one in jobs if not fleet.replies[one.rid].tokens}
    await fleet.join()
    await fleet.finish(*jobs)
    assert innocent and not innocent & {note.rid for note in fleet.notes if note.event == "alone"}


@pytest.mark.parametrize(("sizes", "priority"), [({"slots": 2}, 0), ({"slots": 2}, 9), (CACHE_FOR_TWO, 0)])
async def test_a_key_does_not_wait_for_the_jobs_of_another(fleet, sizes, priority):
    await open_subqueues(fleet.bus.link, 2)
    flood = long_jobs(100, max_tokens=100, priority=priority, tenant="a")
    others = [job(2, tenant="b", subqueue=1) for _ in range(3)]
    await send(fleet, flood)
    await fleet.join(pace=0.2, **sizes)
    await some_run(fleet, flood, 2)
    await send(fleet, others)
    await eventually(lambda: all(reply.finish for reply in fleet.of(*others)))
    assert not any(reply.finish for reply in fleet.of(*flood))


async def test_live_jobs_take_every_slot_from_a_backlog_of_batch_work(fleet):
    await open_batch_subqueue(fleet.bus.link)
    lines = long_jobs(30, max_tokens=100, priority=BATCH_PRIORITY, subqueue=BATCH_SUBQUEUE)
    await send(fleet, lines)
    await fleet.join(pace=0.2, slots=4)
    await some_run(fleet, lines, 1)
    await send(fleet, live := long_jobs(4, max_tokens=100))
    await advance(fleet, live)
    assert not any(reply.finish for reply in fleet.of(*lines, *live))


async def test_a_job_does_not_wait_for_all_the_samples_of_another(fleet):
    wide, small = job(200, n=100), job(2)
    await fleet.join(slots=4, pace=0.05)
    await fleet.bus.send(wide)
    await eventually(lambda: any(reply.tokens for reply in fleet.of(wide)))
    await fleet.bus.send(small)
    await eventually(lambda: fleet.replies[small.rid].finish)
    assert not any(reply.finish for reply in fleet.of(wide))


@pytest.mark.parametrize("how", ["aborted before the executor began", "aborted", "withdrawn"])
async def test_nothing_abandoned_is_prefilled(fleet, how):
    first, *abandoned, last = [job(240), *long_jobs(30), job(2)]

    async def abort(jobs):
        for one in jobs:
            await fleet.bus.send(AbortReq(rid=request_id_of(one.rid), route=one.route, rids=[one.rid]))
        await eventually(lambda: all(reply.finish for reply in fleet.of(*jobs)))

    await send(fleet, [first, *abandoned, last])
    if how == "aborted before the executor began":
        await abort(abandoned)
    _, name = await fleet.join(slots=1, pace=0.05)
    await advance(fleet, [first])
    if how == "withdrawn":
        await notices.announce(fleet.bus, Withdrawal(rids=[request_id_of(one.rid) for one in abandoned]))
    else:
        await abort(abandoned)
    await advance(fleet, [first])
    await abort([first])
    await eventually(lambda: fleet.replies[last.rid].finish)
    await fleet.membership.refresh(0.2)
    await eventually(lambda: not fleet.status(name).engine.running)
    assert fleet.status(name).engine.prompt_tokens == len(first.input_ids) + len(last.input_ids)
    assert len(fleet.claims) < len(abandoned)
    await abort(abandoned)
