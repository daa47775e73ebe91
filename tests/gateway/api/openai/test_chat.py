"""/v1/chat/completions: the forms of its input, and what the SDK needs of its output."""

import json

import pytest

from tests.gateway.calls import CHAT, USER, chat, chunks, first, said, same, whole


def prompt_ids(server, messages, **fields):
    body = chat(messages=messages, max_tokens=0, return_token_ids=True, **fields)
    return whole(server, body)["prompt_token_ids"]


def test_the_sdk_gets_the_same_reply_streamed_and_whole(smollm):
    question = {"role": "user", "content": "What is the capital of France?"}
    request = {"model": smollm.model, "messages": [question], "temperature": 0, "max_completion_tokens": 30}
    reply = smollm.client.chat.completions.create(**request)
    with smollm.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        joined = stream.get_final_completion()
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert (reply.object, choice.message.role, choice.finish_reason) == (
        "chat.completion",
        "assistant",
        "stop",
    )
    assert joined.choices[0].message.content == choice.message.content
    assert joined.usage.total_tokens == reply.usage.total_tokens


def test_seeded_choices_differ_finish_apart_and_repeat(smollm):
    def sample():
        options = {"n": 4, "seed": 11, "temperature": 1.5, "stop": ".", "max_tokens": 20}
        with smollm.client.chat.completions.stream(model=smollm.model, messages=[USER], **options) as stream:
            choices = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
            texts = [choice.message.content for choice in stream.current_completion_snapshot.choices]
        assert [choice.index for choice in choices if choice.delta.role] == [0, 1, 2, 3]
        assert sorted(choice.index for choice in choices if choice.finish_reason) == [0, 1, 2, 3]
        return texts

    texts = sample()
    assert len(set(texts)) > 1
    assert sample() == texts


def test_text_parts_are_as_plain_strings_in_every_role(babbler):
    call = {"id": "c", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": "One\nTwo"},
        {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
        {"role": "tool", "content": "Found.", "tool_call_id": "c"},
    ]
    in_parts = [
        message | {"content": [{"type": "text", "text": text} for text in message["content"].split("\n")]}
        for message in plain
    ]
    ids = prompt_ids(babbler, plain)
    assert prompt_ids(babbler, in_parts) == ids
    text = babbler.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert all(message["content"] in text for message in plain)


def test_null_content_is_empty(babbler):
    def history(content):
        return [USER, {"role": "assistant", "content": content, "tool_calls": None, "refusal": None}, USER]

    assert prompt_ids(babbler, history(None)) == prompt_ids(babbler, history(""))


def test_unknown_keys_nulls_and_idle_options_are_tolerated(babbler):
    unknown = {"store": True, "num_ctx": 4096, "stop": None, "tools": [], "n": None, "user": "me"}
    idle = {"best_of": 1, "use_beam_search": False, "modalities": ["text"], "top_k": -1.0, "seed": -(2**80)}
    body = chat(messages=[USER | {"name": "ann"}], stream_options=None, **unknown, **idle)
    assert said(whole(babbler, body)) == (None, " apple" * 20, None)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig"])
def test_lone_surrogates_become_replacement_characters(babbler, encoding):
    body = chat(messages=[{"role": "user", "content": "a\ud83d b🦊"}], max_tokens=0, return_token_ids=True)
    reply = babbler.http.post(CHAT, content=json.dumps(body).encode(encoding)).json()
    assert reply["prompt_token_ids"] == prompt_ids(babbler, [{"role": "user", "content": "a\ufffd b🦊"}])


def test_an_empty_answer_is_an_empty_string(babbler):
    reply = same(babbler, chat(stop=" apple"))
    assert said(reply) == (None, "", None)
    assert (reply["choices"][0]["stop_reason"], reply["usage"]["completion_tokens"]) == (" apple", 1)


def test_every_chunk_can_carry_the_usage_so_far(babbler):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *parts, last = chunks(babbler, chat(max_tokens=4, stream_options=options, return_token_ids=True))
    so_far = 0
    for part in parts:
        so_far += len(part["choices"][0].get("token_ids", []))
        assert part["usage"]["completion_tokens"] == so_far
        assert part["usage"]["prompt_tokens"] == len(parts[0]["prompt_token_ids"])
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)


def test_usage_is_not_streamed_unasked(babbler):
    parts = chunks(babbler, chat(max_tokens=2, stream_options=None))
    assert all(part["choices"] and "usage" not in part for part in parts)


def test_echo_repeats_the_message_that_is_continued_and_scores_the_prompt(babbler):
    messages = [USER, {"role": "assistant", "content": "An"}]
    options = {"continue_final_message": True, "echo": True, "logprobs": True, "return_token_ids": True}
    reply = same(babbler, chat(messages=messages, max_tokens=2, **options))
    assert said(reply)[1] == "An apple apple"
    nothing, *scored = reply["prompt_logprobs"]
    assert nothing is None
    assert [[int(token) for token in entry] for entry in scored] == [
        [t] for t in reply["prompt_token_ids"][1:]
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ["pear"]}},
        {"structured_outputs": {"regex": "pear"}},
        {"guided_choice": ["pear"]},
        {"guided_regex": "pear"},
        {"guided_grammar": 'start: "pear"'},
        {"guided_json": {"const": "pear"}},
        {"json_schema": '{"const": "pear"}'},
        {"regex": "pear"},
        {"ebnf": 'root ::= "pear"'},
    ],
)
def test_each_servers_spelling_constrains_the_answer(babbler, fields):
    no_thinking = {"44": -100}  # "<" begins the start marker, which a grammar allows.
    assert first(babbler, chat(logit_bias=no_thinking, **fields))["message"]["content"].strip('"') == "pear"
