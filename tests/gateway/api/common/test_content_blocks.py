"""Both dialects when gateways die, clients leave and workers fail. The test decides every row."""

import asyncio

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.gateway.api.wire import events_in, strictly
from tests.gateway.stand import CRASH, STOP
from tests.support.servers import eventually
from tokenbus.gateway.dispatch.state import STREAM_BUFFER_TOKENS
from tokenbus.infra.bus import TEXT
from tokenbus.infra.bus.streams import ONGOING
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.outputs import Extras, Finish, ToolCallDelta

pytestmark = pytest.mark.anyio

ABORT = Extras(finish=Finish(reason="abort"))


def responses_of(gateway):
    url = f"http://127.0.0.1:{gateway.port}/v1"
    return openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0).responses


async def accepted(stand, call):
    """The request that a call puts on the bus, and what the call returns."""
    task = asyncio.ensure_future(call)
    await stand.accept(request := await stand.next_request())
    return request, await task


def calling(*parts, **fields):
    return Extras(tool_calls=[ToolCallDelta(index=0, **part) for part in parts], **fields)


async def test_a_background_response_is_retrieved_from_another_gateway_after_the_first_is_killed(stand):
    first, second = await asyncio.gather(stand.gateway(), stand.gateway())
    here, there = responses_of(first), responses_of(second)
    create = here.create(model="m", input="Hi", instructions="Old.", background=True, stream=True)
    request, stream = await accepted(stand, create)
    seen = [await anext(stream), await anext(stream)]  # before any output
    name = seen[0].response.id
    for row in [(0, 0, "", None, "H", 1), (0, 1, "", None, "m", 2), (0, 2, "O")]:  # each in its own write
        await stand.say(request, row)
        while not seen[-1].type.endswith("delta") or seen[-1].delta != row[2] + "".join(row[4:5]):
            seen.append(await anext(stream))
    assert (await here.retrieve(name)).status == "in_progress"
    await first.kill()
    with pytest.raises(openai.APIConnectionError):
        async for event in stream:
            seen.append(event)

    await stand.say(request, (0, 2, "O"), (0, 3, "n"))  # with a repeat
    for _ in range(2):
        assert (await there.retrieve(name)).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="still in progress"):
        await there.create(model="m", input="And?", previous_response_id=name)
    end = calling({"arguments": "}"}, finish=Finish(reason="tool_calls"))
    await stand.say(request, (0, 4, "e", calling({"id": "c", "name": "f", "arguments": "{"})))
    await stand.say(request, (0, 5, "", end))

    response = await there.retrieve(name)
    strictly(Response, response.to_dict())
    assert (response.status, response.output_text, response.instructions) == ("completed", "One", "Old.")
    assert (response.output[0].content[0].text, response.output[2].arguments) == ("Hm", "{}")
    rest = [event async for event in await there.retrieve(name, stream=True, starting_after=len(seen) - 1)]
    assert [event async for event in await there.retrieve(name, stream=True)] == seen + rest
    assert rest[-1].response == response

    output = {"type": "function_call_output", "call_id": "c", "output": "Done."}
    create = there.create(
        model="m", input=[output], instructions="New.", previous_response_id=name, background=True
    )
    following, _ = await accepted(stand, create)
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert following.prompts[0].messages == [
        {"role": "system", "content": "New."},
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": "One",
            "reasoning": "Hm",
            "reasoning_content": "Hm",
            "tool_calls": [call],
        },
        {"role": "tool", "content": "Done.", "name": "f", "tool_call_id": "c"},
    ]


async def test_how_a_stored_response_can_end(stand):
    gateway = await stand.gateway()
    responses = responses_of(gateway)

    async def begin(**fields):
        request, stream = await accepted(
            stand, responses.create(model="m", input="Hi", stream=True, **fields)
        )
        await stand.say(request, (0, 0, "A"))
        return request, stream, (await anext(stream)).response.id

    request, stream, name = await begin()
    await stream.close()
    assert (await stand.order(request, AbortReq)).failure is None
    await stand.say(request, (0, 1, "", ABORT))
    left = await responses.retrieve(name)
    assert (left.status, left.output_text, left.output[0].status) == ("cancelled", "A", "incomplete")

    request, stream, name = await begin()
    await stand.say(request, (0, 1, "", CRASH))
    last = strictly(ResponseStreamEvent, [event async for event in stream][-1].to_dict())
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "It broke.")
    assert (await responses.retrieve(name)).to_dict() == last["response"]

    request, receipt = await accepted(stand, responses.create(model="m", input="Hi", background=True))
    await stand.say(request, (0, 0, "A"), (0, 1, "", CRASH))

    async def failed():
        response = await responses.retrieve(receipt.id)
        return response.status == "failed" and response.output_text == "A"

    await eventually(failed)

    request, stream, name = await begin(background=True)
    await responses.delete(name)
    await stand.order(request, AbortReq)
    await stand.say(request, (0, 1, "", ABORT))
    assert [event async for event in stream][-1].response.status == "cancelled"
    with pytest.raises(openai.NotFoundError, match="deleted"):
        await responses.retrieve(name)

    request, receipt = await accepted(stand, responses.create(model="m", input="Hi", background=True))
    await stand.say(request, (0, 0, "A", STOP))
    await gateway.has("requests", 0)
    await stand.bus.link.js.purge_stream(stand.bus.streams.stream(TEXT))
    with pytest.raises(openai.NotFoundError, match="has expired"):  # No archiver has saved its rows.
        await responses.retrieve(receipt.id)
    await stand.bus.link.js.purge_stream(stand.bus.streams.stream(ONGOING))
    for stream in (False, True):
        with pytest.raises(openai.NotFoundError, match="has expired"):
            await responses.retrieve(receipt.id, stream=stream)
    await gateway.has("readers", 0)


async def test_a_stream_resumes_further_in_than_a_reader_has_room_for(stand):
    gateway = await stand.gateway()
    request, receipt = await accepted(
        stand, responses_of(gateway).create(model="m", input="Hi", background=True)
    )
    await stand.say(
        request,
        *[(0, STREAM_BUFFER_TOKENS * row, "x" * STREAM_BUFFER_TOKENS) for row in range(5)],
        (0, 5 * STREAM_BUFFER_TOKENS, "!", STOP),
    )
    reply = await gateway.http.get(f"/v1/responses/{receipt.id}?stream=true&starting_after=8")
    events = events_in(reply.text, ResponseStreamEvent)
    assert (events[0]["delta"], events[1]["text"]) == ("!", "x" * 5 * STREAM_BUFFER_TOKENS + "!")


async def test_a_message_that_fails_or_is_aborted_never_passes_for_whole(stand):
    url = f"http://127.0.0.1:{(await stand.gateway()).port}"
    messages = anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0).messages
    fields = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}

    async def streamed():
        async with messages.stream(**fields) as stream:
            return await stream.get_final_message()

    for end, kind, words in [(CRASH, "api_error", "It broke."), (ABORT, "invalid_request_error", "aborted")]:
        for call in (streamed(), messages.create(**fields)):
            task = asyncio.ensure_future(call)
            await stand.accept(request := await stand.next_request())
            await stand.say(request, (0, 0, "A"), (0, 1, "", end))
            with pytest.raises(anthropic.APIStatusError, match=words) as caught:
                await task
            assert caught.value.body["error"]["type"] == kind
