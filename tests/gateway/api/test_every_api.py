"""One option behaves alike in every API."""

import json
import re

import pytest

from tests.gateway.api.recital import CONTEXT

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
PATHS = [CHAT, MESSAGES, RESPONSES, "/v1/completions", "/generate"]


def post(server, path, question, max_tokens=16, **fields):
    """The question's prompt has the same tokens on every path."""
    if path == "/generate":
        body = {"text": f"{question}:", "sampling_params": {"temperature": 0, "max_new_tokens": max_tokens}}
        return server.http.post(path, json=body | fields)
    asked = {RESPONSES: {"input": question}, "/v1/completions": {"prompt": f"{question}:"}}
    body = asked.get(path, {"messages": [{"role": "user", "content": question}]})
    options = {"temperature": 0, "max_tokens": max_tokens, "return_token_ids": True}
    return server.http.post(path, json=body | options | fields)


def ids_in(response):
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply.get("output_ids") or reply.get("choices", [reply])[0]["token_ids"]


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"thinking_budget": 3}, 3),
        ({"enable_thinking": True, "thinking_budget": 3}, 3),
        ({"reasoning": {"max_tokens": 3}}, 3),
        ({"thinking": {"type": "enabled", "budget_tokens": 3}}, 3),
        ({"reasoning": {"effort": "none"}}, 0),
        ({"reasoning": {"enabled": False}}, 0),
        ({"enable_thinking": False, "thinking_budget": 3}, 0),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, 0),
    ],
)
def test_every_spelling_of_a_thinking_option_gives_the_same_tokens(reciter, fields, budget):
    def tokens(path, **given):
        return ids_in(post(reciter, path, "think", 6, min_answer_tokens=0, **given))

    expected = tokens(CHAT, thinking_token_budget=budget)
    assert expected != tokens(CHAT)
    assert {path: tokens(path, **fields) for path in PATHS} == dict.fromkeys(PATHS, expected)


@pytest.mark.parametrize(
    "path", [*PATHS, "/tokenize", "/v1/messages/count_tokens", "/v1/responses/input_tokens"]
)
@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": True, "thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": True, "effort": "none"}},
        {"reasoning": {"effort": "low"}, "reasoning_effort": "high"},
        {"reasoning": {"max_tokens": 1}, "thinking_budget": 2},
    ],
)
def test_thinking_options_that_contradict_each_other_are_refused(reciter, path, fields):
    given = {"input": "hi", "messages": None} if "input_tokens" in path else {}
    response = post(reciter, path, "hi", **fields, **given)
    assert (response.status_code, "conflicts with" in response.text) == (400, True)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize("fields", [{"reasoning": {"exclude": True}}, {"include_reasoning": False}])
def test_reasoning_is_left_out_whole_and_streamed(reciter, path, fields):
    whole = post(reciter, path, "think", 100, **fields).text
    assert ("Yes." in whole, "Let me see." in whole) == (True, False)
    for given, shown in (({}, True), (fields, False)):
        streamed = post(reciter, path, "think", 100, stream=True, **given).text
        assert any(f'"{key}":"L' in streamed for key in ("reasoning", "thinking", "delta")) == shown


def forced_in(response, path):
    found = [json.loads(one) for one in re.findall(r'"forced_positions":(\[.*?\])', response.text)]
    return found[-1] if path == "/generate" else [position for some in found for position in some]


@pytest.mark.parametrize("path", PATHS)
def test_the_budgets_phrase_is_marked_whole_and_streamed(reciter, path):
    fields = {"thinking_budget": 3, "min_answer_tokens": 0}
    free, cut = ids_in(post(reciter, path, "think", 40)), post(reciter, path, "think", 200, **fields)
    end_marker = free[len("Let me see.") + 1]
    phrase = [*range(4, ids_in(cut).index(end_marker) + 1)]
    assert forced_in(cut, path) == forced_in(post(reciter, path, "think", 200, stream=True, **fields), path)
    assert forced_in(cut, path) == phrase != []
    assert forced_in(post(reciter, path, "think", 40), path) == [], "the model wrote that end marker itself"


def test_tokens_that_a_grammar_dictates_are_marked_in_the_logprobs(reciter):
    fields = {"structured_outputs": {"regex": r"Gr[a-zü]ß di[a-z]h\."}, "enable_thinking": False}
    [choice] = post(reciter, CHAT, "hi", logprobs=True, **fields).json()["choices"]
    entries = choice["logprobs"]["content"]
    assert choice["forced_positions"] == [at for at, one in enumerate(entries) if one.get("forced")]
    assert [one["bytes"] for one in entries if "forced" not in one] == [["ü".encode()[0]], [ord("c")]]
    fields["include"] = ["message.output_text.logprobs"]
    [part] = post(reciter, RESPONSES, "hi", **fields).json()["output"][-1]["content"]
    assert [one.get("forced") for one in part["logprobs"]] == [one.get("forced") for one in entries[:-1]]


@pytest.mark.parametrize("path", PATHS)
def test_only_a_cap_that_no_prompt_could_meet_is_always_cut_to_fit(reciter, path):
    question = "x" * (CONTEXT - 5)
    for cap in (CONTEXT, 32_000):
        assert 0 < len(ids_in(post(reciter, path, question, cap))) <= 3
    possible = post(reciter, path, question, CONTEXT - 1)
    assert possible.status_code == (200 if path in (MESSAGES, RESPONSES) else 400)
    assert "maximum context length" in post(reciter, path, "x" * (CONTEXT - 2), 32_000).text
