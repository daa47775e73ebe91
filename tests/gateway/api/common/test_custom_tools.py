"""Custom tools, whose input is free text, and the other kinds of tool that Codex offers."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import ResponseItemList, ResponseStreamEvent

from tests.gateway.api.recital import KEY
from tests.gateway.api.wire import events_in, strictly
from tests.gateway.calls import CHAT, chunks, refused, same
from tests.support.reciter import train_reciter
from tokenbus.gateway.api.common.custom_tools import InputReader, input_in

EDIT = {
    "type": "custom",
    "name": "edit",
    "format": {"type": "grammar", "syntax": "regex", "definition": ".+"},
}
PATCH = '+"é"\n'


@pytest.fixture(scope="module")
def recited(tmp_path_factory):
    def call(name, **arguments):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

    replies = {
        "patch": call("edit", input=PATCH),
        "slip": call("edit", text=PATCH),
        "find": call("tool_search", query="sky"),
        "rain": "Take a hat.",
    }
    return train_reciter(tmp_path_factory.mktemp("custom"), replies)


@pytest.fixture(scope="module")
def client(reciter):
    with reciter.client.with_options(api_key=KEY) as client:
        yield client


def request_for(question, **fields):
    return {"model": "tiny", "input": question, "temperature": 0} | fields


def ask(client, question, **fields):
    return client.responses.create(**request_for(question, **fields))


@pytest.mark.parametrize("question", ["patch", "slip"])
def test_a_custom_tool_is_called_with_free_text(client, reciter, question):
    body = request_for(question, tools=[EDIT], stream=True)
    events = events_in(reciter.http.post("/v1/responses", json=body).text, ResponseStreamEvent)
    names = " ".join(event["type"].removeprefix("response.") for event in events)
    run = "(custom_tool_call_input.delta )+custom_tool_call_input.done"
    assert re.fullmatch(f"created in_progress output_item.added {run} output_item.done completed", names)
    assert "".join(event.get("delta", "") for event in events) == events[-3]["input"] == PATCH

    stored = client.responses.retrieve(events[0]["response"]["id"])
    whole = ask(client, question, tools=[EDIT])
    for (call,) in (stored.output, whole.output):
        assert (call.type, call.name, call.input) == ("custom_tool_call", "edit", PATCH)
    again = client.responses.retrieve(stored.id, stream=True, starting_after=3)
    assert [event.to_dict() for event in again] == events[4:]

    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "rain"}
    assert ask(client, [call, output], tools=[EDIT]).output_text == "Take a hat."
    chained = ask(client, [output], previous_response_id=whole.id)
    assert chained.output_text == "Take a hat."
    strictly(ResponseItemList, reciter.http.get(f"/v1/responses/{chained.id}/input_items").json())


def test_tool_choice_names_a_custom_tool_that_an_item_has_added(client):
    added = {"type": "additional_tools", "role": "developer", "tools": [EDIT]}
    request = request_for(
        [added, {"role": "user", "content": "patch"}], tools=[{"type": "function", "name": "sky"}]
    )
    reply = client.responses.create(**request, tool_choice={"type": "custom", "name": "edit"})
    assert (reply.output[-1].type, reply.output[-1].name) == ("custom_tool_call", "edit")


def test_the_clients_tool_search_loads_tools(client, reciter):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    body = request_for("find", tools=[search], stream=True)
    first = events_in(reciter.http.post("/v1/responses", json=body).text, ResponseStreamEvent)[-1]["response"]
    (call,) = first["output"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "sky"})
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [EDIT]}
    reply = ask(client, [call, found, {"role": "user", "content": "patch"}], tools=[search])
    assert [(item.type, item.input) for item in reply.output] == [("custom_tool_call", PATCH)]
    strictly(ResponseItemList, reciter.http.get(f"/v1/responses/{reply.id}/input_items").json())


@pytest.mark.parametrize("question", ["patch", "slip"])
def test_chat_has_custom_tools_too(reciter, question):
    tool = {"type": "custom", "custom": {"name": "edit"}}
    body = {"messages": [{"role": "user", "content": question}], "tools": [tool], "temperature": 0}
    message = reciter.http.post(CHAT, json=body | {"verbosity": "low"}).json()["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert call == {"id": call["id"], "type": "custom", "custom": {"name": "edit", "input": PATCH}}

    deltas = [choice["delta"] for chunk in chunks(reciter, body) for choice in chunk["choices"]]
    parts = [part for delta in deltas for part in delta.get("tool_calls", [])]
    assert (parts[0]["type"], parts[0]["custom"]["name"]) == ("custom", "edit")
    assert "".join(part["custom"]["input"] for part in parts) == PATCH

    history = [*body["messages"], message, {"role": "tool", "tool_call_id": call["id"], "content": "rain"}]
    assert same(reciter, body | {"messages": history})["choices"][0]["message"]["content"] == "Take a hat."
    assert refused(reciter, body | {"resumable": True})["param"] == "resumable"


def in_pieces(arguments, size):
    reader = InputReader()
    pieces = [reader.read(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    return "".join(pieces), reader.finish()


@given(st.text('au0"\\{},: é\n\0😀'), st.booleans(), st.integers(1, 9))
def test_an_input_streams_as_json_reads_it_and_can_be_cut_anywhere(text, only_ascii, size):
    arguments = json.dumps({"input": text}, ensure_ascii=only_ascii)
    assert in_pieces(arguments, size) == (text, "")
    for end in range(len('{"input": "'), len(arguments)):
        assert text.startswith(input_in(arguments[:end]))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('"a"', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ('{"input": "a", "why": "b"}', "a"),
        ('{"input": "a\nb\\d",}}', "a\nb\\d"),
        ('{"input": "say("hi")\\n"}', 'say("hi")\n'),
        ('{"input": "\\ud83d!"}', "\ufffd!"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ("*** Begin Patch", "*** Begin Patch"),
        pytest.param("[" * 5000, "[" * 5000, id="deep"),
    ],
)
def test_arguments_in_another_form_lose_nothing_of_the_input(arguments, text):
    assert input_in(arguments) == "".join(in_pieces(arguments, 1)) == text
