"""The routes beside generation: models, tokenizing and metrics."""

import pytest
from transformers import AutoTokenizer

from tests.gateway.calls import USER, completion, refused, wait_until_idle, whole
from tests.support.servers import MODEL


@pytest.fixture(scope="module")
def reference():
    return AutoTokenizer.from_pretrained(MODEL)


def test_the_model_is_listed_as_benchmark_tools_expect(smollm):
    (model,) = smollm.client.models.list().data
    assert (model.id, model.root, model.max_model_len) == (MODEL, MODEL, 8192)


@pytest.mark.parametrize("text", ["", "A fox 🦊<|im_end|>", " apple" * 9000], ids=len)
def test_text_goes_to_the_references_tokens_and_back(smollm, reference, text):
    ids = reference.encode(text)
    reply = smollm.http.post("/tokenize", json={"model": MODEL, "prompt": text}).json()
    assert reply == {"tokens": ids, "count": len(ids), "max_model_len": 8192}
    assert smollm.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": text}


def test_a_chat_is_tokenized_through_its_template(smollm, reference):
    ids = reference.apply_chat_template([USER], add_generation_prompt=True, return_dict=False)
    assert smollm.http.post("/tokenize", json={"messages": [USER]}).json()["tokens"] == ids


def test_ids_outside_the_vocabulary_cannot_be_detokenized(smollm):
    assert refused(smollm, {"tokens": [49152]}, path="/detokenize")["param"] == "tokens"


def test_metrics_count_a_request_in_every_stage(smollm):
    before = wait_until_idle(smollm)
    whole(smollm, completion(prompt=[5, 6, 7], max_tokens=4))
    after = wait_until_idle(smollm)
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 4,
        "request_success_total": 1,
        "request_prompt_tokens_sum": 3,
        "request_generation_tokens_sum": 4,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 3,
        "request_queue_time_seconds_count": 1,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    for stage in ("gateway", "tokenizer", "executor", "output-processor", "detokenizer"):
        own = smollm.metrics(stage=stage)
        assert (own["workers_ready"], own["bus_messages_total"] > 0) == (1, True)
