"""Thinking under other markers than the shared server's. The natural end is in test_one_slot.py."""

import pytest

from tests.gateway.calls import PHRASE, PHRASE_TOKENS, chat, said, same, thinking, whole
from tests.support.servers import APPLE, TINY, Server, model_with

WIDE = "🦊한鱻\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(tmp_path_factory.mktemp("markers") / "model", **TINY)


def test_a_reopened_block_gets_only_what_is_left_of_the_budget(model):
    markers = ("--reasoning-start", " apple", "--reasoning-end", "</think>")
    with Server(*model, *markers, "--reasoning-force", f"{PHRASE}</think>") as server:
        phrase = server.http.post("/tokenize", json={"prompt": f"{PHRASE}</think>"}).json()["tokens"]
        reply = whole(server, chat(thinking_token_budget=4, max_tokens=60, return_token_ids=True))
    assert len(phrase) == PHRASE_TOKENS
    assert reply["choices"][0]["token_ids"] == ([APPLE] * 4 + [APPLE, *phrase] * 7)[:60]


@pytest.fixture(scope="module")
def wide(model):
    """Its forced phrase has characters that span tokens. Drafts put up to three tokens in a message."""
    markers = ("--reasoning-start", "<think>", "--reasoning-end", "</think>")
    flags = ("--reasoning-force", f"{WIDE}</think>", "--speculative-ngram", 2)
    with Server(*model, *markers, *flags) as server:
        yield server


@pytest.mark.parametrize("question", ["Hi", f"Say apple{WIDE}</think> apple"], ids=["undrafted", "drafted"])
def test_characters_that_span_tokens_arrive_whole_with_every_logprob(wide, question):
    body = thinking(1, history=[{"role": "user", "content": question}], logprobs=True, top_logprobs=3)
    reply = same(wide, body)
    reasoning, content, _ = said(reply)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert reasoning == f" apple{WIDE}"
    assert [len(entry["top_logprobs"]) for entry in entries] == [3] * 20
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == f"{reasoning}</think>{content}"
    assert any(entry["token"].startswith("bytes:\\x") for entry in entries)
