"""The SDK's helpers, with its strict validation of every reply on. The default suite has its plain calls."""

import asyncio

import openai
import pydantic
import pytest

from tests.clients.recital import CALLS, TOOLS, calls_in, results_of, user
from tests.gateway.api.recital import KEY, REPLIES

TINY = {"model": "tiny", "temperature": 0}


class Clock(pydantic.BaseModel):
    utc: bool


def connect(server, key=KEY):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def client(reciter):
    with connect(reciter) as client:
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_a_stream_adds_up_to_the_whole_reply(client):
    request = TINY | {"messages": user("think"), "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for choice in (*whole.choices, *streamed.choices):
        assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
        assert (choice.message.reasoning, choice.message.content) == ("Let me see.", "Yes.")
        assert [one.token for one in choice.logprobs.content] == [
            one.token for one in whole.choices[0].logprobs.content
        ]
    assert (len(streamed.choices), streamed.usage.total_tokens) == (2, whole.usage.total_tokens)


def test_a_round_of_tool_calls(client):
    with client.chat.completions.stream(**TINY, messages=user("act"), tools=TOOLS) as stream:
        [choice] = stream.get_final_completion().choices
    assert (calls_in(choice.message), choice.finish_reason) == (CALLS, "tool_calls")
    history = [*user("act"), choice.message, *results_of(choice.message)]
    reply = client.chat.completions.create(**TINY, messages=history, tools=TOOLS)
    assert reply.choices[0].message.content == REPLIES["rain"]


def test_replies_are_parsed_into_classes(client):
    chat = client.chat.completions.parse(**TINY, messages=user("json"), response_format=Clock)
    response = client.responses.parse(**TINY, input="json", text_format=Clock)
    assert chat.choices[0].message.parsed == response.output_parsed == Clock(utc=False)


def test_a_chain_of_responses(client):
    tools = [{"type": "function"} | tool["function"] for tool in TOOLS]
    with client.responses.stream(**TINY, input="act", tools=tools) as stream:
        first = stream.get_final_response()
    calls = [item for item in first.output if item.type == "function_call"]
    assert [(call.name, call.parsed_arguments) for call in calls] == CALLS
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    chained = client.responses.create(**TINY, input=results, previous_response_id=first.id)
    handed_back = client.responses.create(**TINY, input=[*user("act"), *first.output, *results])
    assert chained.output_text == handed_back.output_text == REPLIES["rain"]


def test_completions_from_the_asynchronous_client(reciter):
    async def complete():
        # Its type for a chunk has no null finish reason, though OpenAI sends one, so this is not strict.
        async with openai.AsyncOpenAI(base_url=f"{reciter.url}/v1", api_key=KEY) as client:
            stream = await client.completions.create(**TINY, prompt="hi:", max_tokens=50, stream=True)
            return "".join([chunk.choices[0].text async for chunk in stream])

    assert asyncio.run(complete()) == REPLIES["hi"]


def test_embeddings(embedder, vector):
    with connect(embedder) as client:
        reply = client.embeddings.create(model="embedder", input=["Hello"], encoding_format="float")
    packed = embedder.client.embeddings.create(model="embedder", input="Hello")  # it asks for base64
    for one in (reply, packed):
        assert one.data[0].embedding == pytest.approx(vector, abs=1e-6)


def test_errors_have_their_classes(client, reciter):
    with pytest.raises(openai.AuthenticationError), connect(reciter, "wrong") as stranger:
        stranger.models.list()
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=user("hi"))
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**TINY, messages=user("hi" * 999), stream=True)
    assert caught.value.code == "context_length_exceeded"
