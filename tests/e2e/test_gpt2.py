"""GPT-2 with its real weights, which runs from its transformers definition and has no chat template."""

import os
import signal

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.gateway.api.sglang.native import generate
from tests.support.servers import Server

MODEL = "openai-community/gpt2"
PROMPT = "The lighthouse keeper climbed the stairs, lit the lamp, and looked out over the water. Then"


@pytest.fixture(scope="module")
def gpt2():
    with Server("--model", MODEL, "--max-num-batched-tokens", 16) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)


@pytest.fixture(scope="module")
def prompt_ids():
    return AutoTokenizer.from_pretrained(MODEL).encode(PROMPT)


def test_tokens_logprobs_and_states_are_transformers(gpt2, reference, prompt_ids):
    sampling = {"temperature": 0, "max_new_tokens": 12}
    reply = generate(gpt2, PROMPT, sampling, return_logprob=True, return_hidden_states="last")
    ids = torch.tensor([prompt_ids + reply["output_ids"][:-1]])
    output = reference(ids, output_hidden_states=True)
    logprobs, tokens = output.logits[0, len(prompt_ids) - 1 :].log_softmax(1).max(1)
    assert reply["output_ids"] == tokens.tolist()
    ours = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    assert ours == pytest.approx(logprobs.tolist(), abs=1e-3)
    states = torch.tensor(reply["meta_info"]["hidden_states"])
    torch.testing.assert_close(states, output.hidden_states[-1][0, -1], atol=1e-3, rtol=1e-3)

    vectors = reference.get_input_embeddings()(torch.tensor(prompt_ids))
    again = gpt2.http.post("/generate", json={"input_embeds": vectors.tolist(), "sampling_params": sampling})
    assert again.json()["output_ids"] == reply["output_ids"]


def test_chat_is_refused_with_what_to_do(gpt2):
    with pytest.raises(openai.BadRequestError, match=r"no chat template\. Use /v1/completions"):
        gpt2.client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "Hello"}])


def test_a_completion_survives_its_executor(gpt2):
    request = {"model": MODEL, "prompt": PROMPT, "max_tokens": 12, "temperature": 0}
    expected = gpt2.client.completions.create(**request).choices[0].text
    executor, texts = gpt2.pids()["executor"], []
    for chunk in gpt2.client.completions.create(**request, stream=True):
        if not texts:
            os.kill(executor, signal.SIGKILL)
        texts.append(chunk.choices[0].text)
    assert "".join(texts) == expected
    assert gpt2.pids()["executor"] != executor
