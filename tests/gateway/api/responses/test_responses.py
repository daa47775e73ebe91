"""/v1/responses through the openai SDK."""

import json
import re
import subprocess
from typing import get_args

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseIncludable, ResponseItemList, ResponseStreamEvent

from tests.gateway.api.recital import CITY, CONTEXT, KEY, REPLIES, UTC
from tests.gateway.api.wire import events_in, strictly
from tests.support.servers import TOKENBUS, at_once, environment, wait_until
from tokenbus.infra.process.broker import free_port

TIME_TOOL = {"type": "function", "name": "time", "parameters": UTC}
TOOLS = [
    {"type": "function", "name": "sky", "parameters": CITY, "strict": False},
    {"type": "namespace", "name": "os", "description": "The system.", "tools": [TIME_TOOL]},
]
SKY, TIME = ("sky", {"city": "Köln"}), ("time", {"utc": True})
OFF = {"effort": "none"}
UNKNOWN = "resp_" + "0" * 24


@pytest.fixture(scope="module")
def client(reciter):
    with reciter.client.with_options(api_key=KEY) as client:
        yield client


def request_for(question, **fields):
    return {"model": "tiny", "input": question, "temperature": 0} | fields


def said(response):
    return [
        (item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


def gist(response):
    usage = response.usage
    return said(response), response.status, (usage.input_tokens, usage.output_tokens)


def ask(client, question, **fields):
    """The whole reply. A stream ends with the same, and both are retrieved as they were sent."""
    request = request_for(question, **fields)
    with client.responses.stream(**request) as stream:
        raw = client.responses.with_raw_response.create(**request)
        streamed = list(stream)[-1].response
    sent, whole = strictly(Response, raw.http_response.json()), raw.parse()
    assert client.responses.with_raw_response.retrieve(whole.id).http_response.json() == sent
    assert gist(streamed) == gist(whole) == gist(client.responses.retrieve(streamed.id))
    return whole


def test_a_plain_reply_repeats_its_options(client):
    reply = ask(client, "hi", instructions="Be kind.", metadata={"a": "b"})
    assert gist(reply) == ([("message", "Grüß dich.")], "completed", (4, 13))
    assert (reply.instructions, reply.metadata, reply.temperature) == ("Be kind.", {"a": "b"}, 0)
    assert reply.created_at <= reply.completed_at


def test_reasoning_text_and_calls_are_items_in_order(client):
    reply = ask(client, "act", tools=TOOLS)
    assert said(reply) == [("reasoning", "Ask."), ("message", "Wait."), SKY, TIME]
    assert [call.namespace for call in reply.output[2:]] == [None, "os"]
    assert reply.usage.output_tokens_details.reasoning_tokens == 6


def test_events_are_typed_ordered_numbered_and_the_same_when_read_again(client, reciter):
    body = request_for("act", tools=TOOLS, stream=True, top_logprobs=1)
    events = events_in(reciter.http.post("/v1/responses", json=body).text, ResponseStreamEvent)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    part = "content_part.added ({0}.delta )+{0}.done content_part.done "
    call = "(function_call_arguments.delta )+function_call_arguments.done "
    runs = [part.format("reasoning_text"), part.format("output_text"), call, call]
    items = "".join(f"output_item.added {run}output_item.done " for run in runs)
    names = " ".join(event["type"].removeprefix("response.") for event in events)
    assert re.fullmatch(f"created in_progress {items}completed", names)

    response = events[-1]["response"]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == response["output"]
    for item in response["output"]:
        deltas = [
            event["delta"] for event in events if event.get("item_id") == item["id"] and "delta" in event
        ]
        assert "".join(deltas) == item.get("arguments") or "".join(deltas) == item["content"][0]["text"]
    for last in (0, 9, len(events) - 2):
        again = client.responses.retrieve(response["id"], stream=True, starting_after=last)
        assert [event.to_dict() for event in again] == events[last + 1 :]


def test_a_chain_goes_on_after_its_calls_and_needs_only_its_last_response(client):
    first = ask(client, "act", tools=TOOLS)
    outputs = [
        {"type": "function_call_output", "call_id": one.call_id, "output": "rain"} for one in first.output[2:]
    ]
    second = ask(client, outputs, tools=TOOLS, previous_response_id=first.id)
    assert (second.output_text, second.previous_response_id) == ("Take a hat.", first.id)
    client.responses.delete(first.id)
    third = ask(client, "hi", previous_response_id=second.id)

    pages = client.responses.input_items.with_raw_response.list(third.id, order="asc", limit=3)
    strictly(ResponseItemList, pages.http_response.json())
    items = list(pages.parse())
    calls = [*["function_call"] * 2, *["function_call_output"] * 2]
    assert [item.type for item in items] == ["message", "reasoning", "message", *calls, "message", "message"]
    assert [item.id for item in items[1:5]] == [item.id for item in first.output]
    assert list(client.responses.input_items.list(third.id)) == items[::-1]


def test_output_items_are_accepted_as_input_and_by_reference(client):
    first = ask(client, "act", tools=TOOLS)
    output = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "rain"}
    for history in (first.output, [{"type": "item_reference", "id": item.id} for item in first.output]):
        assert ask(client, [*history, output], tools=TOOLS).output_text == "Take a hat."


def test_tool_choice_in_every_form(client):
    def calls(question, choice, **fields):
        reply = ask(
            client,
            question,
            tools=TOOLS,
            tool_choice=choice,
            reasoning=OFF if question == "hi" else None,
            **fields,
        )
        return [item.name for item in reply.output if item.type == "function_call"]

    sky = {"type": "function", "name": "sky"}
    unneeded, forbidden, single, named, required, allowed = at_once(
        lambda: calls("hi", "auto"),
        lambda: calls("act", "none"),
        lambda: calls("act", "auto", parallel_tool_calls=False),
        lambda: calls("hi", sky),
        lambda: calls("hi", "required", parallel_tool_calls=False),
        lambda: calls("act", {"type": "allowed_tools", "mode": "required", "tools": [sky]}),
    )
    assert unneeded == forbidden == []
    assert single == named == ["sky"]
    assert (len(required), set(allowed)) == (1, {"sky"})


def test_effort_and_the_thinking_budget(client):
    assert said(ask(client, "think", reasoning={"effort": "low"}))[0] == ("reasoning", "Let me see.")
    limited = ask(client, "think", max_output_tokens=12, extra_body={"thinking_token_budget": 3})
    assert said(limited)[0] == ("reasoning", "Let")
    off = ask(client, "think", max_output_tokens=12, reasoning=OFF)
    assert "reasoning" not in [item.type for item in off.output]


def test_max_output_tokens_leaves_it_incomplete(client):
    reply = ask(client, "rain", max_output_tokens=4)
    assert (reply.output_text, reply.status, reply.output[0].status) == ("Take", "incomplete", "incomplete")
    assert reply.incomplete_details.reason == "max_output_tokens"


def test_text_formats(client):
    class Clock(pydantic.BaseModel):
        utc: bool

    assert client.responses.parse(**request_for("json"), text_format=Clock).output_parsed == Clock(utc=False)
    forced = {"format": {"type": "json_schema", "name": "only", "schema": {"const": "only"}}}
    assert ask(client, "hi", text=forced, reasoning=OFF).output_text == '"only"'
    any_object = {"format": {"type": "json_object"}}
    assert ask(client, "hi", text=any_object, reasoning=OFF, max_output_tokens=3).output_text[0] == "{"


@pytest.mark.parametrize(("question", "skipped"), [("hi", 0), ("think", 13), ("act", 6)])
def test_logprobs_are_chats_for_the_tokens_of_the_text(client, question, skipped):
    reply = ask(client, question, tools=TOOLS, include=["message.output_text.logprobs"], top_logprobs=2)
    (part,) = next(item for item in reply.output if item.type == "message").content
    assert b"".join(bytes(one.bytes) for one in part.logprobs) == part.text.encode()
    chat = client.chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": question}], temperature=0, logprobs=True
    )
    expected = chat.choices[0].logprobs.content[skipped:][: len(part.logprobs)]
    assert [one.logprob for one in part.logprobs] == pytest.approx(
        [one.logprob for one in expected], abs=1e-5
    )
    assert {len(one.top_logprobs) for one in part.logprobs} == {2}


def test_a_seed_gives_chats_tokens(client):
    fields = {"temperature": 3, "extra_body": {"seed": 7, "return_token_ids": True}, "model": "tiny"}
    chat = client.chat.completions.create(
        messages=[{"role": "user", "content": "hi"}], max_tokens=20, **fields
    )
    assert (
        client.responses.create(input="hi", max_output_tokens=20, **fields).token_ids
        == chat.choices[0].token_ids
    )


def test_input_tokens_are_counted(client):
    assert client.responses.input_tokens.count(model="tiny", input="four").input_tokens == 6


def test_what_codex_sends(client):
    def message(role, text):
        return {
            "type": "message",
            "id": "msg_1",
            "role": role,
            "content": [{"type": "input_text", "text": text}],
        }

    request = request_for(
        [message("developer", "You are an agent."), message("user", "think")],
        tools=[*TOOLS, {"type": "web_search", "external_web_access": False}],
        reasoning={"summary": "auto"},
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
        text={"verbosity": "low"},
        truncation="auto",
        extra_body={"client_metadata": {"turn_id": "t"}},
    )
    with client.responses.stream(**request, store=False) as stream:
        reply = stream.get_final_response()
    assert (reply.output_text, bool(reply.output[0].encrypted_content)) == ("Yes.", True)
    with pytest.raises(openai.NotFoundError, match="store: false"):
        client.responses.retrieve(reply.id)


def test_a_background_response_is_polled_streamed_and_deleted(client, reciter):
    raw = client.responses.with_raw_response.create(**request_for("hi", background=True))
    receipt = strictly(Response, raw.http_response.json())
    assert (raw.status_code, receipt["status"], receipt["background"]) == (200, "queued", True)
    name = receipt["id"]
    wait_until(lambda: client.responses.retrieve(name).status == "completed")
    with client.responses.stream(response_id=name) as stream:
        assert stream.get_final_response().output_text == REPLIES["hi"]
    assert client.responses.cancel(name).status == "completed"
    events = events_in(reciter.http.get(f"/v1/streams/{name}", headers={"last-event-id": "3"}).text)
    assert (events[0]["sequence_number"], events[-1]["type"]) == (4, "response.completed")

    client.responses.delete(name)
    responses = client.responses
    for use in (responses.retrieve, responses.cancel, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match="has been deleted"):
            use(name)
    assert reciter.http.get(f"/v1/streams/{name}").status_code == 404


def test_a_background_response_runs_to_its_end_after_its_gateway_is_killed(client, reciter, recited):
    flags = ("--model", recited, "--served-model-name", "tiny", "--nats-url", reciter.nats_url)
    command = [*TOKENBUS, "stage", "gateway", *map(str, (*flags, "--port", port := free_port()))]
    fields = {"temperature": 3, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    body = request_for("hi", max_output_tokens=200, **fields)
    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) as doomed:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=60) as http:
                receipt = http.post(f"http://127.0.0.1:{port}/v1/responses", json=body | {"background": True})
        finally:
            doomed.kill()
    name = receipt.json()["id"]
    wait_until(lambda: client.responses.retrieve(name).status != "in_progress")
    retrieved, undisturbed = (
        client.responses.retrieve(name),
        reciter.http.post("/v1/responses", json=body).json(),
    )
    assert (retrieved.usage.output_tokens, retrieved.token_ids) == (200, undisturbed["token_ids"])


def test_a_running_response_is_cancelled(client):
    endless = {"ignore_eos": True, "logit_bias": {"64": 100}}
    name = client.responses.create(**request_for("hi", background=True, extra_body=endless)).id
    cancelled = client.responses.cancel(name)
    assert (cancelled.status, cancelled.usage.output_tokens < CONTEXT - 4) == ("cancelled", True)
    assert client.responses.retrieve(name) == cancelled


def user(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "status", "param", "words"),
    [
        ({"model": "gpt"}, 404, "model", "`gpt` does not exist"),
        ({"previous_response_id": UNKNOWN}, 404, "previous_response_id", "does not exist, or has expired"),
        ({"input": [{"id": "msg_" + "0" * 25}]}, 404, "input[0].id", "does not exist"),
        ({"input": [{"id": "other"}]}, 404, "input[0].id", "`other`"),
        ({"input": []}, 400, "input", "no content"),
        ({"input": "x" * 2000}, 400, "input", "maximum context length is"),
        ({"input": [{"role": "user"}]}, 400, "input[0]", "`content`"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]}, 400, "input", "id `c`"),
        ({"input": [{"type": "web_search_call"}]}, 400, "input[0]", "`web_search_call` items"),
        (user({"type": "input_image", "image_url": "data:,"}), 400, "input", "without vision"),
        (user({"type": "input_file", "file_id": "f"}), 400, "input[0].content", "`input_file`"),
        ({"tools": [{"type": "web_search"}]}, 400, "tools[0]", "`web_search`"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, 400, "tool_choice", "`file_search`"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "f"}}, 400, "tool_choice", "not in"),
        ({"text": {"format": {"type": "json_schema"}}}, 400, "text.format", "`schema`"),
        ({"reasoning": {"effort": "vast"}}, 400, "reasoning.effort", "must be one of"),
        ({"max_output_tokens": 1, "max_tokens": 2}, 400, "max_tokens", "conflicts with `max_output_tokens`"),
        ({"background": True, "store": False}, 400, "background", "`store: false`"),
        ({"metadata": {"a": 1}}, 400, "metadata", "expected `str`"),
        ({"tools": [TIME_TOOL | {"big": 2**70}]}, 400, "tools", "64 bits"),
        ({"conversation": "conv_1"}, 400, "conversation", "does not support"),
        ({"include": ["reasoning.encrypted"]}, 400, "include", "`reasoning.encrypted_content`"),
        ({"max_tool_calls": -1}, 400, "max_tool_calls", ">= 0"),
        ({"max_tool_calls": "many"}, 400, "max_tool_calls", "expected `int"),
        ({"truncation": "auto", "input": "x" * 2000}, 400, "input", "maximum context length is"),
        ({"text": {"verbosity": "vast"}}, 400, "text.verbosity", "`low`"),
        ({"reasoning": {"mode": "pro"}}, 400, "reasoning.mode", "does not support"),
        ({"tools": [{"type": "tool_search"}]}, 400, "tools[0]", "`tool_search`"),
        ({"input": [{"type": "custom_tool_call", "call_id": "c", "name": "f"}]}, 400, "input[0]", "`input`"),
        ({"input": [{"type": "additional_tools", "tools": [{}]}]}, 400, "input[0].tools[0].type", "required"),
    ],
)
def test_a_refusal_names_its_cause(client, fields, status, param, words):
    with pytest.raises(openai.APIStatusError) as caught:
        client.responses.create(**request_for("hi"), stream=True, extra_body=fields)
    assert (caught.value.status_code, caught.value.param) == (status, param)
    assert words in caught.value.body["message"]


@pytest.mark.parametrize(
    ("query", "param"),
    [
        ("?stream=true&starting_after=x", "starting_after"),
        ("?starting_after=1", "starting_after"),
        ("?stream=yes", "stream"),
        ("/input_items?limit=0", "limit"),
        ("/input_items?after=x", "after"),
    ],
)
def test_a_bad_query_is_refused(client, reciter, query, param):
    name = client.responses.create(**request_for("hi", max_output_tokens=1)).id
    reply = reciter.http.get(f"/v1/responses/{name}{query}")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_options_for_built_in_tools_leave_functions_alone(client):
    request = request_for("act", tools=TOOLS, include=list(get_args(ResponseIncludable)), max_tool_calls=1)
    response = client.responses.create(**request)
    assert (said(response)[-2:], response.max_tool_calls) == ([SKY, TIME], 1)
