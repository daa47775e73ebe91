"""Prompts given as vectors, and hidden states, against transformers."""

import os
import signal

import pytest
import torch

from tests.gateway.api.sglang.native import (
    BLOCK,
    GREEDY,
    STORY,
    generate,
    last_of,
    refused,
    stream,
    streaming,
)
from tests.support.servers import wait_until


def embeds_of(tiny, ids):
    return tiny.reference.get_input_embeddings()(torch.tensor(ids)).float()


def from_embeds(tiny, vectors, sampling=GREEDY, **fields):
    body = {"input_embeds": vectors.tolist(), "sampling_params": sampling} | fields
    return tiny.http.post("/generate", json=body).raise_for_status().json()


def greedy_after(tiny, vectors, penalty=1.0):
    vectors, output = vectors.double(), []
    for _ in range(GREEDY["max_new_tokens"]):
        logits = tiny.reference(inputs_embeds=vectors[None]).logits[0, -1]
        logits[output] = torch.where(logits[output] > 0, logits[output] / penalty, logits[output] * penalty)
        output.append(int(logits.argmax()))
        vectors = torch.cat([vectors, embeds_of(tiny, output[-1:]).double()])
    return output


def check_states(tiny, ids, reply):
    expected = tiny.reference.model(torch.tensor([ids + reply["output_ids"][:-1]])).last_hidden_state[0]
    of_prompt, *of_steps = reply["meta_info"]["hidden_states"]
    assert (len(of_prompt), len(of_steps)) == (len(ids), len(reply["output_ids"]) - 1)
    torch.testing.assert_close(torch.tensor(of_prompt + of_steps), expected.float(), atol=1e-3, rtol=1e-3)


def noise(*shape, seed):
    return torch.randn(*shape, 32, generator=torch.Generator().manual_seed(seed))


def test_a_prompts_own_embeddings_give_its_tokens(tiny):
    ids = tiny.ids(STORY)
    reply = from_embeds(tiny, embeds_of(tiny, ids))
    assert (reply["output_ids"], reply["meta_info"]["prompt_tokens"]) == (tiny.greedy(ids), len(ids))


@pytest.mark.parametrize("length", [1, 2 * BLOCK + 1, 600])
def test_a_batch_of_vectors_that_are_no_tokens_shares_no_cache_but_with_itself(tiny, length):
    batch = noise(2, length, seed=length)
    first, again = from_embeds(tiny, batch), from_embeds(tiny, batch)
    expected = [greedy_after(tiny, vectors) for vectors in batch]
    assert [one["output_ids"] for one in first] == [one["output_ids"] for one in again] == expected
    assert [one["meta_info"]["cached_tokens"] for one in first] == [0, 0]
    assert [one["meta_info"]["cached_tokens"] for one in again] == [(length - 1) // BLOCK * BLOCK] * 2
    assert generate(tiny, [0] * length, cache_salt=None)["output_ids"] == tiny.greedy([0] * length)


def test_the_repetition_penalty_sees_no_token_in_vectors(tiny):
    vectors, sampling = noise(5, seed=1), GREEDY | {"repetition_penalty": 1.5}
    assert from_embeds(tiny, vectors, sampling)["output_ids"] == greedy_after(tiny, vectors, 1.5)
    # The ids that stand in for vectors are 0, which a penalty of 100 would put out of reach.
    logits = tiny.reference(inputs_embeds=vectors.double()[None]).logits[0, -1]
    lifted = {"repetition_penalty": 100, "logit_bias": {"0": float(logits.max() - logits[0]) + 0.5}}
    assert from_embeds(tiny, vectors, GREEDY | lifted)["output_ids"][0] == 0


def test_hidden_states_are_the_models_at_every_position_cached_or_not(tiny):
    ids = tiny.ids(STORY * 6)
    for reply in (
        generate(tiny, ids, return_hidden_states=True),
        *generate(tiny, ids, GREEDY | {"n": 2, "temperature": 1}, return_hidden_states=True),
        stream(tiny, ids, return_hidden_states=True)[-1],
        from_embeds(tiny, embeds_of(tiny, ids), return_hidden_states=True),
    ):
        check_states(tiny, ids, reply)
        assert "output_token_logprobs" not in reply["meta_info"]


def test_each_prompt_has_its_own_choice_of_states_and_keeps_its_logprobs(tiny):
    logprobs = {"return_logprob": True, "logprob_start_len": 90}
    full, last, none = generate(tiny, [STORY] * 3, return_hidden_states=[True, "last", False], **logprobs)
    assert last["meta_info"]["hidden_states"] == pytest.approx(full["meta_info"]["hidden_states"][-1])
    assert "hidden_states" not in none["meta_info"]
    scored = [
        [token for _, token, _ in one["meta_info"]["input_token_logprobs"]] for one in (full, last, none)
    ]
    assert scored == [tiny.ids(STORY)[90:]] * 3


def test_hidden_states_outlive_their_executor(tiny):
    ids, back = tiny.ids(STORY), tiny.log.count("is ready again")
    with streaming(
        tiny, ids, GREEDY | {"max_new_tokens": 500, "stream_interval": 50}, return_hidden_states=True
    ) as events:
        next(events)
        os.kill(tiny.pids()["executor"], signal.SIGKILL)
        reply = last_of(events)
    check_states(tiny, ids, reply)
    wait_until(lambda: tiny.log.count("is ready again") > back and tiny.http.get("/health").is_success)


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input_embeds": []}, "input_embeds", "empty"),
        ({"input_embeds": [[]]}, "input_embeds", "length"),
        ({"input_embeds": [0.5] * 32}, "input_embeds", "expected `array`"),
        ({"input_embeds": [[0.5] * 31]}, "input_embeds", "31 numbers, and the model takes 32"),
        ({"input_embeds": [[0.5] * 32, [0.5]]}, "input_embeds", "differ in length"),
        ({"input_embeds": [[1e30] * 32]}, "input_embeds", "<= 10000"),
        ({"input_embeds": [["a"] * 32]}, "input_embeds", "expected `float`"),
        ({"input_embeds": [[0] * 32] * 16385}, "input_embeds", "maximum context length"),
        (
            {"input_embeds": [[0] * 32], "return_logprob": True, "logprob_start_len": 0},
            "logprob_start_len",
            "no tokens",
        ),
        ({"text": "a", "return_hidden_states": "all"}, "return_hidden_states", "`true`, `false`, `last`"),
        (
            {"text": "a", "return_hidden_states": True, "sampling_params": {"max_new_tokens": 0}},
            "return_hidden_states",
            "max_new_tokens",
        ),
        (
            {"text": "a", "return_hidden_states": True, "sampling_params": {"max_new_tokens": 9000, "n": 30}},
            "return_hidden_states",
            "262144 tokens",
        ),
    ],
)
def test_what_is_no_prompt_or_too_much_is_refused(tiny, body, param, words):
    error = refused(tiny, body)
    assert error["param"] == param
    assert words in error["message"]
