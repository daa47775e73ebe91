import threading
from functools import partial

import pytest

from tests.support.messages import CARD, ROUTE, new_rid, rows, tokenize_request
from tests.support.servers import eventually, running, take
from tokenbus.infra.bus import CONTROL, REQUESTS, TEXT, TOKENS
from tokenbus.infra.runtime import heartbeat
from tokenbus.infra.runtime.log_stage import LogStage
from tokenbus.infra.runtime.tokenizer_worker import TokenizerWorker
from tokenbus.schemas.control import EndThinkingReq, StopReq
from tokenbus.schemas.outputs import BatchTokenIDOutput
from tokenbus.schemas.requests import TokenizerVerdict

pytestmark = pytest.mark.anyio


def run(stage):
    return running(stage.run(lambda: None))


def accept(request):
    return [TokenizerVerdict(rid=request.rid, route=request.route)]


async def is_empty(bus, queue):
    return (await bus.link.js.stream_info(bus.streams.stream(queue))).state.messages == 0


class StopAtOne:
    """An output stage whose samples finish at offset 1."""

    def __init__(self, seen):
        self.seen, self.live = seen, set()

    def __len__(self):
        return len(self.live)

    def snapshot(self):
        return b""

    def handle(self, message, position, stored):
        self.seen.append(position)
        if isinstance(message, EndThinkingReq):
            return [message]
        [rid], [offset] = message.rids, message.offsets
        judged = rows([rid], offset, kind=BatchTokenIDOutput, reasoning_tokens=[0])
        self.live ^= {rid}
        return [StopReq(rids=[rid]), judged] if offset else [judged]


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


async def test_executors_are_told_to_stop_only_once_the_finish_is_stored(bus):
    rid, js = new_rid(), bus.link.js
    control = aiter(await bus.follow(CONTROL))
    tokens = (await js.stream_info(bus.streams.stream(TOKENS))).config
    await js.delete_stream(tokens.name)
    async with run(LogStage(bus, "output-processor", CARD, partial(StopAtOne, []))):
        await bus.send(rows([rid], offset=1))
        await eventually(lambda: bus.outbox.stuck_for > 0.2)
        assert await bus.end_of(CONTROL) == 0
        await js.add_stream(tokens)
        assert await take(control, 1) == [(1, StopReq(rids=[rid]))]
        assert await bus.end_of(TOKENS) == 1

        order = EndThinkingReq(rid=rid, route=ROUTE, rids=[rid])
        await bus.send(order)
        assert await take(control, 1) == [(2, order)]
