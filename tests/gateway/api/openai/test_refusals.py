"""Bad input gets a 4xx that names the field, before any event, and disturbs nothing."""

import json

import pytest

from tests.gateway.calls import CHAT, USER, chat, completion, first, refused, wait_until_idle
from tests.support.servers import APPLE, SHORT_VOCAB

HUGE = 2**70
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def one_field(build, name, *values):
    return [(build(**{name: value}), name) for value in values]


BAD = [
    *one_field(chat, "temperature", -0.1, 1001, "hot", True, float("nan"), float("inf"), 10**400),
    *one_field(chat, "top_p", -1, 1.1),
    *one_field(chat, "top_k", -2, 1.5),
    *one_field(chat, "min_p", 2),
    *one_field(chat, "presence_penalty", 3),
    *one_field(chat, "frequency_penalty", -3),
    *one_field(chat, "repetition_penalty", 0, 101),
    *one_field(chat, "logit_bias", {"1": 101}, {"apple": 1}, {"1": float("nan")}, {str(HUGE): 1}, [1]),
    *one_field(chat, "n", 0, 1025),
    *one_field(chat, "max_tokens", -1, HUGE),
    *one_field(chat, "min_tokens", 21),
    *one_field(chat, "priority", HUGE),
    *one_field(chat, "stop", [1], ["x"] * 65, "x" * 1025),
    *one_field(chat, "stop_token_ids", [HUGE]),
    *one_field(chat, "thinking_token_budget", -2, 1.5, True, "4"),
    *one_field(chat, "reasoning_effort", "utmost"),
    *one_field(chat, "top_logprobs", 3, 21),
    *one_field(chat, "messages", None, [], "Hi", ["Hi"]),
    *one_field(chat, "chat_template_kwargs", {"a": HUGE}),
    *one_field(chat, "tool_choice", "required", "any", TOOL),
    *one_field(chat, "tools", [{"function": {"name": "find", "parameters": {"maximum": HUGE}}}]),
    *one_field(chat, "response_format", {"type": "json_schema"}),
    *one_field(chat, "guided_regex", "("),
    *one_field(chat, "use_beam_search", True),
    *one_field(chat, "repetition_detection", {"max_pattern_size": 4, "min_count": 3}),
    *one_field(chat, "tool_choice", {"type": "custom"}, {"allowed_tools": {"tools": [TOOL]}}),
    *one_field(chat, "best_of", 3),
    *one_field(chat, "functions", [TOOL["function"]]),
    *one_field(chat, "bad_words", ["apple"]),
    *one_field(completion, "prompt", None, "", [], [[]], [HUGE], [1, "a"], ["a"] * 2049, 5),
    *one_field(completion, "logprobs", 21),
    *one_field(completion, "suffix", "end"),
    (completion(prompt=["a"] * 100, n=100), "n"),
    (chat(thinking_token_budget=1, max_thinking_tokens=2), "max_thinking_tokens"),
    (chat(thinking={"budget_tokens": -5}), "thinking.budget_tokens"),
    (chat(response_format={"type": "json_object"}, regex="a"), "regex"),
    (chat(response_format={"type": "yaml"}), "response_format.type"),
    (chat(continue_final_message=True, add_generation_prompt=True), "continue_final_message"),
    (chat(messages=[USER, {"content": "Hi"}]), "messages[1].role"),
    (chat(messages=[{"role": "user", "content": [IMAGE]}]), "messages[0].content"),
    (chat(tools=[TOOL, {"type": "function"}]), "tools[1].function"),
]


@pytest.mark.parametrize(("body", "param"), BAD, ids=[param for _, param in BAD])
def test_the_field_at_fault_is_named(babbler, body, param):
    error = refused(babbler, body)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


def test_what_only_the_tokenizer_can_refuse_disturbs_no_other_stream(babbler):
    pids = babbler.pids()
    with babbler.http.stream("POST", CHAT, json=chat(stream=True, max_tokens=40)) as alongside:
        for token in (SHORT_VOCAB, -1):
            wrong = {"prompt": [APPLE, token], "logit_bias": {str(token): 1}, "stop_token_ids": [token]}
            for name, value in wrong.items():
                assert refused(babbler, completion(**{name: value}))["param"] == name
        assert refused(babbler, completion(prompt="\u0004"))["param"] == "prompt"
        assert refused(babbler, completion(prompt=["Hi", "\u0004"]))["param"] == "prompt"
        events = [json.loads(line[6:]) for line in alongside.iter_lines() if line.startswith("data: {")]
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == " apple" * 40
    assert first(babbler, completion(max_tokens=1))["text"] == " apple"
    assert babbler.pids() == pids
    wait_until_idle(babbler)


@pytest.mark.parametrize(
    "body",
    [
        chat(messages=[{"role": "user", "content": " apple" * 9000}]),
        completion(prompt="Hi there", max_tokens=8191),
    ],
)
def test_an_overlong_request_is_refused_in_the_words_that_clients_look_for(babbler, body):
    error = refused(babbler, body)
    assert error["code"] == "context_length_exceeded"
    assert "maximum context length is 8192" in error["message"]


def test_unknown_models_routes_and_methods_get_the_error_body(babbler):
    assert refused(babbler, chat(model="gpt-4"), 404)["code"] == "model_not_found"
    assert "/v1/chat" in refused(babbler, {}, 404, "/v1/chat")["message"]
    assert "POST" in refused(babbler, {}, 405, "/v1/models")["message"]
