"""/v1/completions: stop strings, batches, echo and logprobs."""

import secrets

import pytest

from tests.gateway.calls import GREEDY, completion, first, same, whole
from tests.support.servers import APPLE

EOS = 2


def tokenize(server, text):
    return server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "tokens"),
    [
        ({"stop": "le ap"}, " app", "stop", 2),
        ({"stop": " apple pie", "max_tokens": 3}, " apple" * 3, "length", 3),
        ({"stop": ["", "le ap"], "include_stop_str_in_output": True}, " apple ap", "stop", 2),
        ({"stop": "le ap", "no_stop_trim": True}, " apple ap", "stop", 2),
        ({"logit_bias": {str(EOS): 100}}, "", "stop", 1),
        ({"logit_bias": {str(EOS): 100, str(APPLE): 50}, "min_tokens": 2}, " apple" * 2, "stop", 3),
        ({"logit_bias": {str(EOS): 100}, "ignore_eos": True, "max_tokens": 2}, "", "length", 2),
        ({"max_tokens": None}, " apple" * 16, "length", 16),
        ({"max_tokens": 0}, "", "length", 0),
    ],
)
def test_where_the_text_ends(babbler, fields, text, reason, tokens):
    reply = same(babbler, completion(**fields))
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == (
        text,
        reason,
        tokens,
    )


@pytest.mark.parametrize(("token", "stop_reason"), [(APPLE, APPLE), (EOS, None)])
def test_the_token_that_stopped_a_choice_is_named(babbler, token, stop_reason):
    choice = first(babbler, completion(logit_bias={str(token): 100}, stop_token_ids=[APPLE]))
    assert (choice["finish_reason"], choice["matched_stop"], choice["stop_reason"]) == (
        "stop",
        token,
        stop_reason,
    )


def test_a_batch_is_ordered_by_prompt_and_then_choice(babbler):
    prompts = ["One", "Two and\u2028three 🦊"]
    reply = same(babbler, completion(prompt=prompts, n=2, max_tokens=2, echo=True))
    texts = [f"{prompt} apple apple" for prompt in prompts for _ in range(2)]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(texts))
    assert reply["usage"]["prompt_tokens"] == sum(len(tokenize(babbler, prompt)) for prompt in prompts)


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK's view of this route.
@pytest.mark.parametrize("as_ids", [False, True])
def test_an_evaluation_harness_can_score_a_batch(smollm, as_ids):
    texts = ["The capital of France is Paris", "A"]
    ids = [tokenize(smollm, text) for text in texts]
    request = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    reply = smollm.client.completions.create(model=smollm.model, prompt=ids if as_ids else texts, **request)
    for choice, text, prompt in zip(reply.choices, texts, ids, strict=True):
        scores = choice.logprobs
        assert choice.text == "".join(scores.tokens) == text + scores.tokens[-1]
        assert len(scores.token_logprobs) == len(scores.top_logprobs) == len(prompt) + 1
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())
        assert scores.text_offset == [len("".join(scores.tokens[:end])) for end in range(len(prompt) + 1)]


def test_the_end_of_sequence_has_its_logprob(babbler):
    scores = first(babbler, completion(logit_bias={str(EOS): 100}, logprobs=0, max_tokens=1))["logprobs"]
    assert scores["tokens"] == ["<|im_end|>"]
    assert scores["top_logprobs"] == [{"<|im_end|>": scores["token_logprobs"][0]}]


def test_logprobs_are_raw_and_valid_json_under_any_sampling(smollm):
    body = GREEDY | {"prompt": "The sky is", "echo": True, "logprobs": 5, "max_tokens": 4}
    sharp = same(smollm, body | {"top_k": 1, "temperature": 0.02})["choices"][0]["logprobs"]
    plain = first(smollm, body)["logprobs"]
    assert sharp["token_logprobs"][1:] == pytest.approx(plain["token_logprobs"][1:], abs=1e-2)
    assert [len(top) for top in sharp["top_logprobs"][-4:]] == [5] * 4


def test_a_cached_prompt_is_scored_as_it_was_generated_even_with_no_output(babbler):
    prompt = tokenize(babbler, "Count on: " + "one two three " * 12)
    made = first(babbler, completion(prompt=prompt, logprobs=0, max_tokens=3))["logprobs"]["token_logprobs"]
    body = completion(prompt=prompt + [APPLE] * 3, logprobs=0, max_tokens=0, echo=True, n=2)
    for choice in same(babbler, body)["choices"]:
        scored = choice["logprobs"]["token_logprobs"]
        assert len(scored) == len(prompt) + 3
        assert scored[-3:] == pytest.approx(made, abs=1e-2)


def test_prompt_logprobs_come_in_vllms_form(babbler):
    prompt = tokenize(babbler, "One two three")
    options = {"prompt_logprobs": 2, "logprobs": 0, "return_tokens_as_token_ids": True}
    choice = first(babbler, completion(prompt=prompt, max_tokens=1, **options))
    assert choice["logprobs"]["top_logprobs"][0].keys() == {f"token_id:{APPLE}"}
    assert choice["prompt_logprobs"][0] is None
    for entry, token, text in zip(choice["prompt_logprobs"][1:], prompt[1:], [" two", " three"], strict=True):
        assert entry[str(token)]["decoded_token"] == text
        assert {score["rank"] for score in entry.values()} - {None} == {1, 2}


def test_only_requests_with_one_salt_share_the_cache(babbler):
    def cached(salt):
        usage = whole(babbler, completion(prompt=[APPLE] * 70, max_tokens=1, cache_salt=salt))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    salt = secrets.token_hex()
    assert cached(salt) == 0
    assert 0 < cached(salt) < 70
    assert cached(salt + "x") == 0


@pytest.mark.parametrize(("skip", "width"), [(True, 0), (False, len("<|im_start|>"))])
def test_only_special_tokens_that_are_shown_take_room_in_the_text(babbler, skip, width):
    fields = {"skip_special_tokens": skip, "spaces_between_special_tokens": True}
    choice = first(babbler, completion(logit_bias={"1": 100}, max_tokens=3, logprobs=0, **fields))
    assert (choice["logprobs"]["text_offset"], len(choice["text"])) == ([0, width, 2 * width], 3 * width)


def test_a_stop_id_waits_for_the_end_of_the_forced_wording(babbler):
    fields = {"logit_bias": {"30": 100}, "stop_token_ids": [30], "thinking_token_budget": 0}
    choice = first(babbler, completion(prompt="<think>", **fields))
    assert (choice["text"], choice["stop_reason"]) == (" Time is up.\n</think>", 30)
