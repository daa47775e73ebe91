"""Where jobs run when several executors have caches. The test's own router stands in for a tokenizer's."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from tests.stages.executor.fleet import fleet_of
from tests.stages.executor.harness import random_tokens, save_model
from tests.stages.executor.hybrids import save_published
from tests.stages.executor.io.test_takeover import job
from tests.support.servers import eventually, frozen, running
from tokenbus.infra.bus.subqueues import open_subqueues
from tokenbus.infra.runtime.router import Router
from tokenbus.schemas.codec import decode
from tokenbus.schemas.orders import FlushCacheReqInput
from tokenbus.schemas.prefixes import DIGEST_BYTES
from tokenbus.schemas.requests import Destination

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    save_model(path)
    return path


@pytest.fixture
async def fleet(broker, folder):
    async with fleet_of(broker, folder) as fleet:
        yield fleet


@asynccontextmanager
async def routing(fleet, executors, **sizes):
    for _ in range(executors):
        await fleet.join(**sizes)
    router, asks = Router(fleet.bus), await fleet.bus.link.nc.subscribe(fleet.bus.streams.adverts_wanted)
    async with running(router.run()):
        await eventually(lambda: len(router.executors) == executors)
        if executors > 1:
            await asks.next_msg(30)
        yield router


async def overhear_adverts(fleet):
    async def hear(msg):
        sent.append(decode(msg.data))

    sent = []
    await fleet.bus.link.nc.subscribe(fleet.bus.streams.adverts, cb=hear)
    return sent


def executor_of(fleet, one):
    [name] = [claim.executor for claim in fleet.claims if claim.rid == one.rid]
    return name


def last_executor_of(fleet, one):
    return [claim.executor for claim in fleet.claims if claim.rid == one.rid][-1]


def savings_of(router, prompt, **fields):
    destination = router.route(job(prompt=prompt, **fields)).destination
    return destination.savings if destination else {}


def bound_for(name, one):
    return replace(one, destination=Destination(savings={name: 1000}))


async def run(fleet, one):
    await fleet.bus.send(one)
    await eventually(lambda: fleet.replies[one.rid].finish)
    return fleet.replies[one.rid]


async def begin(fleet, one):
    await fleet.bus.send(one)
    await eventually(lambda: fleet.replies[one.rid].tokens)


@pytest.mark.parametrize("executors", [2, 4])
async def test_chats_stay_with_their_caches_and_a_shared_prefix_is_spread(fleet, executors):
    async def chat(seed):
        history, ran_on = random_tokens(40, seed, 190), set()
        for turn in range(5):
            one = router.route(job(12, prompt=history))
            history = history + (await run(fleet, one)).tokens + random_tokens(24, turn, 190)
            ran_on.add(executor_of(fleet, one))
        return ran_on

    async def every_executor_has_had_a_chat():
        """A first turn runs wherever it is pulled, so one executor may get a whole wave of them."""
        homes.extend(await asyncio.gather(*map(chat, range(len(homes), len(homes) + 7))))
        return len(set.union(*homes)) == executors

    homes = []
    async with routing(fleet, executors, pace=0.01) as router:
        await eventually(every_executor_has_had_a_chat, 120)
        assert {len(ran_on) for ran_on in homes} == {1}

        shared, shares = random_tokens(128, 99, 190), Counter()
        for last in range(80):  # One at a time, so that no executor is ever busy.
            await run(fleet, one := router.route(job(1, prompt=[*shared, last], routing_key="same")))
            shares[executor_of(fleet, one)] += 1
        assert max(shares.values()) <= 1.3 * 80 / executors


async def test_only_what_an_executor_can_reuse_draws_a_job(fleet):
    sent = await overhear_adverts(fleet)
    prompt = random_tokens(200, 0, 190)
    async with routing(fleet, 2, blocks=18) as router:
        await run(fleet, first := job(1, prompt=prompt, cache_salt="a"))
        home = executor_of(fleet, first)
        assert await eventually(lambda: savings_of(router, prompt, cache_salt="a")) == {home: 192}
        assert savings_of(router, [*prompt[:100], *prompt], cache_salt="a") == {home: 96}
        assert not savings_of(router, prompt, cache_salt="b")

        await run(fleet, bound_for(home, job(1, prompt=prompt[::-1])))  # It leaves 5 blocks of the first.
        await eventually(lambda: savings_of(router, prompt[::-1]))
        assert savings_of(router, prompt, cache_salt="a") == {home: 80}

        await fleet.bus.send(FlushCacheReqInput(rid="flush", route="test"))
        await eventually(lambda: sum(len(advert.evicted) for advert in sent) == 24)
        assert not savings_of(router, prompt[::-1][:150])
    digests = [digest for advert in sent for digest in advert.digests]
    assert len(digests) == len(set(digests)) == 24, "a digest is sent only while its request runs"
    assert {len(digest) for digest in digests} == {DIGEST_BYTES}


async def test_a_hybrid_draws_a_job_only_where_it_has_a_state(broker, tmp_path):
    save_published(tmp_path, "dense")
    prompt = random_tokens(200, 0, 190)
    async with fleet_of(broker, tmp_path) as fleet, routing(fleet, 2) as router:
        await run(fleet, first := job(1, prompt=prompt))
        assert await eventually(lambda: savings_of(router, [*prompt, 1])) == {executor_of(fleet, first): 192}
        assert not savings_of(router, prompt[:150])


async def test_a_routing_key_gathers_jobs_before_anything_is_cached(fleet):
    async with routing(fleet, 2, pace=0.01) as router:
        prompt = random_tokens(200, 0, 190)
        jobs = [router.route(job(8, prompt=[*prompt, last], routing_key="key")) for last in range(3)]
        await asyncio.gather(*(run(fleet, one) for one in jobs))
        assert len({executor_of(fleet, one) for one in jobs}) == 1


async def test_one_executor_advertises_nothing(fleet):
    sent = await overhear_adverts(fleet)
    async with routing(fleet, 1) as router:
        one = job(40, prompt=random_tokens(100, 0, 190), routing_key="key")
        assert router.route(one) is one
        await run(fleet, one)
    assert not sent


async def test_no_job_waits_for_a_full_executor_while_another_has_room(fleet):
    names = [(await fleet.join(slots=1, pace=1.0))[1] for _ in range(3)]
    jobs = [bound_for(names[-1], job(240)) for _ in names]
    for one in jobs:
        await begin(fleet, one)
    assert {last_executor_of(fleet, one) for one in jobs} == set(names)


async def test_a_job_that_waits_for_a_slot_moves_to_an_executor_that_joins(fleet):
    _, full = await fleet.join(slots=1, pace=1.0)
    await begin(fleet, running_one := job(240))
    await fleet.bus.send(waiting := job(2))
    await eventually(lambda: any(claim.rid == waiting.rid for claim in fleet.claims))
    _, newcomer = await fleet.join(slots=1)
    await eventually(lambda: fleet.replies[waiting.rid].finish)
    assert (executor_of(fleet, running_one), last_executor_of(fleet, waiting)) == (full, newcomer)


async def test_a_backlog_is_routed_and_delays_no_other_key(fleet):
    await open_subqueues(fleet.bus.link, 2)
    names = [(await fleet.join(slots=8, pace=0.01))[1] for _ in range(2)]
    wanted = [names[draw % 2] for draw in random_tokens(160, 0)]
    flood = [bound_for(name, job(10 + index % 20, tenant="a")) for index, name in enumerate(wanted)]
    for one in flood:
        await fleet.bus.send(one)
    await run(fleet, bound_for(names[0], job(2, tenant="b", subqueue=1)))
    assert sum(bool(reply.finish) for reply in fleet.of(*flood)) < len(flood) / 2
    await fleet.finish(*flood)
    assert (
        sum(last_executor_of(fleet, one) == name for one, name in zip(flood, wanted, strict=True)) > 0.8 * 160
    )


@pytest.mark.parametrize("fate", ["frozen", "killed", "drained"])
async def test_a_job_runs_once_when_its_executor_is_gone(fleet, fate):
    process, gone = await fleet.join()
    _, other = await fleet.join()
    jobs = [bound_for(gone, job(4)) for _ in range(6)]
    if fate == "frozen":
        with frozen(process.pid):
            await asyncio.sleep(1.2)  # Its last pull has expired.
            await asyncio.gather(*(run(fleet, one) for one in jobs))
        await run(fleet, bound_for(gone, job(4)))  # It now reads the offers that it missed.
    else:
        (process.kill if fate == "killed" else process.terminate)()
        await asyncio.to_thread(process.join)
        await asyncio.gather(*(run(fleet, one) for one in jobs))
    await fleet.finish(*jobs)
    assert {executor_of(fleet, one) for one in jobs} == {other}


async def test_a_job_that_was_handed_over_is_renewed_and_outlives_its_executor(fleet):
    await fleet.join(pace=0.02)
    process, name = await fleet.join(pace=0.05)
    jobs = [bound_for(name, job(60)) for _ in range(4)]
    for one in jobs:
        await fleet.bus.send(one)
    await eventually(lambda: all(len(reply.tokens) > 25 for reply in fleet.of(*jobs)))  # two leases
    assert {executor_of(fleet, one) for one in jobs} == {name}
    process.kill()
    replies = await fleet.finish(*jobs)
    assert [reply.tokens for reply in replies] == [(await run(fleet, job(60))).tokens] * 4
