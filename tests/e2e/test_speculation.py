"""Drafts change how many forward passes an output takes, and nothing else.

The servers of a pair differ only in --speculative-ngram. They run in float64, where the shape of a batch
is too small a disturbance to change a token. Each test proves that drafts were accepted.
"""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.gateway.calls import PHRASE, PHRASE_TOKENS, thinking, wait_until_idle, whole
from tests.support.reciter import train_reciter
from tests.support.servers import THINKING_FLAGS, TINY, Server, model_with

DRAFTS = 4
PASSAGE = "The ferry leaves at seven."
CHANT = "red fish, blue fish, old fish, new fish, " * 3 + "red"
VERSE = "red fish, blue fish, old fish, new fish"
SHIPS = '[{"name": "Tern", "masts": 2}, {"name": "Skua", "masts": 3}]'
SHIP = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "masts": {"enum": [4, 5]}},
    "required": ["name", "masts"],
    "additionalProperties": False,
}
"""It forbids the numbers that drafts copy from the prompt."""


@contextmanager
def pair(*model):
    flags = (*model, "--device", "cpu", "--dtype", "float64", *THINKING_FLAGS)
    with Server(*flags) as plain, Server(*flags, "--speculative-ngram", DRAFTS) as drafting:
        yield plain, drafting


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    """Its model says these texts back, a byte at a time."""
    texts = {text: text for text in (PASSAGE, VERSE, SHIPS)}
    with pair("--model", train_reciter(tmp_path_factory.mktemp("copier"), texts)) as servers:
        yield servers


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with pair(*model_with(tmp_path_factory.mktemp("tiny") / "model", **TINY)) as servers:
        yield servers


@pytest.fixture(scope="module")
def few_words(tiny):
    """A bias toward the chant's tokens. Among so few, random weights often agree with a draft."""
    return dict.fromkeys(map(str, tokens_of(tiny[0], " red fish, blue")), 100)


def tokens_of(server, text):
    return server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]


def run(server, bodies):
    """The replies to these requests, sent together, and what they added to each counter."""
    before = wait_until_idle(server)
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(lambda body: whole(server, body | {"return_token_ids": True}), bodies))
    counts = Counter(wait_until_idle(server))
    counts.subtract(before)
    return replies, counts


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [roughly(item) for item in value]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


class Comparison:
    """Asserts that both servers say the same, and keeps what they said and what it took."""

    def __init__(self, plain, drafting, *bodies):
        (expected, without), (replies, counts) = run(plain, bodies), run(drafting, bodies)
        for reply, wanted in zip(replies, expected, strict=True):
            assert reply["choices"] == roughly(wanted["choices"])
            uncached = {"prompt_tokens_details": None}
            assert reply["usage"] | uncached == wanted["usage"] | uncached
        self.choices = [choice for reply in replies for choice in reply["choices"]]
        self.plain_steps, self.steps = without["engine_steps_total"], counts["engine_steps_total"]
        self.accepted = counts["spec_decode_num_accepted_tokens_total"]
        self.rejected = counts["spec_decode_num_draft_tokens_total"] - self.accepted
        assert without["spec_decode_num_draft_tokens_total"] == 0
        assert self.accepted > 0


def seeded(**fields):
    return {"prompt": CHANT, "seed": 7, "temperature": 1.0, "max_tokens": 24} | fields


def test_drafts_never_carry_thinking_past_its_budget(tiny):
    budgets = range(1, 10)
    both = Comparison(*tiny, *map(thinking, budgets))
    for budget, choice in zip(budgets, both.choices, strict=True):
        assert choice["message"]["reasoning"] == " apple" * budget + PHRASE
        assert choice["message"]["content"] == " apple" * (20 - budget - PHRASE_TOKENS)
        assert choice["reasoning_end"] == "budget"
    assert both.rejected > 0


def test_seeded_samples_are_the_same(tiny, few_words):
    options = {"temperature": 1.2, "top_k": 20, "top_p": 0.95, "min_p": 0.01}
    both = Comparison(*tiny, seeded(n=3, logit_bias=few_words, **options))
    assert len({choice["text"] for choice in both.choices}) > 1
    assert both.rejected > 0


def test_penalties_count_the_drafts_before_each_row(tiny, few_words):
    body = seeded(temperature=0, max_tokens=48, logit_bias=few_words)
    penalties = {"frequency_penalty": 2.0, "presence_penalty": 0.5, "repetition_penalty": 1.02}
    # The chant may break off just where a step has no draft, but not from both of these starts.
    both = Comparison(*tiny, body | penalties, body | penalties | {"prompt": CHANT + " fish"})
    assert both.choices[0]["text"] != whole(tiny[0], body)["choices"][0]["text"]
    assert both.rejected > 0


def test_a_stop_inside_accepted_drafts_ends_the_output_there(copier):
    comma = tokens_of(copier[0], ",")[-1]
    stops = [
        {"stop": "ue fi"},
        {"stop": "old"},
        {"stop": ", new"},
        {"stop_token_ids": [comma], "min_tokens": 12},
    ]
    both = Comparison(
        *copier, *(seeded(prompt=f"{VERSE}:", temperature=0, max_tokens=48, **stop) for stop in stops)
    )
    assert [(choice["text"], choice["stop_reason"]) for choice in both.choices[:3]] == [
        ("red fish, bl", "ue fi"),
        ("red fish, blue fish, ", "old"),
        ("red fish, blue fish, old fish", ", new"),
    ]
    assert both.choices[3]["stop_reason"] == comma


def test_a_schema_holds_on_every_draft_row(copier):
    schema = {"type": "array", "items": SHIP, "minItems": 2, "maxItems": 2}
    body = seeded(prompt=f"{SHIPS}:", temperature=0, max_tokens=160, json_schema=schema)
    both = Comparison(*copier, body)
    ships = json.loads(both.choices[0]["text"])
    assert [ship["masts"] in (4, 5) for ship in ships] == [True, True]
    assert both.rejected > 0


def test_each_accepted_draft_has_its_own_logprobs(tiny, few_words):
    [choice] = Comparison(*tiny, seeded(logprobs=3, temperature=0.7, logit_bias=few_words)).choices
    assert len(choice["logprobs"]["token_logprobs"]) == len(choice["logprobs"]["top_logprobs"]) == 24


def test_copying_takes_a_third_fewer_forward_passes(copier):
    both = Comparison(*copier, {"messages": [{"role": "user", "content": PASSAGE}], "temperature": 0})
    assert PASSAGE in both.choices[0]["message"]["content"]
    assert both.steps <= both.plain_steps * 2 / 3
