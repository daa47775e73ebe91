import asyncio
import multiprocessing
import os
import threading

import pytest

from tests.messages import CARD, ROUTE, tokenize_request
from tests.rig import eventually, running
from tokenbus.infra.bus import REQUESTS, TEXT, Bus
from tokenbus.infra.bus.queue import CONSUMER_CONFIG
from tokenbus.infra.runtime import queue_stage
from tokenbus.infra.runtime.queue_stage import QueueStage
from tokenbus.infra.settings import Settings
from tokenbus.schemas.requests import TokenizerVerdict

pytestmark = pytest.mark.anyio


def accept_or_die(request, _position):
    if request.prompt.text == "poison":
        os._exit(9)
    return [TokenizerVerdict(rid=request.rid, route=request.route)]


def serve(settings):
    async def run():
        await QueueStage(await Bus.connect(settings, "tokenizer"), CARD, accept_or_die).run(lambda: None)

    queue_stage.RENEW_INTERVAL = 0.05
    asyncio.run(run())


async def stored(bus, stream):
    return (await bus.link.js.stream_info(stream)).state.messages


async def test_a_request_that_kills_tokenizers_fails_alone(broker):
    settings = Settings(nats_url=broker, model=os.urandom(4).hex())
    bus, failures, processes = await Bus.connect(settings, "test"), {}, []
    await bus.link.js.add_consumer(bus.layout.stream(REQUESTS), CONSUMER_CONFIG.evolve(ack_wait=0.3))
    requests = [tokenize_request(text) for text in ("before", "poison", "after", "last")]
    for request in requests:
        await bus.send(request)

    async def listen():
        async for _, verdict in await bus.follow(TEXT, ROUTE, after=0):
            failures[verdict.rid] = failures.get(verdict.rid) or verdict.failure

    try:
        async with running(listen()):
            while len(failures) < len(requests):
                processes.append(multiprocessing.get_context("spawn").Process(target=serve, args=(settings,)))
                processes[-1].start()
                await eventually(lambda: processes[-1].exitcode or len(failures) == len(requests))
        codes = [failures[request.rid] and failures[request.rid].code for request in requests]
        assert codes == [None, "quarantined", None, None]
        assert await stored(bus, f"KV_{bus.layout.state}") == 0
    finally:
        processes[-1].kill()
        await bus.close()


async def test_a_draining_tokenizer_finishes_what_it_holds_and_takes_no_more(bus):
    begun, release = threading.Event(), threading.Event()

    def slow(request, position):
        begun.set()
        release.wait(30)
        return accept_or_die(request, position)

    stage = QueueStage(bus, CARD, slow)
    task = asyncio.create_task(stage.run(lambda: None))
    await bus.send(tokenize_request("held"))
    await eventually(begun.is_set)
    stage.drain()
    await eventually(lambda: not bus.link.on_reconnect - {bus._redeclare})  # its inbox has closed
    await bus.send(tokenize_request("late"))
    release.set()
    await task
    assert (await bus.end_of(TEXT), (await bus.backlog()).requests) == (1, 1)
