"""Which jobs an executor takes, and what becomes of those that were only waiting when it died."""

import asyncio
from collections import Counter

import pytest

from tests.stages.executor.fleet import LEASE, fleet_of
from tests.stages.executor.harness import random_tokens, save_model
from tests.stages.executor.io.test_takeover import job
from tests.support.servers import eventually
from tokenbus.infra.bus import JOBS
from tokenbus.infra.bus.queue import CONSUMER_CONFIG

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


def long_jobs(count, max_tokens=40):
    return [job(max_tokens, prompt=random_tokens(140 - max_tokens, seed, 190)) for seed in range(count)]


async def send(fleet, jobs):
    for one in jobs:
        await fleet.bus.send(one)


async def advance(fleet, streams):
    known = [len(reply.tokens) for reply in fleet.of(*streams)]
    await eventually(
        lambda: all(len(reply.tokens) > n + 2 for reply, n in zip(fleet.of(*streams), known, strict=True))
    )


async def test_an_executor_that_joins_gets_its_share_of_what_the_first_cannot_hold(fleet):
    jobs = long_jobs(48)
    await fleet.join(pace=0.005, **CACHE_FOR_TWO)
    await send(fleet, jobs)
    await eventually(lambda: any(reply.tokens for reply in fleet.of(*jobs)))
    _, second = await fleet.join(pace=0.005, **CACHE_FOR_TWO)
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
