"""Tool calls through the openai SDK, from a model that recites them and from one that is made to."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.reciter import train_reciter
from tests.support.servers import Server, at_once


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Köln"]


class Clock(pydantic.BaseModel):
    utc: bool


TOOLS = [
    openai.pydantic_function_tool(Weather, name="sky"),
    openai.pydantic_function_tool(Clock, name="time"),
]
SKY, TIME = ("sky", {"city": "Köln"}), ("time", {"utc": True})
HERMES = [
    '<tool_call>\n{"name": "sky", "arguments": {"city": "Köln"}}\n</tool_call>',
    '<tool_call>\n{"name": "time", "arguments": {"utc": true}}\n</tool_call>',
]
LLAMA = ['{"name": "sky", "parameters": {"city": "Köln"}}', '{"name": "time", "parameters": {"utc": true}}']
REPLIES = {
    "h": "\n".join(HERMES),
    "l": "<|python_tag|>" + "; ".join(LLAMA),
    "chat": "Hello.",
    "json": '{"utc": false}',
    "think": f"<think>Ask.</think>\n\n{HERMES[1]}",
    "hurry": f"<think>Now.{HERMES[1]}",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return train_reciter(tmp_path_factory.mktemp("reciter"), REPLIES)


@pytest.fixture(scope="module")
def hermes(folder):
    with Server("--model", folder) as server:
        yield server


@pytest.fixture(scope="module")
def llama(folder):
    with Server("--model", folder, "--tool-call-parser", "llama3_json") as server:
        yield server


@pytest.fixture(params=["hermes", "llama"])
def caller(request):
    """A server, and the question that it answers with two calls in its format."""
    return request.getfixturevalue(request.param), request.param[0]


def request_for(server, question, **fields):
    messages = [{"role": "user", "content": question}]
    defaults = {"tools": TOOLS, "temperature": 0, "max_tokens": 300}
    return {"model": server.model, "messages": messages} | defaults | fields


def summary(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    return choice.message.content or "", calls, choice.finish_reason


def ask(server, question, **fields):
    """The whole reply's choice, and the tool deltas of a stream that agrees with it."""
    request = request_for(server, question, **fields)
    with server.client.chat.completions.stream(**request) as stream:
        whole = server.client.chat.completions.create(**request).choices[0]
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        assert summary(stream.current_completion_snapshot.choices[0]) == summary(whole)
    deltas = [
        delta for chunk in chunks for choice in chunk.choices for delta in choice.delta.tool_calls or []
    ]
    indexes = list(range(len(whole.message.tool_calls or [])))
    assert [delta.index for delta in deltas if delta.id] == indexes
    assert [delta.index for delta in deltas if delta.function.name] == indexes
    assert len({delta.id for delta in deltas if delta.id}) == len(indexes)
    return whole, deltas


def calls_of(choice):
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_unless_forbidden(caller, choice):
    free, forbidden = at_once(
        lambda: ask(*caller, tool_choice=choice),
        lambda: ask(*caller, tool_choice=choice, parallel_tool_calls=False),
    )
    assert (calls_of(free[0]), calls_of(forbidden[0])) == ([SKY, TIME], [SKY])


def test_auto_lets_the_model_answer_in_words(caller):
    assert summary(ask(caller[0], "chat")[0]) == ("Hello.", [], "stop")


def test_none_returns_no_calls(caller):
    content, calls, finish = summary(ask(*caller, tool_choice="none")[0])
    assert (content, calls, finish) == (REPLIES[caller[1]].removeprefix("<|python_tag|>"), [], "stop")


def test_required_makes_a_model_call_that_would_not(caller):
    ((name, arguments),) = calls_of(
        ask(caller[0], "chat", tool_choice="required", parallel_tool_calls=False)[0]
    )
    assert {"sky": Weather, "time": Clock}[name].model_validate(arguments, strict=True)


def test_a_named_function_is_called_once_in_place_of_the_models_choice(caller):
    server, question = caller
    named = {"type": "function", "function": {"name": "time"}}
    reply = server.client.chat.completions.parse(**request_for(server, question, tool_choice=named))
    (call,) = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Clock)


def test_auto_with_a_response_format_allows_either(caller):
    server, question = caller
    anything = {"type": "json_object"}
    assert calls_of(ask(server, question, response_format=anything)[0]) == [SKY, TIME]
    assert summary(ask(server, "json", response_format=anything)[0]) == (REPLIES["json"], [], "stop")


@pytest.mark.parametrize(
    ("question", "choice", "reasoning", "end"),
    [
        ("think", "auto", "Ask.", "natural"),
        ("think", "required", "Ask.", "natural"),
        ("hurry", "auto", "Now.", "tool_call"),
        ("hurry", "required", "Now.", "tool_call"),
    ],
)
def test_a_call_after_thinking(hermes, question, choice, reasoning, end):
    reply, _ = ask(hermes, question, tool_choice=choice)
    assert (reply.message.reasoning, reply.reasoning_end, calls_of(reply)) == (reasoning, end, [TIME])


def test_a_chat_goes_on_after_a_call(hermes):
    request = request_for(hermes, "think")
    message = hermes.client.chat.completions.create(**request).choices[0].message
    request["messages"] += [
        message,
        {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "chat"},
    ]
    assert hermes.client.chat.completions.create(**request).choices[0].message.content == "Hello."


def test_a_named_call_streams_well_wherever_it_is_cut(hermes):
    named = {"type": "function", "function": {"name": "sky"}}
    # The SDK refuses to go on with a strict call that was cut.
    tools = [{"type": "function", "function": {"name": "sky", "parameters": Weather.model_json_schema()}}]

    def cut_at(max_tokens):
        return ask(hermes, "h", tools=tools, tool_choice=named, max_tokens=max_tokens)

    full, deltas = cut_at(100)
    assert calls_of(full) == [SKY]
    assert sum(bool(delta.function.arguments) for delta in deltas) > 1
    arguments = full.message.tool_calls[0].function.arguments
    with ThreadPoolExecutor(30) as pool:
        replies = [summary(choice) for choice, _ in pool.map(cut_at, range(1, len(HERMES[0]) - 18))]
    for _, calls, finish in replies:
        # A cut inside "ö" leaves U+FFFD.
        assert all(
            name == "sky" and arguments.startswith(text.removesuffix("\ufffd")) for name, text in calls
        )
        assert finish == "length" or (finish, calls) == ("tool_calls", [("sky", arguments)])
    assert any(calls and calls[0][1] not in ("", arguments) for _, calls, _ in replies)
