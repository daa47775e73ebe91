"""LiteLLM's library, through both providers that its users point at a server of their own."""

import asyncio

import litellm
import pydantic
import pytest

from tests.clients.recital import CALLS, TOOLS, calls_in, results_of, user
from tests.gateway.api.recital import KEY, REPLIES

pytestmark = pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])


class Clock(pydantic.BaseModel):
    utc: bool


@pytest.fixture
def tiny(reciter, provider):
    return {"model": f"{provider}/tiny", "api_base": f"{reciter.url}/v1", "api_key": KEY, "temperature": 0}


@pytest.fixture(params=["whole", "streamed"])
def chat(request, tiny):
    def chat(messages, **fields):
        if request.param == "whole":
            return litellm.completion(**tiny, messages=messages, **fields)
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        return litellm.stream_chunk_builder(list(litellm.completion(**tiny, messages=messages, **fields)))

    return chat


def test_reasoning_and_usage(chat, reciter):
    reply = chat(user("think"))
    [choice] = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Let me see.", "Yes.")
    body = {"messages": user("think"), "temperature": 0}
    usage = reciter.http.post("/v1/chat/completions", json=body).json()["usage"]
    assert (choice.finish_reason, reply.usage.total_tokens) == ("stop", usage["total_tokens"])
    thought = usage["completion_tokens_details"]["reasoning_tokens"]
    assert reply.usage.completion_tokens_details.reasoning_tokens == thought


def test_a_thinking_budget(chat):
    reply = chat(user("think"), max_tokens=20, extra_body={"thinking_token_budget": 3})
    assert reply.choices[0].message.reasoning_content == "Let"


def test_a_round_of_tool_calls(chat):
    [choice] = chat(user("act"), tools=TOOLS).choices
    assert (calls_in(choice.message), choice.finish_reason) == (CALLS, "tool_calls")
    history = [*user("act"), choice.message, *results_of(choice.message)]
    assert chat(history, tools=TOOLS).choices[0].message.content == REPLIES["rain"]


def test_a_schema(chat):
    content = chat(user("json"), response_format=Clock).choices[0].message.content
    assert Clock.model_validate_json(content) == Clock(utc=False)


def test_the_asynchronous_client(tiny):
    async def ask():
        stream = await litellm.acompletion(**tiny, messages=user("hi"), stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    assert asyncio.run(ask()) == REPLIES["hi"]


def test_text_completions(tiny):
    request = tiny | {"prompt": "hi:", "max_tokens": 50}
    chunks = litellm.text_completion(**request, stream=True)
    streamed = "".join(chunk.choices[0].text or "" for chunk in chunks)
    assert litellm.text_completion(**request).choices[0].text == streamed == REPLIES["hi"]


def test_responses(tiny):
    *_, last = litellm.responses(**tiny, input="think", stream=True)
    for response in (last.response, litellm.responses(**tiny, input="think")):
        assert (response.status, response.output_text) == ("completed", "Yes.")


def test_its_bridge_from_anthropics_api(tiny):
    reply = asyncio.run(litellm.anthropic.messages.acreate(**tiny, messages=user("hi"), max_tokens=50))
    assert [block["text"] for block in reply["content"]] == [REPLIES["hi"]]


def test_embeddings_and_reranking(provider, embedder, vector):
    target = {"model": f"{provider}/embedder", "api_base": f"{embedder.url}/v1", "api_key": "none"}
    assert litellm.embedding(**target, input=["Hello"]).data[0]["embedding"] == pytest.approx(
        vector, abs=1e-6
    )
    if provider == "hosted_vllm":  # OpenAI has no such route
        documents = ["Cats purr.", "Paris is in France."]
        target["api_base"] = embedder.url  # /v1/rerank replies as SGLang does
        ranked = litellm.rerank(**target, query="Where is Paris?", documents=documents)
        assert [result["index"] for result in ranked.results] == [1, 0]


def test_errors_have_their_classes(chat, tiny):
    """A router falls back, or not, by these."""
    with pytest.raises(litellm.ContextWindowExceededError):
        chat(user("hi" * 999))
    tiny["model"] += "-other"
    with pytest.raises(litellm.NotFoundError):
        chat(user("hi"))
    tiny["api_key"] = "wrong"
    with pytest.raises(litellm.AuthenticationError):
        chat(user("hi"))
