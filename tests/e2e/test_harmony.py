"""A family that shares nothing with Hermes, through a whole server: gpt-oss's channels."""

import json

import anthropic
import psutil
import pytest

from tests.e2e.test_tool_calls import ask, calls_of, request_for, summary
from tests.support.reciter import TEMPLATE, train_reciter
from tests.support.servers import Server
from tokenbus.stages.formats import FORMATS

FORM = FORMATS["harmony"]
THOUGHT = f"{FORM.thinking.start}Let me see.{FORM.thinking.end}"
HEADER = "<|channel|>commentary to=functions.sky <|constrain|>json<|message|>"
FAR = {"city": "Llanfairpwllgwyngyll, past the bridge; then 2 km by bus or 7 by foot, if dry"}
REPLIES = {
    "chat": f"{THOUGHT}<|channel|>final<|message|>Hello.<|return|>",
    "far": f"{THOUGHT}{HEADER}{json.dumps(FAR)}<|call|>",
    "raw": f'{HEADER}{{"city": "a\nb",}}<|call|>',
    "bad": f'{HEADER}{{"n": 1, "m": 2*3}}<|call|>',
}
LOOSE = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = TEMPLATE.replace("<tool_call>, </think>", THOUGHT + HEADER)
    folder = train_reciter(tmp_path_factory.mktemp("harmony"), REPLIES, template, [*FORM.tags, *FORM.stops])
    with Server("--model", folder) as server:
        yield server


def test_a_plain_chat_has_reasoning_and_no_header(server):
    messages = [{"role": "user", "content": "chat"}]
    reply = server.client.chat.completions.create(model=server.model, messages=messages, temperature=0)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("Let me see.", "Hello.")


@pytest.mark.parametrize(("budget", "end"), [(-1, "natural"), (0, None), (3, "budget")])
def test_a_format_and_a_forced_call_follow_the_thinking(server, budget, end):
    options = {"thinking_token_budget": budget}
    choice = {"structured_outputs": {"choice": ["Hi", "Hello."]}}
    words, _ = ask(server, "chat", tool_choice="none", extra_body=options | choice)
    assert summary(words) in [("Hi", [], "stop"), ("Hello.", [], "stop")]
    named = {"type": "function", "function": {"name": "time"}}
    call, _ = ask(server, "far", tool_choice=named, extra_body=options)
    assert calls_of(call) in [[("time", {"utc": value})] for value in (True, False)]
    assert (words.reasoning_end, call.reasoning_end) == (end, end)


@pytest.mark.parametrize(
    ("question", "arguments", "stop_reason"),
    [("raw", {"city": "a\nb"}, "tool_use"), ("bad", {"INVALID_JSON": '{"n": 1, "m": 2*3}'}, "end_turn")],
)
def test_wrong_json_is_repaired_or_reported(server, question, arguments, stop_reason):
    reply = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        model=server.model,
        messages=[{"role": "user", "content": question}],
        tools=[{"name": "sky", "input_schema": {"type": "object"}}],
        max_tokens=200,
        extra_body={"temperature": 0},
    )
    assert (reply.content[-1].input, reply.stop_reason) == (arguments, stop_reason)
    response = server.client.responses.create(
        model=server.model,
        input=question,
        tools=[{"type": "function", **LOOSE[0]["function"]}],
        temperature=0,
    )
    assert response.output[-1].status == ("completed" if stop_reason == "tool_use" else "incomplete")
    _, [(_, text)], finish = summary(ask(server, question, tools=LOOSE)[0])
    assert (json.loads(text) if finish == "tool_calls" else {"INVALID_JSON": text}) == arguments


def test_a_call_survives_the_death_of_the_stages_that_write_and_read_it(server):
    pids, calls = server.pids(), []
    for chunk in server.client.chat.completions.create(
        **request_for(server, "far", tools=LOOSE), stream=True
    ):
        choice = chunk.choices[0]
        calls += choice.delta.tool_calls or []
        if pids and any(call.function.arguments for call in calls):
            for stage in ("executor", "output-processor", "detokenizer"):
                psutil.Process(pids[stage]).kill()
            pids = None
    assert (pids, choice.finish_reason) == (None, "tool_calls")
    assert [call.function.name for call in calls if call.id] == ["sky"]
    assert "".join(call.function.arguments or "" for call in calls) == json.dumps(FAR)
