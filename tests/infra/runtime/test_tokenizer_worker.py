import asyncio
import os
import sys
import threading
from contextlib import aclosing
from functools import partial

import pytest

from tests.infra.bus.test_queue import one
from tests.support.messages import CARD, ROUTE, job, tokenize_request
from tests.support.servers import eventually, running, take
from tokenbus.infra.bus import JOBS, REQUESTS, TEXT, Bus, notices
from tokenbus.infra.bus.subqueues import CONSUMER_CONFIG, open_subqueues
from tokenbus.infra.runtime import heartbeat
from tokenbus.infra.runtime.tokenizer_worker import (
    BATCH_SLICE,
    LARGE_BATCH,
    LARGE_BYTES,
    MAX_HELD,
    TokenizerWorker,
)
from tokenbus.infra.settings import Settings
from tokenbus.schemas.records import Withdrawal
from tokenbus.schemas.requests import TokenizerVerdict

pytestmark = pytest.mark.anyio


def run(stage):
    return running(stage.run(lambda: None))


def accept(request):
    return [TokenizerVerdict(rid=request.rid, route=request.route)]


async def is_empty(bus, queue):
    return (await bus.link.js.stream_info(bus.streams.stream(queue))).state.messages == 0


async def test_heartbeats_go_on_during_a_slow_request_and_say_when_it_has_stalled(bus, monkeypatch):
    release = threading.Event()

    def slow(request):
        release.wait(30)
        return accept(request)

    membership = await bus.membership()
    assert membership.problems()["tokenizer"] == "silent"
    async with run(TokenizerWorker(bus, CARD, slow)):
        assert await membership.card() == CARD
        await bus.send(tokenize_request("slow"))
        await eventually(lambda: membership.workers()[0].activity == "working")
        assert "tokenizer" not in membership.problems()
        monkeypatch.setattr(heartbeat, "STALLED_AFTER", 0)
        await eventually(lambda: membership.problems().get("tokenizer") == "stalled")
        assert not await is_empty(bus, REQUESTS)
        release.set()
        await eventually(partial(is_empty, bus, REQUESTS))
        assert await bus.end_of(TEXT) == 1


async def test_a_request_that_breaks_the_tokenizer_fails_alone(bus):
    def fragile(request):
        assert request.prompt.text != "bad"
        return accept(request)

    replies = aiter(await bus.follow(TEXT, ROUTE))
    bad, good = tokenize_request("bad"), tokenize_request("good")
    async with run(TokenizerWorker(bus, CARD, fragile)):
        for request in (bad, good):
            await bus.send(request)
        failures = {verdict.rid: verdict.failure for _, verdict in await take(replies, 2)}
        assert (failures[bad.rid].status, failures[good.rid]) == (500, None)
        await eventually(partial(is_empty, bus, REQUESTS))


WORKER = """
import asyncio, os, sys
from tests.support.messages import CARD
from tokenbus.infra.bus import Bus
from tokenbus.infra.runtime import tokenizer_worker
from tokenbus.infra.settings import Settings
from tokenbus.schemas.requests import TokenizerVerdict

def accept_or_die(request):
    if request.prompt.text == "poison":
        os._exit(9)
    return [TokenizerVerdict(rid=request.rid, route=request.route)]

async def run():
    bus = await Bus.connect(Settings(nats_url=sys.argv[1], model=sys.argv[2]), "tokenizer")
    await tokenizer_worker.TokenizerWorker(bus, CARD, accept_or_die).run(lambda: None)

tokenizer_worker.RENEW_INTERVAL = 0.05
asyncio.run(run())
"""


async def stored(bus, stream):
    return (await bus.link.js.stream_info(stream)).state.messages


async def test_a_request_that_kills_tokenizers_fails_alone(broker, pytestconfig):
    settings = Settings(nats_url=broker, model=os.urandom(4).hex())
    bus, failures, processes = await Bus.connect(settings, "test"), {}, []
    await bus.link.js.add_consumer(bus.streams.stream(REQUESTS), CONSUMER_CONFIG.evolve(ack_wait=0.3))
    requests = [tokenize_request(text) for text in ("before", "poison", "after", "last")]
    for request in requests:
        await bus.send(request)

    async def listen():
        async for _, verdict in await bus.follow(TEXT, ROUTE, after=0):
            failures[verdict.rid] = failures.get(verdict.rid) or verdict.failure

    try:
        async with running(listen()):
            while len(failures) < len(requests):
                command = [sys.executable, "-c", WORKER, broker, settings.model]
                processes.append(await asyncio.create_subprocess_exec(*command, cwd=pytestconfig.rootpath))
                await eventually(lambda: processes[-1].returncode or len(failures) == len(requests))
        codes = [failures[request.rid] and failures[request.rid].code for request in requests]
        assert codes == [None, "quarantined", None, None]

        async def no_trial_is_left():  # A request whose short lease ran out may be on trial once more.
            return await stored(bus, f"KV_{bus.streams.state}") == 0

        await eventually(no_trial_is_left)
    finally:
        if processes[-1].returncode is None:
            processes[-1].kill()
            await processes[-1].wait()
        await bus.close()


async def test_a_draining_tokenizer_finishes_what_it_holds_and_takes_no_more(bus):
    begun, release = threading.Event(), threading.Event()

    def slow(request):
        begun.set()
        release.wait(30)
        return [TokenizerVerdict(rid=request.rid, route=request.route)]

    stage = TokenizerWorker(bus, CARD, slow)
    task = asyncio.create_task(stage.run(lambda: None))
    await bus.send(tokenize_request("held"))
    await eventually(begun.is_set)
    stage.drain()
    await eventually(lambda: not bus.link.on_reconnect - {bus._redeclare})  # its inbox has closed
    await bus.send(tokenize_request("late"))
    release.set()
    await task
    assert (await bus.end_of(TEXT), (await bus.backlog()).requests) == (1, 1)


class Gate:
    """A handler that notes each request, and keeps those that begin with "wait" until it is opened."""

    def __init__(self):
        self.begun, self.opened = [], threading.Event()

    def __call__(self, request):
        self.begun.append(request.rid)
        assert not request.prompt.text.startswith("wait") or self.opened.wait(60)
        return accept(request)


@pytest.mark.parametrize("padding", [0, LARGE_BYTES, 2**20], ids=["slow", "large", "spilled"])
async def test_a_plain_request_passes_costly_ones(bus, padding):
    gate, replies, plain = Gate(), aiter(await bus.follow(TEXT, ROUTE)), tokenize_request("plain")
    for _ in range(MAX_HELD + 2):
        await bus.send(tokenize_request("wait" + " " * padding))
    await bus.send(plain)
    async with run(TokenizerWorker(bus, CARD, gate, lambda request: request.prompt.text == "wait")):
        [(_, first)] = await take(replies, 1)
        gate.opened.set()
        assert first.rid == plain.rid
        assert not any(verdict.failure for _, verdict in await take(replies, MAX_HELD + 2))

        async def objects_are_deleted():
            return (await bus.link.js.stream_info(f"OBJ_{bus.streams.objects}")).state.bytes < 2**20

        await eventually(objects_are_deleted)


async def test_a_key_does_not_wait_for_the_requests_of_another(bus):
    gate, other, membership = Gate(), tokenize_request("other", subqueue=1), await bus.membership()
    await open_subqueues(bus.link, 2)
    for _ in range(100):
        await bus.send(tokenize_request("wait"))
    async with run(TokenizerWorker(bus, CARD, gate)):
        await eventually(lambda: gate.begun)
        await bus.send(other)
        await eventually(lambda: any(it.tables["requests"] > MAX_HELD for it in membership.workers()))
        gate.opened.set()
        await eventually(partial(is_empty, bus, REQUESTS))
    assert gate.begun.index(other.rid) == 1


async def test_a_request_whose_client_has_left_is_not_tokenized(bus):
    gate, requests = Gate(), [tokenize_request("wait") for _ in range(MAX_HELD + 4)]
    worker = TokenizerWorker(bus, CARD, gate)
    async with run(worker):
        for request in requests:
            await bus.send(request)
        await eventually(lambda: gate.begun)
        await notices.announce(bus, Withdrawal(rids=[request.rid for request in requests[1:-1]]))
        await eventually(lambda: requests[1].rid in worker._abandoned)
        gate.opened.set()
        await eventually(partial(is_empty, bus, REQUESTS))
    assert gate.begun == [requests[0].rid, requests[-1].rid]


@pytest.mark.parametrize("ending", ["executors take it", "the tokenizer drains"])
async def test_a_later_job_comes_between_those_of_a_large_batch(bus, ending):
    batch, later = [job() for _ in range(LARGE_BATCH + 1)], job()
    worker = TokenizerWorker(bus, CARD, lambda request: [*accept(request), *batch])

    async def has_jobs(count):
        return await bus.end_of(JOBS) >= count

    async with run(worker), aclosing(bus.puller(JOBS).deliveries(one)) as deliveries:
        await bus.send(tokenize_request("a batch"))
        await eventually(partial(has_jobs, 2 * BATCH_SLICE))
        await bus.send(later)
        assert not await is_empty(bus, REQUESTS)
        if ending == "the tokenizer drains":
            worker.drain()
            await eventually(partial(has_jobs, len(batch) + 1))
        taken = []
        while len(taken) <= len(batch):
            [delivery] = await take(deliveries, 1)
            await delivery.ack()
            taken.append(delivery.message)
        await eventually(partial(is_empty, bus, REQUESTS))
    assert taken == [*batch[: 2 * BATCH_SLICE], later, *batch[2 * BATCH_SLICE :]]
