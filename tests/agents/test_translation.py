"""What the model is shown of each dialect's history, and how arguments that were cut are read."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jiter import from_json
from msgspec.structs import replace

from tests.gateway.stand import CARD
from tokenbus.gateway.anthropic.arguments import input_of
from tokenbus.gateway.anthropic.messages import Conversation
from tokenbus.gateway.anthropic.options import MessagesBody
from tokenbus.gateway.blocks.sealed import seal
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.inbound.body import parse
from tokenbus.gateway.openai import messages as chat
from tokenbus.gateway.responses.options import ResponsesBody
from tokenbus.gateway.responses.tools import Toolbox

UNREAD = "[The tool returned content of type {}, which this model cannot read.]"


def text(words, kind="text"):
    return {"type": kind, "text": words}


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}} | fields


def from_anthropic(*messages, **fields):
    turns = [dict(zip(("role", "content", "clear_at"), message, strict=False)) for message in messages]
    return parse({"messages": turns} | fields, Conversation).prompt({})


def in_chat(result):
    call = {"id": "c", "function": {"name": "os__ls", "arguments": '{"all":true}'}}
    messages = [
        {"role": "system", "content": "One.\nTwo."},
        {"role": "user", "content": "List."},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": f"{result}\nBe brief.", "name": "os__ls", "tool_call_id": "c"},
        {"role": "user", "content": "Well?"},
    ]
    function = {"name": "os__ls", "description": "Files.\n\nLists.", "parameters": {"type": "object"}}
    fields = {"messages": messages, "tools": [{"type": "function", "function": function}]}
    return parse(fields, chat.Conversation).prompt()


@pytest.mark.parametrize("thought", [{"thinking": "Hm.", "signature": "foreign"}, {"signature": seal("Hm.")}])
def test_anthropics_history_is_chats(thought):
    call = {"type": "tool_use", "id": "c", "name": "os__ls", "input": {"all": True}}
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [text("a"), {"type": "image"}],
        "is_error": True,
    }
    prompt = from_anthropic(
        ("user", "List."),
        ("system", "Only for that turn.", "next_user_message"),
        ("assistant", [{"type": "redacted_thinking"}, {"type": "thinking"} | thought, text("Wait."), call]),
        ("user", [result]),
        ("system", "Be brief."),
        ("user", [text("Well?")]),
        system=[text("x-anthropic-billing-header: cc_version=2"), text("One."), text("Two.")],
        tools=[tool("os__ls", description="Files.\n\nLists.")],
    )
    assert prompt == in_chat(f"Error: a\n{UNREAD.format('image')}")


@pytest.mark.parametrize(
    "thought",
    [
        {"content": [text("Hm.", "reasoning_text")]},
        {"content": None, "encrypted_content": seal("Hm.")},
        {"summary": [text("Hm.", "summary_text")], "encrypted_content": "foreign"},
    ],
)
def test_responses_history_is_chats(thought):
    items = [
        {"role": "developer", "content": "Two."},
        {"role": "user", "content": [text("List.", "input_text")]},
        {"type": "reasoning"} | thought,
        {"role": "assistant", "content": [text("Wait.", "output_text")]},
        {
            "type": "function_call",
            "call_id": "c",
            "namespace": "os",
            "name": "ls",
            "arguments": '{"all":true}',
        },
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [text("a", "input_text"), {"type": "input_image"}],
        },
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Well?"},
    ]
    function = {"type": "function", "name": "ls", "description": "Lists.", "parameters": {"type": "object"}}
    tools = [{"type": "namespace", "name": "os", "description": "Files.", "tools": [function]}]
    body = parse({"instructions": "One.", "input": items, "tools": tools}, ResponsesBody)
    prompt = body.prompt([item.stored("input") for item in body.items()], Toolbox(body.tools))
    assert prompt == replace(in_chat(f"a\n{UNREAD.format('input_image')}"), param="input")


def test_tools_are_loaded_added_and_removed_by_the_conversation():
    def change(kind, **fields):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference"} | fields}

    found = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [{"type": "tool_reference", "tool_name": "found"}],
    }
    new = change("addition", type="tool_definition", definition=tool("new"))
    prompt = from_anthropic(
        ("assistant", [{"type": "tool_use", "id": "c", "name": "search", "input": {}}]),
        ("user", [found]),
        ("system", [change("removal", name="search"), change("addition", name="added"), new]),
        tools=[tool("search"), *(tool(name, defer_loading=True) for name in ("found", "added", "hidden"))],
    )
    assert [one["function"]["name"] for one in prompt.tools] == ["found", "added", "new"]


def test_a_last_message_of_the_assistant_is_a_prefill_unless_it_is_empty():
    assert from_anthropic(("user", "Hi"), ("assistant", "Hel")).continue_final_message
    assert from_anthropic(("user", "Hi"), ("assistant", "")) == from_anthropic(("user", "Hi"))
    with pytest.raises(ApiError, match="no `tool_use`"):
        from_anthropic(("assistant", [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]))


def test_an_effort_asks_nothing_of_a_model_that_does_not_reason():
    body = parse({"output_config": {"effort": "high"}}, MessagesBody)
    assert body.settled(CARD).reasoning_effort == "high"
    assert body.settled(replace(CARD, markers=None)).reasoning_effort is None


WORDS = st.text('a"\\{}[],: é\n', max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(WORDS, VALUES, max_size=3))
def test_arguments_cut_anywhere_are_read_as_the_sdk_reads_them(value):
    arguments = json.dumps(value)
    for end in range(1, len(arguments) + 1):
        assert input_of(arguments[:end]) == from_json(arguments[:end].encode(), partial_mode=True)


@pytest.mark.parametrize("arguments", ["", "[1]", "{'a': 1}", '{"a":' * 100_000])
def test_arguments_that_are_no_object_are_empty(arguments):
    assert input_of(arguments) == {}
