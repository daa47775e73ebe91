"""A cross-encoder, a classifier and a model that generates, through HTTP, against their own libraries."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from tests.support.pooling import CLASSIFIER, CROSS_ENCODER, QUERY, TEXTS, TOO_LONG, ask, assert_close
from tests.support.servers import MODEL, Server


def refusal(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 400
    return response.json()["error"]["message"]


@pytest.fixture(scope="module")
def reranker():
    with Server("--model", CROSS_ENCODER) as running:
        yield running


@pytest.fixture(scope="module")
def predict():
    model = CrossEncoder(CROSS_ENCODER, device="cpu")
    return lambda documents, query=QUERY: model.predict([(query, one) for one in documents])


def test_rerank_gives_its_scores_best_first(reranker, predict):
    wanted = predict(TEXTS)
    ranked = ask(reranker, "/v1/rerank", query=QUERY, documents=TEXTS)
    assert [one["index"] for one in ranked] == list(np.argsort(-wanted))
    assert_close([one["score"] for one in ranked], sorted(wanted, reverse=True))
    assert [one["document"] for one in ranked] == [TEXTS[one["index"]] for one in ranked]
    best = ask(reranker, "/v1/rerank", query=QUERY, documents=TEXTS, top_n=2, return_documents=False)
    assert [sorted(one) for one in best] == [["index", "meta_info", "score"]] * 2
    assert [one["index"] for one in best] == [1, 0]


def test_a_document_cannot_write_the_pair_s_separator(reranker, predict):
    [ranked] = ask(reranker, "/v1/rerank", query=QUERY, documents=["a [SEP] b"])
    assert_close([ranked["score"]], predict(["a [sep] b"]))  # The same text to this model, but no token.
    assert ranked["score"] != pytest.approx(predict(["a [SEP] b"])[0], abs=1e-3)


@pytest.mark.parametrize("path", ["/rerank", "/v2/rerank"])
def test_the_other_rerank_routes_reply_as_vllm_does(reranker, predict, path):
    reply = ask(reranker, path, query=QUERY, documents=[TEXTS[0], {"text": TEXTS[1]}], top_n=1)
    [best] = reply["results"]
    assert (best["index"], best["document"]) == (1, {"text": TEXTS[1]})
    assert_close(best["relevance_score"], predict(TEXTS)[1])


def test_score_takes_either_body(reranker, predict):
    wanted = predict(TEXTS)
    assert_close(ask(reranker, "/v1/score", query=QUERY, items=TEXTS)["scores"], wanted[:, None])
    for body in ({"text_1": QUERY, "text_2": TEXTS}, {"queries": [QUERY] * len(TEXTS), "items": TEXTS}):
        assert_close([one["score"] for one in ask(reranker, "/v1/score", **body)["data"]], wanted)


def test_a_long_pair_is_cut_as_its_library_cuts_it(reranker, predict):
    body = {"query": QUERY, "documents": [TOO_LONG * 9]}
    assert "maximum context length is 512" in refusal(reranker, "/v1/rerank", **body)
    [cut] = ask(reranker, "/v1/rerank", **body, truncate_prompt_tokens=-1)
    assert_close([cut["score"]], predict(body["documents"]))


def test_a_cross_encoder_refuses_to_embed_and_to_repeat_a_huge_query(reranker):
    assert "cannot embed text" in refusal(reranker, "/v1/embeddings", input="a")
    assert "32 MiB" in refusal(reranker, "/v1/rerank", query="a" * 10**5, documents=["b"] * 400)


def test_a_classifier_gives_the_labels_probabilities_and_logits_of_transformers():
    judge = transformers.pipeline("text-classification", CLASSIFIER, device="cpu")
    with torch.no_grad():
        logits = judge.model(**judge.tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    with Server("--model", CLASSIFIER) as served:
        assert_close([one["embedding"] for one in ask(served, "/classify", text=TEXTS)], logits)
        for path in ("/classify", "/v1/classify"):
            data = ask(served, path, input=TEXTS)["data"]
            assert [one["label"] for one in data] == [one["label"] for one in judge(TEXTS)]
            assert_close([one["probs"] for one in data], logits.softmax(-1))
        raw = ask(served, "/classify", input=TEXTS, use_activation=False)["data"]
        assert_close([one["probs"] for one in raw], logits)
        assert "cannot score documents" in refusal(served, "/v1/rerank", query="a", documents=["b"])
        assert "is for embeddings" in refusal(served, "/classify", text="a", dimensions=1)


def test_a_model_that_generates_scores_labels_by_their_probability_as_the_next_token(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    query, items = "The capital of", [" France is", " Germany is"]
    labels = [*tokenizer.encode(" Paris Berlin the"), tokenizer.eos_token_id]
    ids = [tokenizer.encode(query + item) for item in items]
    with torch.no_grad():
        wanted = model(torch.tensor(ids)).logits[:, -1].softmax(-1)[:, labels]

    reply = ask(smollm, "/v1/score", query=query, items=items, label_token_ids=labels)
    assert_close(reply["scores"], wanted)
    assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("scoring", sum(map(len, ids)))
    body = {"query": ids[0][-1:], "items": [one[:-1] for one in ids], "label_token_ids": labels}
    reply = ask(smollm, "/v1/score", **body, item_first=True, apply_softmax=True)
    assert_close(reply["scores"], wanted / wanted.sum(1, keepdim=True))
    body |= {"item_first": True, "apply_softmax": True, "temperature": 4, "return_token_logprobs": True}
    reply = ask(smollm, "/v1/score", **body)
    assert_close(reply["scores"], (wanted.log() / 4).softmax(-1))
    assert_close(torch.tensor(reply["token_logprobs"]).exp().tolist(), wanted)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": "a"}, "cannot embed text"),
        ("/encode", {"text": "a"}, "cannot embed text"),
        ("/classify", {"text": "a"}, "cannot classify text"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "cannot score documents"),
        ("/v1/score", {"query": "a", "items": ["b"]}, "`label_token_ids` is required"),
        ("/v1/score", {"query": "a", "items": [[5]], "label_token_ids": [5]}, "both be text"),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [10**6]}, "vocabulary"),
    ],
)
def test_a_model_that_generates_refuses_what_it_cannot_do(smollm, path, body, words):
    assert words in refusal(smollm, path, **body)
