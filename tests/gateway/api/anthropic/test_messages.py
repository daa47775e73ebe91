"""/v1/messages through the anthropic SDK."""

import re

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent

from tests.gateway.api.recital import CITY, CONTEXT, KEY, REPLIES, UTC
from tests.gateway.api.wire import events_in, strictly
from tests.support.servers import at_once

TOOLS = [{"name": "sky", "input_schema": CITY}, {"name": "os__time", "input_schema": UTC}]
SKY, TIME = ("sky", {"city": "Köln"}), ("os__time", {"utc": True})
OFF = {"type": "disabled"}


@pytest.fixture(scope="module")
def client(reciter):
    with anthropic.Anthropic(base_url=reciter.url, api_key=KEY, max_retries=0, timeout=120) as client:
        yield client


def request_for(question, extra=None, **fields):
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
    extra_body = {"temperature": 0} | (extra or {})
    return {"model": "tiny", "messages": messages, "max_tokens": 200, "extra_body": extra_body} | fields


def said(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]


def gist(message):
    usage, signatures = message.usage, [getattr(block, "signature", None) for block in message.content]
    counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
    return said(message), signatures, message.stop_reason, message.stop_sequence, counts


def ask(client, question, **fields):
    """The whole reply, which the stream adds up to."""
    request = request_for(question, **fields)
    with client.messages.stream(**request) as stream:
        raw = client.messages.with_raw_response.create(**request)
        strictly(Message, raw.http_response.json())
        assert gist(stream.get_final_message()) == gist(raw.parse())
    return raw.parse()


def test_a_plain_reply_and_its_usage(client):
    reply = ask(client, "hi", system=[{"type": "text", "text": "Be kind."}], metadata={"user_id": "u"})
    assert gist(reply) == ([("text", "Grüß dich.")], [None], "end_turn", None, (4, 13))
    assert (reply.model, reply.id[:4]) == ("tiny", "msg_")


def test_thinking_text_and_calls_are_blocks_in_order(client):
    reply = ask(client, "act", tools=TOOLS)
    assert said(reply) == [("thinking", "Ask."), ("text", "Wait."), SKY, TIME]
    assert (reply.stop_reason, reply.usage.output_tokens_details.thinking_tokens) == ("tool_use", 6)
    assert reply.content[2].id != reply.content[3].id


def test_events_have_the_sdks_types_and_anthropics_order(reciter):
    body = {"messages": [{"role": "user", "content": "act"}], "max_tokens": 200, "temperature": 0}
    text = reciter.http.post("/v1/messages", json=body | {"tools": TOOLS, "stream": True}).text
    events = events_in(text, RawMessageStreamEvent)
    names = " ".join(event.get("delta", {}).get("type", event["type"]) for event in events)
    runs = ["(thinking_delta )+signature_delta ", "(text_delta )+", *["(input_json_delta )+"] * 2]
    blocks = "".join(f"content_block_start {run}content_block_stop " for run in runs)
    assert re.fullmatch(f"message_start {blocks}message_delta message_stop", names)
    assert "id: " not in text


def test_a_conversation_goes_on_after_its_calls(client):
    first = ask(client, "act", tools=TOOLS)
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": "rain"} for call in first.content[2:]
    ]
    history = [
        {"role": "user", "content": "act"},
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    assert said(ask(client, history, tools=TOOLS)) == [("text", "Take a hat.")]


def test_tool_choice_in_every_form(client):
    def calls(question, **choice):
        reply = ask(
            client, question, tools=TOOLS, tool_choice=choice, thinking=OFF if question == "hi" else {}
        )
        return [block.name for block in reply.content if block.type == "tool_use"]

    unneeded, forbidden, single, required, named = at_once(
        lambda: calls("hi", type="auto"),
        lambda: calls("act", type="none"),
        lambda: calls("act", type="auto", disable_parallel_tool_use=True),
        lambda: calls("hi", type="any", disable_parallel_tool_use=True),
        lambda: calls("act", type="tool", name="os__time"),
    )
    assert unneeded == forbidden == []
    assert (single, len(required), named) == (["sky"], 1, ["os__time"])


@pytest.mark.parametrize("budget", [0, 3, 6])
def test_the_thinking_budget_is_enforced(client, budget):
    reply = ask(client, "think", thinking={"type": "enabled", "budget_tokens": budget}, max_tokens=12)
    thoughts = [block.thinking for block in reply.content if block.type == "thinking"]
    assert "".join(thoughts) == "Let me see."[:budget]
    assert reply.usage.output_tokens_details.thinking_tokens == budget + 2


def test_thinking_is_adaptive_disabled_or_omitted(client):
    shown = ask(client, "think", thinking={"type": "adaptive"}, output_config={"effort": "high"})
    assert said(shown) == [("thinking", "Let me see."), ("text", "Yes.")]
    omitted = ask(client, "think", thinking={"type": "adaptive", "display": "omitted"})
    assert said(omitted) == [("thinking", ""), ("text", "Yes.")]
    assert omitted.content[0].signature == shown.content[0].signature != ""
    off = ask(client, "think", thinking=OFF, max_tokens=12)
    assert "thinking" not in [block.type for block in off.content]


def test_stop_reasons(client):
    assert gist(ask(client, "rain", stop_sequences=[" hat"]))[:4] == (
        [("text", "Take a")],
        [None],
        "stop_sequence",
        " hat",
    )
    cut = ask(client, "rain", max_tokens=4)
    assert (said(cut), cut.stop_reason) == ([("text", "Take")], "max_tokens")
    warming = ask(client, "rain", max_tokens=0)
    assert (warming.content, warming.stop_reason) == ([], "max_tokens")


def test_a_call_that_is_cut_short_is_the_same_streamed_and_whole(client):
    reply = ask(client, "act", tools=TOOLS, max_tokens=53)
    assert (said(reply)[2:], reply.stop_reason) == ([("sky", {})], "max_tokens")


def test_max_tokens_is_cut_to_the_context_and_cache_reads_are_counted(client):
    request = request_for("x" * (CONTEXT - 5), max_tokens=20_000, extra={"ignore_eos": True})
    first, again = (client.messages.create(**request) for _ in range(2))
    assert (first.stop_reason, first.usage.output_tokens) == ("model_context_window_exceeded", 3)
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (CONTEXT - 3, 0)
    assert again.usage.input_tokens == CONTEXT - 3 - again.usage.cache_read_input_tokens < 100


def test_a_prefill_is_continued(client):
    """The template shows only the last message."""
    history = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "rain:Take"}]
    assert said(ask(client, history)) == [("text", " a hat.")]


def test_an_output_format(client):
    class Clock(pydantic.BaseModel):
        utc: bool

    assert client.messages.parse(**request_for("json"), output_format=Clock).parsed_output == Clock(utc=False)
    forced = {"format": {"type": "json_schema", "schema": {"const": "only"}}}
    assert said(ask(client, "hi", output_config=forced, thinking=OFF)) == [("text", '"only"')]


def test_count_tokens_is_the_prompts_length_even_past_the_context(client):
    for length in (3, 2 * CONTEXT):
        messages = [{"role": "user", "content": "x" * length}]
        assert client.messages.count_tokens(model="tiny", messages=messages).input_tokens == length + 2


def test_a_document_is_in_the_prompt(client):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Fig."}}
    reply = client.messages.create(
        **request_for([{"role": "user", "content": [document]}], {"return_token_ids": True}, max_tokens=0)
    )
    plain = client.messages.create(
        **request_for("<document>\nFig.\n</document>", {"return_token_ids": True}, max_tokens=0)
    )
    assert reply.prompt_token_ids == plain.prompt_token_ids


def test_what_claude_code_sends(client):
    cached = {"cache_control": {"type": "ephemeral"}}
    with client.beta.messages.stream(
        **request_for(
            [{"role": "user", "content": [{"type": "text", "text": "hi"} | cached]}], max_tokens=32_000
        ),
        betas=["claude-code-20250219", "context-management-2025-06-27"],
        system=[{"type": "text", "text": "x-anthropic-billing-header: cc_version=2"}],
        tools=[TOOLS[0] | cached, TOOLS[1] | {"defer_loading": True}],
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    ) as stream:
        assert stream.get_final_text() == REPLIES["hi"]


def test_a_seed_gives_chats_tokens(client, reciter):
    fields = {"temperature": 3, "seed": 7, "return_token_ids": True}
    request = request_for("hi", extra=fields, max_tokens=20)
    body = {"messages": request["messages"], "max_tokens": 20} | fields
    (chat,) = reciter.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert client.messages.create(**request).token_ids == chat["token_ids"]
    assert (
        client.messages.create(**request | {"extra_body": fields | {"seed": 8}}).token_ids
        != chat["token_ids"]
    )


def test_a_background_message_is_resumed_after_any_event(reciter):
    body = {"messages": [{"role": "user", "content": "think"}], "max_tokens": 50, "temperature": 0}
    receipt = strictly(Message, reciter.http.post("/v1/messages", json=body | {"background": True}).json())
    path = f"/v1/streams/{receipt['id']}"
    events = events_in(reciter.http.get(path).text, RawMessageStreamEvent)
    for last in (0, 5, len(events) - 1):
        assert (
            events_in(reciter.http.get(path, headers={"last-event-id": f"{last}"}).text) == events[last + 1 :]
        )
    assert reciter.http.get(path, params={"stream": "false"}).json()["content"][1]["text"] == "Yes."


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "claude"}, 404, "`claude` does not exist"),
        ({"max_tokens": None}, 400, "`max_tokens` is required"),
        ({"messages": []}, 400, "`messages`"),
        ({"messages": [{"role": "assistant", "content": ""}]}, 400, "no content"),
        (user({"type": "image", "source": {}}), 400, "need a `base64` or `url` source"),
        (user({"type": "document", "source": {"type": "base64", "data": "JVBERi0x"}}), 400, "PDFs"),
        (user({"type": "text"}), 400, "lacks a field"),
        (user({"type": "tool_result", "tool_use_id": "t"}), 400, "no tool call before it has the id `t`"),
        (user({"type": "text", "text": "x" * 2000}), 400, "prompt is too long: 2002 tokens > 1024 maximum"),
        (user({"type": "text", "text": "x" * 1022}), 400, "prompt is too long: 1025 tokens > 1024 maximum"),
        (user({"type": "text", "text": "x" * 99999}), 400, "prompt is too long: 1025 tokens > 1024 maximum"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "`web_search_20250305`"),
        ({"tools": [{"name": "sky"}]}, 400, "`input_schema`"),
        ({"tools": TOOLS[:1] * 2}, 400, "another tool has that name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "fly"}}, 400, "not in `tools`"),
        ({"tool_choice": {"type": "any"}}, 400, "there are no `tools`"),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, 400, "`thinking.budget_tokens`"),
        ({"thinking": {"budget_tokens": 2}, "thinking_token_budget": 3}, 400, "conflicts with"),
        ({"stop_sequences": ["a"], "stop": ["b"]}, 400, "conflicts with `stop_sequences`"),
        ({"output_format": {"type": "json_schema", "schema": UTC}, "regex": "a"}, 400, "cannot be combined"),
        ({"output_format": {"type": "json_schema", "schema": {"type": "cat"}}}, 400, "Invalid output_format"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, 400, "`compact_20260112`"),
        ({"mcp_servers": [{"name": "m"}]}, 400, "`mcp_servers`"),
        ({"n": 2}, 400, "`n`"),
    ],
)
def test_a_refusal_names_its_cause_in_anthropics_form(client, fields, status, words):
    with pytest.raises(anthropic.APIStatusError) as caught:
        client.messages.create(**request_for("hi", extra=fields), stream=True)
    error = strictly(ErrorResponse, caught.value.body)["error"]
    kind = {400: "invalid_request_error", 404: "not_found_error"}[status]
    assert (caught.value.status_code, error["type"]) == (status, kind)
    assert words in error["message"]


def test_a_wrong_key_is_refused_in_anthropics_form(client):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        client.with_options(api_key="wrong").messages.create(**request_for("hi"))
    assert strictly(ErrorResponse, caught.value.body)["error"]["type"] == "authentication_error"


def test_a_model_is_described_in_anthropics_fields_too(client, reciter):
    [model] = client.models.list()
    assert (model.display_name, model.max_input_tokens) == ("tiny", CONTEXT)
    assert model == client.models.retrieve("tiny")
    sent = strictly(ModelInfo, reciter.http.get("/v1/models/tiny").json())
    assert model.created_at.timestamp() == sent["created"]
    assert not list(client.models.list(lifecycle=["retired"]))
    for query in ({"limit": 0}, {"after_id": "other"}):
        with pytest.raises(anthropic.BadRequestError, match=next(iter(query))):
            client.models.list(**query)
