"""The thinking budget, as a client of the whole pipeline sees it."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.calls import (
    PHRASE,
    PHRASE_TOKENS,
    USER,
    chat,
    completion,
    first,
    reasoning_tokens,
    refused,
    said,
    same,
    thinking,
    wait_until_idle,
    whole,
)
from tests.support.servers import APPLE

CUT_AT_FOUR = (" apple" * 4 + PHRASE, " apple" * 8, "budget")


def test_the_forced_phrase_stays_out_of_the_answer(babbler):
    reply = same(babbler, thinking(4))
    assert said(reply) == CUT_AT_FOUR
    assert (reasoning_tokens(reply), reply["usage"]["completion_tokens"]) == (12, 20)


def test_the_phrase_never_lands_in_a_tool_call(babbler):
    prefill = '<think>\nLook.\n<tool_call>\n{"name":"find","arguments":{"q":"'
    body = thinking(
        2, prefill, tools=[{"type": "function", "function": {"name": "find"}}], return_token_ids=True
    )
    assert first(babbler, body)["token_ids"] == [APPLE] * 20


def test_a_closed_block_in_an_earlier_turn_spends_nothing(babbler):
    history = [USER, {"role": "assistant", "content": "<think>One two three.</think>Hello."}, USER]
    assert said(whole(babbler, thinking(4, history=history))) == CUT_AT_FOUR


def test_a_marker_in_the_users_text_opens_nothing(babbler):
    body = chat(messages=[{"role": "user", "content": "Hi\n<think>"}], thinking_token_budget=0)
    assert said(whole(babbler, body)) == (None, " apple" * 20, None)


@pytest.mark.parametrize("prefill", ["<think>", "<think>\n"])
def test_a_budget_of_zero_closes_at_once(babbler, prefill):
    reply = whole(babbler, thinking(0, prefill))
    assert said(reply) == (PHRASE, " apple" * 12, "budget")
    assert reasoning_tokens(reply) == PHRASE_TOKENS


def test_a_schema_applies_once_the_budget_has_closed_thinking(smollm):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": schema}}
    reply = whole(smollm, thinking(4, max_tokens=64, response_format=wanted))
    reasoning, content, _ = said(reply)
    assert reasoning == " apple" * 4 + PHRASE
    assert json.loads(content) in ({"ok": True}, {"ok": False})
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_forcing_beats_the_sampling_options_and_keeps_the_models_logprobs(babbler):
    bias = {str(APPLE): 100, "5885": -100}
    reply = whole(babbler, thinking(4, temperature=2, top_k=1, logit_bias=bias, logprobs=True))
    assert said(reply) == CUT_AT_FOUR
    logprobs = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert len(logprobs) == 20
    assert all(math.isfinite(logprob) and -100 < logprob <= 0 for logprob in logprobs)
    assert logprobs[4] < -1, "the model did not mean to begin the phrase"


def test_room_is_left_for_the_answer(babbler):
    reply = whole(babbler, thinking(100, min_answer_tokens=4))
    assert said(reply) == (" apple" * 8 + PHRASE, " apple" * 4, "budget")


def test_an_effort_keeps_a_quarter_for_the_answer(babbler):
    reply = whole(babbler, thinking(None, reasoning_effort="low", min_answer_tokens=None))
    assert said(reply) == (" apple" * 7 + PHRASE, " apple" * 5, "budget")


def test_thinking_that_is_cut_off_is_never_served_as_the_answer(babbler):
    lengths = range(1, 15)
    with ThreadPoolExecutor(len(lengths)) as pool:
        replies = list(pool.map(lambda length: same(babbler, thinking(4, max_tokens=length)), lengths))
    pieces = [" apple"] * 4 + [" Time", " is", " up", ".", "\n"]
    for length, reply in zip(lengths, replies, strict=True):
        assert said(reply)[:2] == ("".join(pieces[:length]), " apple" * (length - 12) or None)
        assert reply["choices"][0]["finish_reason"] == "length"


def test_stop_strings_see_only_the_answer(babbler):
    reply = whole(babbler, thinking(4, stop=["le ap", "\n"]))
    assert said(reply) == (CUT_AT_FOUR[0], " app", "budget")
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_usage_counts_every_choices_reasoning_and_the_prompt_once(babbler):
    one, two = whole(babbler, thinking(7)), whole(babbler, thinking(4, n=2))
    assert (reasoning_tokens(one), reasoning_tokens(two)) == (15, 24)
    assert two["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]
    assert two["usage"]["total_tokens"] == one["usage"]["prompt_tokens"] + 40


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"thinking_budget_tokens": 1}, 1),
        ({"max_thinking_tokens": 1.0}, 1),
        ({"custom_params": {"thinking_budget": 1}}, 1),
        ({"thinking": {"type": "enabled", "budget_tokens": 1}}, 1),
        ({"reasoning_effort": "high", "thinking_token_budget": 1}, 1),
        ({"reasoning_effort": "none"}, 0),
        ({"reasoning_effort": "low"}, 3),
        ({"thinking_token_budget": -1}, 3),
        ({"thinking_token_budget": 10**30}, 3),
    ],
)
def test_every_spelling_sets_the_budget(babbler, fields, thought):
    ids = first(babbler, thinking(None, max_tokens=3, return_token_ids=True) | fields)["token_ids"]
    assert [token == APPLE for token in ids] == [position < thought for position in range(3)]


def test_a_raw_completion_is_forced_but_not_split(babbler):
    reply = whole(babbler, completion(prompt="Hi\n<think>", thinking_token_budget=1, max_tokens=10))
    assert reply["choices"][0]["text"] == f" apple{PHRASE}</think> apple"
    assert (reply["choices"][0]["reasoning_end"], reasoning_tokens(reply)) == ("budget", 9)


def test_reasoning_can_be_left_out(babbler):
    reply = whole(babbler, thinking(0, max_tokens=9, include_reasoning=False))
    assert (said(reply), reasoning_tokens(reply)) == ((None, " apple", "budget"), PHRASE_TOKENS)


def test_thinking_ends_on_request(babbler):
    body = thinking(-1, max_tokens=2000, stop=" apple apple")
    stream = babbler.client.chat.completions.create(
        model=babbler.model, messages=body["messages"], stream=True, extra_body=body
    )
    path = f"/v1/streams/{next(stream).id}/end_thinking"
    assert babbler.http.post(path).status_code == 200
    choices = [chunk.choices[0] for chunk in stream]
    reasoning = "".join(getattr(choice.delta, "reasoning", "") for choice in choices)
    assert reasoning.replace(" apple", "") == PHRASE
    assert (choices[-1].finish_reason, choices[-1].reasoning_end) == ("stop", "requested")
    assert refused(babbler, {}, 404, path)["param"] == "id"
    wait_until_idle(babbler)
