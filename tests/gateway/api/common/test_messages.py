"""What the model is shown of each dialect's history, and how arguments that were cut are read."""

import json
from base64 import b64encode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jiter import from_json
from msgspec.structs import replace

from tokenbus.gateway.api.anthropic.protocol import Conversation, MessagesBody
from tokenbus.gateway.api.anthropic.render import input_of
from tokenbus.gateway.api.common import messages as chat
from tokenbus.gateway.api.common.content_blocks import encode_reasoning
from tokenbus.gateway.api.openai.chat import ChatBody
from tokenbus.gateway.api.responses.items import Toolbox
from tokenbus.gateway.api.responses.protocol import ResponsesBody
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.http.json_body import parse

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


@pytest.mark.parametrize(
    "thought", [{"thinking": "Hm.", "signature": "foreign"}, {"signature": encode_reasoning("Hm.")}]
)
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
        {"content": None, "encrypted_content": encode_reasoning("Hm.")},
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
    prompt = from_responses(*items, instructions="One.", tools=tools)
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


def from_responses(*items, **fields):
    body = parse({"input": list(items)} | fields, ResponsesBody)
    stored = [item.stored("input") for item in body.items()]
    return body.prompt(stored, Toolbox(body.tools, stored))


def from_chat(*messages, **fields):
    return parse({"messages": list(messages)} | fields, chat.Conversation).prompt()


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        (
            {"source": {"type": "text", "data": "Fig."}, "title": "Fruit", "context": "Old."},
            "title: Fruit\ncontext: Old.\nFig.",
        ),
        ({"source": {"type": "content", "content": "Fig."}}, "Fig."),
        ({"source": {"type": "content", "content": [text("Fig."), text("Yam.")]}}, "Fig.\nYam."),
        ({"source": {"type": "base64", "media_type": "text/plain", "data": "RmlnLg=="}}, "Fig."),
        (
            {"type": "search_result", "source": "wiki", "title": "Fruit", "content": [text("Fig.")]},
            "title: Fruit\nsource: wiki\nFig.",
        ),
    ],
)
def test_a_document_is_shown_from_the_user_and_from_a_tool(block, shown):
    block = {"type": "document"} | block
    prompt = from_anthropic(
        ("user", [block]),
        ("assistant", [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]),
        ("user", [{"type": "tool_result", "tool_use_id": "c", "content": [block]}]),
    )
    assert [message["content"] for message in prompt.messages[::2]] == [
        f"<document>\n{shown}\n</document>"
    ] * 2


def with_file(api, role, data):
    """The last message of a conversation that ends with a file."""
    file = {"filename": "a.txt", "file_data": data}
    if api == "chat":
        return from_chat({"role": role, "content": [{"type": "file", "file": file}]}).messages[-1]
    parts = [{"type": "input_file"} | file]
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": parts}
    return from_responses(call, result if role == "tool" else {"role": role, "content": parts}).messages[-1]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_file_is_shown_if_it_is_text_and_never_passed_over_in_silence(api):
    for encoding, head in (("utf-8", "data:text/csv;base64,"), ("utf-8-sig", ""), ("utf-16", "")):
        for role in ("user", "tool"):
            message = with_file(api, role, head + b64encode("Köln".encode(encoding)).decode())
            assert message["content"] == "<document>\ntitle: a.txt\nKöln\n</document>"
    for data in (None, "no base64!", *(b64encode(raw).decode() for raw in (b"%PDF-1.4", b"\x89PNG", b"a\0"))):
        assert "cannot read" in with_file(api, "tool", data)["content"]
        with pytest.raises(ApiError, match="`file_data`"):
            with_file(api, "user", data)


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Hm."},
        {"reasoning_details": [{"summary": "No."}, {"text": "H"}, {"text": "m."}, {"data": "foreign"}]},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]},
        {"content": [{"type": "thinking", "thinking": [text("Hm.")]}, text("Fig.")]},
        {"content": [{"type": "redacted_thinking"}, {"type": "thinking", "thinking": "Hm."}, text("Fig.")]},
        {"content": [text("Hm.", "reasoning"), text("Fig.")], "reasoning": "Hm."},
    ],
)
def test_chat_takes_replayed_reasoning_in_every_form(fields):
    turn = {"role": "assistant", "content": "Fig."}
    assert from_chat(turn | fields).messages == [turn | {"reasoning": "Hm.", "reasoning_content": "Hm."}]


def test_each_step_of_a_tool_loop_keeps_its_own_reasoning():
    items = [{"role": "user", "content": "Go."}]
    for name in "ab":
        items += [
            {"type": "reasoning", "encrypted_content": encode_reasoning(name)},
            {"type": "custom_tool_call", "call_id": name, "name": "edit", "input": "+"},
            {"type": "custom_tool_call_output", "call_id": name, "output": "ok"},
        ]
    steps = from_responses(*items).messages[1::2]
    assert [(step["reasoning"], step["tool_calls"][0]["id"]) for step in steps] == [("a", "a"), ("b", "b")]
    assert json.loads(steps[0]["tool_calls"][0]["function"]["arguments"]) == {"input": "+"}


def test_a_custom_tool_is_a_function_that_shows_its_grammar():
    grammar, named = {"syntax": "lark", "definition": 'start: "+"'}, {"name": "edit", "description": "Edits."}
    user = {"role": "user", "content": "Go."}
    flat = {"type": "custom", "format": {"type": "grammar"} | grammar} | named
    nested = {"type": "custom", "custom": named | {"format": {"type": "grammar", "grammar": grammar}}}
    prompt = from_chat(user, tools=[nested], tool_choice={"type": "custom", "custom": {"name": "edit"}})
    assert from_responses(user, tools=[flat], tool_choice=flat) == replace(prompt, param="input")
    function = prompt.tools[0]["function"]
    assert function["description"].startswith("Edits.")
    assert function["description"].endswith('Lark grammar:\nstart: "+"')
    assert (function["parameters"]["required"], prompt.tool_name) == (["input"], "edit")


@pytest.mark.parametrize("strict", [True, False, None])
def test_strict_reaches_the_tokenizer_from_every_api(strict):
    user, named = {"role": "user", "content": "Go."}, {"name": "f", "strict": strict}
    prompts = [
        from_chat(user, tools=[{"function": named}]),
        from_responses(user, tools=[{"type": "function"} | named]),
        from_anthropic(("user", "Go."), tools=[tool("f", strict=strict)]),
    ]
    assert {bool(prompt.tools[0]["function"].get("strict")) for prompt in prompts} == {bool(strict)}

    schema, kind = named | {"schema": {}}, {"type": "json_schema"}
    bodies = [
        (parse({"response_format": kind | {"json_schema": schema}}, ChatBody), bool(strict)),
        (parse({"text": {"format": kind | schema}}, ResponsesBody), bool(strict)),
        (parse({"guided_json": {}}, ChatBody), True),
        (parse({"output_format": kind | schema, "max_tokens": 1}, MessagesBody), True),
    ]
    for body, expected in bodies:
        assert body.translate("route", prompts[0]).options.output_format.strict is expected


@pytest.mark.parametrize(
    ("fields", "on"),
    [
        ({"thinking": {"type": "adaptive"}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, True),
        ({"enable_thinking": True}, True),
        ({"reasoning": {"enabled": True}}, True),
        ({"reasoning": {"max_tokens": 9}}, True),
        ({"thinking": {"type": "adaptive"}, "reasoning_effort": "none"}, None),
        ({"reasoning": {"summary": "auto"}, "thinking_token_budget": 9}, None),
    ],
)
def test_which_options_switch_thinking_on(fields, on):
    assert parse(fields, ChatBody).thinking_options().enable_thinking is on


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
        assert input_of(arguments[:end], cut=True) == from_json(arguments[:end].encode(), partial_mode=True)


@pytest.mark.parametrize("arguments", ["", "[1]", "{'a': 1}", '{"a": 1, "b', '{"a":' * 100_000], ids=range(5))
def test_arguments_that_cannot_be_read_are_given_as_text(arguments):
    assert input_of(arguments, cut=False) == {"INVALID_JSON": arguments}
