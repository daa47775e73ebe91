"""Structured output through the openai SDK. Left alone, the model here would say nothing but " apple"."""

import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.servers import APPLE

USER = {"role": "user", "content": "Is the sky blue?"}
THOUGHT = " apple" * 4 + " Time is up.\n"
BEGIN_THINK, OPEN_BRACE, CLOSE_BRACE = "44", "107", "109"


class Verdict(pydantic.BaseModel):
    ok: bool
    colour: Literal["blue", "grün 🦊"]


FLAG = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "flag", "schema": {"type": "object", **FLAG}}}
FORMATS = {
    "json_object": ({"response_format": {"type": "json_object"}}, r"\{\}"),
    "json_schema": ({"response_format": SCHEMA}, r'\{"ok": ?(true|false)\}'),
    "regex": ({"structured_outputs": {"regex": r"\d{3}-[a-c]"}}, r"[0-9]{3}-[a-c]"),
    "choice": ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
    "lark": ({"structured_outputs": {"grammar": 'start: "(" ("a" | "b") ")"'}}, r"\([ab]\)"),
    "gbnf": ({"guided_grammar": 'root ::= "n=" [1-5]'}, "n=[1-5]"),
}


def request_for(server, *, thinking=False, extra=None, **fields):
    messages, extra = [USER], dict(extra or {})
    if thinking:
        messages = [USER, {"role": "assistant", "content": "<think>"}]
        extra |= {"continue_final_message": True, "add_generation_prompt": False, "thinking_token_budget": 4}
    bias = {str(APPLE): 100, BEGIN_THINK: -100, OPEN_BRACE: 40, CLOSE_BRACE: 50}
    defaults = {"temperature": 0, "max_tokens": 64, "logit_bias": bias}
    return {"model": server.model, "messages": messages, "extra_body": extra} | defaults | fields


@pytest.mark.parametrize("thinking", [False, True], ids=["alone", "after-thinking"])
@pytest.mark.parametrize("kind", FORMATS)
def test_the_answer_has_its_format(babbler, kind, thinking):
    extra, pattern = FORMATS[kind]
    (choice,) = babbler.client.chat.completions.create(
        **request_for(babbler, thinking=thinking, extra=extra)
    ).choices
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == "stop"
    assert getattr(choice.message, "reasoning", None) == (THOUGHT if thinking else None)


def test_parse_and_stream_give_the_same_object_after_thinking(babbler):
    request = request_for(babbler, thinking=True, response_format=Verdict)
    parsed = babbler.client.chat.completions.parse(**request).choices[0].message.parsed
    with babbler.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert isinstance(parsed, Verdict)
    assert (streamed.parsed, streamed.reasoning) == (parsed, THOUGHT)


def test_a_model_may_open_its_own_block_before_a_formatted_answer(babbler):
    bias = {BEGIN_THINK: 50, str(APPLE): 100}
    extra = {"guided_choice": ["yes", "no"], "thinking_token_budget": 4}
    reply = babbler.client.chat.completions.create(**request_for(babbler, extra=extra, logit_bias=bias))
    assert reply.choices[0].message.reasoning == THOUGHT
    assert reply.choices[0].message.content in ("yes", "no")


def test_a_format_does_not_push_the_model_into_thinking(smollm):
    request = request_for(smollm, extra={"guided_regex": "pear"}, logit_bias={})
    assert smollm.client.chat.completions.create(**request).choices[0].message.content == "pear"


@pytest.mark.parametrize("kind", ["json_schema", "choice"])
def test_a_greeting_gets_its_formatted_answer(smollm, kind):
    extra, pattern = FORMATS[kind]
    request = request_for(smollm, extra=extra, logit_bias={}, messages=[{"role": "user", "content": "Hi"}])
    assert re.fullmatch(pattern, smollm.client.chat.completions.create(**request).choices[0].message.content)


def test_a_strict_function_leaves_the_answer_free_under_auto(babbler):
    tools = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": FLAG}}]
    request = request_for(babbler, thinking=True, tools=tools, max_tokens=14, extra={"min_answer_tokens": 2})
    message = babbler.client.chat.completions.create(**request).choices[0].message
    assert (message.reasoning, message.content) == (THOUGHT, " apple" * 2)


def test_each_sample_has_its_own_place_in_the_grammar(babbler):
    reply = babbler.client.completions.create(
        model=babbler.model,
        prompt=["Code:", "Number:"],
        n=3,
        seed=1,
        temperature=2,
        logit_bias={BEGIN_THINK: -100},
        extra_body={"guided_regex": r"\d{2,4}", "min_tokens": 8},
    )
    texts = [choice.text for choice in reply.choices]
    assert all(re.fullmatch(r"\d{4}", text) for text in texts)
    assert len(set(texts)) > 2


def test_an_invalid_grammar_is_refused_while_a_stream_lives(smollm):
    pids = smollm.pids()
    stream = smollm.client.chat.completions.create(**request_for(smollm, max_tokens=20, stream=True))
    chunks = [next(stream)]
    for field, source in [
        ("guided_regex", "(a"),
        ("guided_grammar", "start: b"),
        ("guided_json", {"type": 1}),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            smollm.client.chat.completions.create(**request_for(smollm, extra={field: source}, stream=True))
        assert caught.value.param == field
    chunks += stream
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == " apple" * 20
    assert smollm.pids() == pids
