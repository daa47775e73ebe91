"""A real reasoning model, with no marker flags. It is 6 GB, so these run only with TOKENBUS_TEST_LARGE=1."""

import json
import re

import pydantic
import pytest

from tests.support.servers import LARGE, Server
from tokenbus.stages.model.thinking_markers import CLOSING_SENTENCE

pytestmark = [
    pytest.mark.skipif(not LARGE, reason="set TOKENBUS_TEST_LARGE=1"),
    pytest.mark.timeout(1800),
]

BRIEF = {
    "role": "system",
    "content": "Think very briefly in <think> tags, then answer in one short sentence.",
}

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]


@pytest.fixture(scope="module")
def smollm3():
    with Server(
        "--model", "HuggingFaceTB/SmolLM3-3B", "--max-model-len", 2048, "--max-num-seqs", 4
    ) as server:
        yield server


def ask(server, question, *, max_tokens, system=(BRIEF,), history=(), extra=None, method="create", **fields):
    reply = getattr(server.client.with_options(timeout=1800).chat.completions, method)(
        model=server.model,
        messages=[*system, {"role": "user", "content": question}, *history],
        temperature=0,
        max_tokens=max_tokens,
        extra_body=extra,
        **fields,
    )
    print(reply.choices[0], reply.usage)
    return reply.choices[0], reply.usage.completion_tokens_details.reasoning_tokens


def test_a_budget_of_32_thinks_for_32_tokens_and_then_answers(smollm3):
    choice, thought = ask(
        smollm3, "What is 17 times 3?", system=[], max_tokens=300, extra={"thinking_token_budget": 32}
    )
    phrase = smollm3.http.post("/tokenize", json={"prompt": f"{CLOSING_SENTENCE}\n</think>"}).json()["tokens"]
    assert (thought, choice.reasoning_end, choice.finish_reason) == (1 + 32 + len(phrase), "budget", "stop")
    assert "51" in choice.message.content
    assert not re.search("think>|assistant", choice.message.content)


def test_thinking_ends_by_itself_within_a_large_budget(smollm3):
    choice, thought = ask(smollm3, "What is 2 + 2?", max_tokens=400, extra={"thinking_token_budget": 280})
    assert (choice.reasoning_end, choice.finish_reason) == ("natural", "stop")
    assert 2 < thought < 280
    assert "4" in choice.message.content


def test_a_forced_end_is_followed_by_the_right_answer(smollm3):
    choice, _ = ask(smollm3, "What is 17 times 3?", max_tokens=128, extra={"thinking_token_budget": 8})
    assert choice.reasoning_end == "budget"
    assert "51" in choice.message.content


def test_the_model_calls_a_tool_of_its_own_accord(smollm3):
    choice, thought = ask(
        smollm3, "What is the weather in Oslo?", max_tokens=48, tools=TOOLS, reasoning_effort="none"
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
        max_tokens=64,
        extra={"thinking_token_budget": 16},
        method="parse",
        response_format=Capital,
    )
    assert choice.message.reasoning.strip()
    assert choice.message.parsed == Capital(city="Paris")


def test_with_tools_and_a_format_it_calls_once_and_then_answers(smollm3):
    """After this result the model's likeliest token is prose, then the tool opener, and only then a brace."""
    schema = {"type": "object", "properties": {"celsius": {"type": "integer"}}, "required": ["celsius"]}
    fields = {
        "tools": TOOLS,
        "response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": schema}},
    }
    fields |= {"max_tokens": 64, "reasoning_effort": "none", "system": []}
    first, _ = ask(smollm3, "What is the weather in Oslo?", **fields)
    result = {
        "role": "tool",
        "tool_call_id": first.message.tool_calls[0].id,
        "content": "7 degrees Celsius, heavy rain",
    }
    second, _ = ask(smollm3, "What is the weather in Oslo?", history=[first.message, result], **fields)
    assert json.loads(second.message.content)["celsius"] == 7
