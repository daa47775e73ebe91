"""Markers count only where they mean something: with default flags, in each API, streamed and whole."""

import json
from typing import NamedTuple

import anthropic
import pytest

from tests.cli.replay.commands import answer
from tests.support.reciter import train_reciter
from tests.support.servers import PLAIN_HTTP, Server
from tokenbus.stages.model.thinking_markers import CLOSING_SENTENCE

CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
REPLIES = {
    "cut": f"<think>So{CLOSING_SENTENCE}</think>\n</think>\nFig.",
    "tag": "<think>ok</think>Strip the `<think>` tag first.",
    "mention": "<think>No <tool_call> is needed.</think>Fig.",
    "draft": f"<think>I will send {CALL} That is right.</think>{CALL}",
    "closed": f"<think>hm{CALL}</think>",
    "open": f"<think>hm{CALL}",
    "dropped": f"<think>hm{CALL}</think>Fig.",
}
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
ROOM = 400


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: int = 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server("--model", train_reciter(tmp_path_factory.mktemp("reciter"), REPLIES)) as running:
        yield running


def by_chat(server, question, tools, extra):
    request = {"model": server.model, "messages": [{"role": "user", "content": question}], "max_tokens": ROOM}
    request |= {"extra_body": extra} | (
        {"tools": [{"type": "function", "function": FUNCTION}]} if tools else {}
    )
    with server.client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for reply in (streamed, server.client.chat.completions.create(**request)):
        message = reply.choices[0].message
        yield Said(
            getattr(message, "reasoning", "") or "", message.content or "", len(message.tool_calls or [])
        )


def by_responses(server, question, tools, extra):
    request = {"model": server.model, "input": question, "max_output_tokens": ROOM, "extra_body": extra}
    request["tools"] = [{"type": "function", "strict": False, **FUNCTION}] * tools
    *_, last = server.client.responses.create(stream=True, **request)
    for reply in (last.response, server.client.responses.create(**request)):
        thoughts = [part.text for item in reply.output if item.type == "reasoning" for part in item.content]
        yield Said(
            "".join(thoughts), reply.output_text, sum(item.type == "function_call" for item in reply.output)
        )


def by_messages(server, question, tools, extra):
    http = anthropic.DefaultHttpxClient(**PLAIN_HTTP)
    client = anthropic.Anthropic(base_url=server.url, api_key="none", http_client=http)
    request = {"model": server.model, "messages": [{"role": "user", "content": question}], "max_tokens": ROOM}
    request |= {"tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}] * tools, "extra_body": extra}
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for blocks in (streamed.content, client.messages.create(**request).content):
        texts = ("".join(getattr(block, kind, "") for block in blocks) for kind in ("thinking", "text"))
        yield Said(*texts, sum(block.type == "tool_use" for block in blocks))


@pytest.mark.parametrize("ask", [by_chat, by_responses, by_messages])
@pytest.mark.parametrize(
    ("question", "tools", "budget", "said"),
    [
        ("cut", False, 2, Said(f"So{CLOSING_SENTENCE}", "Fig.")),
        ("tag", False, -1, Said("ok", "Strip the `<think>` tag first.")),
        ("mention", False, -1, Said("No <tool_call> is needed.", "Fig.")),
        ("mention", True, -1, Said("No <tool_call> is needed.", "Fig.")),
        ("draft", True, -1, Said(f"I will send {CALL} That is right.", "", 1)),
        ("dropped", True, -1, Said(f"hm{CALL}", "Fig.")),
        ("closed", True, -1, Said("hm", "", 1)),
        ("closed", True, 3, Said("hm", "", 1)),
        ("closed", False, -1, Said(f"hm{CALL}", "")),
        ("open", True, -1, Said("hm", "", 1)),
        ("open", True, 9, Said("hm", "", 1)),
    ],
)
def test_a_reply_is_split_as_its_writer_meant(server, ask, question, tools, budget, said):
    assert [*ask(server, question, tools, {"temperature": 0, "thinking_token_budget": budget})] == [said] * 2


def chat(server, question, tools=True, **fields):
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": ROOM}
    body["tools"] = [{"type": "function", "function": FUNCTION}] * tools
    return server.http.post("/v1/chat/completions", json=body | fields).raise_for_status().json()


@pytest.mark.parametrize(
    ("question", "tools", "budget", "thought"),
    [
        ("mention", False, 4, "No <tool_call>"),
        ("mention", True, 4, "No <tool_call> "),
        ("mention", True, 7, "No <tool_call> is"),
        ("draft", True, 20, f"I will send {CALL} T"),
    ],
)
def test_the_budget_holds_after_a_mention_or_a_draft(server, question, tools, budget, thought):
    [choice] = chat(server, question, tools, thinking_token_budget=budget)["choices"]
    assert choice["message"]["reasoning"].startswith(thought + CLOSING_SENTENCE)


def test_a_budget_of_zero_gives_an_empty_block(server):
    reply = chat(server, "tag", False, thinking_token_budget=0, max_tokens=2)
    assert (reply["choices"][0]["message"]["reasoning"], reply["choices"][0]["reasoning_end"]) == (
        None,
        "budget",
    )
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2


def test_a_call_in_thinking_that_is_cut_short_is_reasoning(server):
    [choice] = chat(server, "open", max_tokens=9)["choices"]
    assert (choice["message"]["reasoning"], choice["finish_reason"]) == ('hm<tool_call>\n{"na', "length")
    assert "tool_calls" not in choice["message"]


def test_a_forced_call_may_be_made_inside_thinking(server):
    [choice] = chat(server, "closed", tool_choice="required")["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (json.loads(call["function"]["arguments"]), choice["reasoning_end"]) == ({}, "tool_call")


@pytest.mark.parametrize("question", ["tag", "mention", "draft", "closed", "open"])
def test_trace_and_replay_follow_the_same_rule(server, question):
    reply, at = chat(server, question), ("--data-dir", server.data_dir)
    [sample] = answer("trace", reply["id"], *at)["samples"]
    thoughts = [token for token in sample["tokens"] if token["kind"] != "answer"]
    assert len(thoughts) == reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert [token["marker"] for token in sample["tokens"]].count("start") == 1
    assert answer("replay", reply["id"], *at)["same"]
