"""A small request cannot make a gateway hold a huge reply, nor hold one for ever."""

import asyncio
import threading

import pytest
import uvicorn
from msgspec.structs import replace

from tests.e2e.bad_input.tiny import assert_unharmed
from tests.gateway.dispatch.test_state import LENGTH, feed, new_state
from tests.gateway.stand import CARD
from tests.support.messages import job
from tests.support.servers import eventually
from tokenbus.gateway.api.common.reply import THREADED_RENDER_LOGPROBS, render_whole
from tokenbus.gateway.dispatch import state as state_module
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.http import server as http_server
from tokenbus.infra.process.broker import free_port
from tokenbus.stages.tokenizer.validation import (
    MAX_PROMPT_LOGPROBS,
    MAX_RETURNED_TOKENS,
    Refusal,
    check_reply_size,
)

pytestmark = pytest.mark.anyio


def test_too_many_logprobs_of_prompts_are_refused_before_any_is_computed(tiny):
    body = {"prompt": [5] * 200, "n": 512, "max_tokens": 1, "prompt_logprobs": 20}
    reply = tiny.http.post("/v1/completions", json=body)
    assert reply.status_code == 400 and str(MAX_PROMPT_LOGPROBS) in reply.json()["error"]["message"]
    assert_unharmed(tiny)


def test_a_prompt_is_returned_only_so_often():
    at = replace(job(n=1024), input_ids=[1] * (MAX_RETURNED_TOKENS // 1024))
    check_reply_size([at], CARD, return_prompts=True)
    check_reply_size([at, job()], CARD, return_prompts=False)
    with pytest.raises(Refusal, match="echo"):
        check_reply_size([at, job()], CARD, return_prompts=True)


def test_a_large_reply_is_whole(tiny):
    body = {"prompt": [5] * 200, "n": 2, "max_tokens": 1, "echo": True, "logprobs": 1, "temperature": 0}
    small, large = (tiny.http.post("/v1/completions", json=body | {"n": n}).json() for n in (1, 83))
    assert THREADED_RENDER_LOGPROBS < 83 * 200
    tokens = [choice["logprobs"]["tokens"] for choice in large["choices"]]
    assert tokens == [small["choices"][0]["logprobs"]["tokens"]] * 83


async def test_a_whole_reply_fails_past_its_logprobs_and_a_stream_does_not(monkeypatch):
    monkeypatch.setattr(state_module, "MAX_WHOLE_LOGPROBS", 3)
    whole, streamed = new_state(), new_state()
    streamed.take()
    for state in (whole, streamed):
        feed(state, 0, [1, 2, 3])
        assert state.failure is None
        feed(state, 3, [4], finish=LENGTH)
    assert streamed.take()[0].token_ids == [1, 2, 3, 4]
    with pytest.raises(ApiError, match="Stream it"):
        await whole.joined()


@pytest.mark.parametrize("tokens", [THREADED_RENDER_LOGPROBS - 1, THREADED_RENDER_LOGPROBS])
async def test_only_a_large_reply_is_rendered_off_the_event_loop(tokens):
    class Renderer:
        def whole(self, deltas):
            return threading.current_thread()

    feed(state := new_state(), 0, [1] * tokens, finish=LENGTH)
    thread = await render_whole(state, Renderer(), await state.joined())
    assert (thread is threading.current_thread()) == (tokens < THREADED_RENDER_LOGPROBS)


async def test_a_client_that_stops_reading_is_cut_off(monkeypatch):
    monkeypatch.setattr(http_server, "MAX_UNREAD_SECONDS", 0.05)
    ended = asyncio.Event()

    async def app(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 200})
        for _ in range(64):
            await send({"type": "http.response.body", "body": bytes(2**20), "more_body": True})
        assert (await receive())["type"] == "http.disconnect"
        ended.set()

    port = free_port()
    config = uvicorn.Config(app, port=port, http=http_server.BoundedProtocol, lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve())
    await eventually(lambda: server.started)
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    await eventually(ended.is_set)
    writer.close()
    server.should_exit = True
    await serving
