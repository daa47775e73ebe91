"""What a working pipeline does not do on demand. The test plays the workers."""

import asyncio

import pytest

from tests.gateway.stand import CRASH, STOP, arriving
from tokenbus.gateway.dispatch.state import STREAM_BUFFER_TOKENS

pytestmark = pytest.mark.anyio


async def begin(stand, gateway, **fields):
    call = gateway.http.build_request("POST", "/generate", json={"text": "Hi", "stream": True} | fields)
    head = asyncio.create_task(gateway.http.send(call, stream=True))
    request = await stand.next_request()
    await stand.accept(request)
    return request, (data async for _, data in arriving(await head))


async def test_a_failure_is_an_event_and_its_turn_cannot_be_continued(stand):
    gateway = await stand.gateway()
    session = (await gateway.http.post("/open_session", json={"capacity_of_str_len": 0})).json()
    request, events = await begin(stand, gateway, rid="broken", session_params={"id": session})
    await stand.say(request, (0, 0, "ab"))
    assert (await anext(events))["text"] == "ab"
    await stand.say(request, (0, 2, "", CRASH))
    error = {"message": "It broke.", "type": "server_error", "param": None, "code": 500}
    assert [data async for data in events] == [{"error": error}, "[DONE]"]

    after = {"text": "Go on", "session_params": {"id": session, "rid": "broken"}}
    refusal = await gateway.http.post("/generate", json=after)
    assert (refusal.status_code, "It broke." in refusal.json()["error"]["message"]) == (400, True)


async def test_output_that_is_held_for_a_long_interval_does_not_stall_the_stream(stand):
    gateway = await stand.gateway()
    request, events = await begin(
        stand, gateway, sampling_params={"stream_interval": 10 * STREAM_BUFFER_TOKENS}
    )
    size = STREAM_BUFFER_TOKENS + 1
    await stand.say(request, (0, 0, "a" * size), (0, size, "b" * size), (0, 2 * size, "c", STOP))
    only, done = [data async for data in events]
    assert (only["text"], done) == ("a" * size + "b" * size + "c", "[DONE]")
