"""A real reasoning model, with no marker flags. It is 6 GB, so these run only with TOKENBUS_TEST_LARGE=1."""

import json

import pydantic
import pytest

from tests.support.servers import LARGE, Server

pytestmark = [
    pytest.mark.skipif(not LARGE, reason="set TOKENBUS_TEST_LARGE=1"),
    pytest.mark.timeout(1800),
]

BRIEF = {
    "role": "system",
    "content": "Think very briefly in <think> tags, then answer in one short sentence.",
}


@pytest.fixture(scope="module")
def smollm3():
    with Server(
        "--model", "HuggingFaceTB/SmolLM3-3B", "--max-model-len", 2048, "--max-num-seqs", 4
    ) as server:
        yield server


def ask(server, question, *, max_tokens, extra=None, method="create", **fields):
    reply = getattr(server.client.with_options(timeout=1800).chat.completions, method)(
        model=server.model,
        messages=[BRIEF, {"role": "user", "content": question}],
        temperature=0,
        max_tokens=max_tokens,
        extra_body=extra,
        **fields,
    )
    print(reply.choices[0], reply.usage)
    return reply.choices[0], reply.usage.completion_tokens_details.reasoning_tokens


def test_a_budget_of_32_thinks_for_32_tokens_and_then_answers(smollm3):
    choice, thought = ask(smollm3, "Why is the sky blue?", max_tokens=48, extra={"thinking_token_budget": 32})
    assert (thought, choice.reasoning_end) == (32 + len(["<think>", "</think>"]), "budget")
    assert choice.message.content.strip()
    assert "think>" not in choice.message.reasoning + choice.message.content


def test_thinking_ends_by_itself_within_a_large_budget(smollm3):
    choice, thought = ask(smollm3, "What is 2 + 2?", max_tokens=300, extra={"thinking_token_budget": 280})
    assert (choice.reasoning_end, choice.finish_reason) == ("natural", "stop")
    assert 2 < thought < 280
    assert "4" in choice.message.content


def test_a_forced_end_is_followed_by_the_right_answer(smollm3):
    choice, _ = ask(smollm3, "What is 17 times 3?", max_tokens=128, extra={"thinking_token_budget": 8})
    assert choice.reasoning_end == "budget"
    assert "51" in choice.message.content


def test_the_model_calls_a_tool_of_its_own_accord(smollm3):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    choice, thought = ask(
        smollm3, "What is the weather in Oslo?", max_tokens=48, tools=tools, reasoning_effort="none"
    )
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    assert (choice.finish_reason, thought) == ("tool_calls", 0)


def test_a_schema_holds_after_thinking(smollm3):
    class Capital(pydantic.BaseModel):
        city: str

    choice, _ = ask(
        smollm3,
        "What is the capital of France? Reply in JSON.",
        max_tokens=48,
        extra={"thinking_token_budget": 16},
        method="parse",
        response_format=Capital,
    )
    assert choice.message.reasoning.strip()
    assert choice.message.parsed == Capital(city="Paris")
