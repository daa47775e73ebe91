"""An embedding model through HTTP, against sentence-transformers."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.support.pooling import EMBEDDER, QUERY, TEXTS, TOO_LONG, ask, assert_close
from tests.support.servers import wait_until


def embed(server, given, **options):
    reply = server.client.embeddings.create(model=EMBEDDER, input=given, **options)
    assert [one.index for one in reply.data] == list(range(len(reply.data)))
    return [one.embedding for one in reply.data]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_sdk_gets_the_vectors_of_sentence_transformers(embedder, reference, options):
    assert_close(embed(embedder, TEXTS, **options), reference.encode(TEXTS))
    assert_close(embed(embedder, QUERY, **options), reference.encode([QUERY]))


def test_token_ids_are_taken_as_they_are_and_usage_counts_tokens(embedder, reference):
    ids = reference.tokenizer(TEXTS)["input_ids"]
    assert_close(embed(embedder, ids), reference.encode(TEXTS))
    assert_close(embed(embedder, ids[0]), reference.encode(TEXTS[:1]))
    usage = embedder.client.embeddings.create(model=EMBEDDER, input=TEXTS).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))


def test_fewer_dimensions_are_the_first_at_unit_length(embedder, reference):
    wanted = reference.encode(TEXTS, truncate_dim=48, normalize_embeddings=True)
    assert_close(embed(embedder, TEXTS, dimensions=48), wanted)


def test_a_long_input_is_refused_unless_it_may_be_cut(embedder, reference):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 256 .* item 70 ") as caught:
        embed(embedder, ["a"] * 70 + [TOO_LONG])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    texts = [TOO_LONG, QUERY, TOO_LONG * 20]
    assert_close(embed(embedder, texts, extra_body={"truncate_prompt_tokens": -1}), reference.encode(texts))
    ending = embed(embedder, TOO_LONG, extra_body={"truncate_prompt_tokens": 6, "truncation_side": "left"})
    assert_close(ending, reference.encode(["then it ends."]))


def test_requests_that_share_passes_get_their_own_vectors_in_order(embedder, reference):
    texts = [f"{number} " + "word " * (number % 7) for number in range(200)]
    parts = [texts[:150], *([text] for text in texts[150:160]), texts[160:]]
    with ThreadPoolExecutor(len(parts)) as pool:
        replies = list(pool.map(lambda part: embed(embedder, part), parts))
    assert_close([vector for reply in replies for vector in reply], reference.encode(texts))


def test_encode_gives_an_object_for_one_input_and_an_array_for_a_list(embedder, reference):
    ids = reference.tokenizer(TEXTS)["input_ids"]
    one = ask(embedder, "/encode", text=TEXTS[0], rid="mine")
    assert_close(one["embedding"], reference.encode(TEXTS[0]))
    assert (one["meta_info"]["id"], one["meta_info"]["prompt_tokens"]) == ("mine", len(ids[0]))
    assert_close(ask(embedder, "/encode", input_ids=ids[0])["embedding"], one["embedding"])
    assert len(ask(embedder, "/encode", text=TEXTS[:1])) == 1
    many = ask(embedder, "/encode", input_ids=ids, rid="mine")
    assert_close([one["embedding"] for one in many], reference.encode(TEXTS))
    metas = [(one["meta_info"]["id"], one["meta_info"]["prompt_tokens"]) for one in many]
    assert metas == [(f"mine_{index}", len(one)) for index, one in enumerate(ids)]


def test_an_embedding_model_scores_pairs_by_their_cosine(embedder, reference):
    cosines = reference.similarity(reference.encode([QUERY, *TEXTS]), reference.encode(TEXTS)).numpy()
    ranked = ask(embedder, "/v1/rerank", query=QUERY, documents=TEXTS)
    assert [one["index"] for one in ranked] == list(np.argsort(-cosines[0]))
    assert_close([one["score"] for one in ranked], sorted(cosines[0], reverse=True))
    scored = ask(embedder, "/v1/score", text_1=TEXTS[:2], text_2=TEXTS[1:3])["data"]
    assert_close([one["score"] for one in scored], [cosines[1, 1], cosines[2, 2]])


def test_requests_are_counted_and_leave_nothing_behind(embedder):
    before = embedder.metrics()
    usage = ask(embedder, "/v1/embeddings", input=TEXTS)["usage"]
    after = embedder.metrics()
    gains = {name: after[name] - before[name] for name in ("prompt_tokens_total", "request_success_total")}
    assert gains == {"prompt_tokens_total": usage["prompt_tokens"], "request_success_total": 1}
    wait_until(lambda: embedder.metrics()["table_size"] == 0)
    assert embedder.http.get("/health").status_code == 200


def test_the_suggested_request_works(embedder):
    wait_until(lambda: " -d " in embedder.log)
    words = shlex.split(embedder.log.partition("Try it:")[2].partition("}'")[0] + "}'")
    assert words[1] == f"{embedder.url}/v1/embeddings"
    assert len(ask(embedder, "/v1/embeddings", **json.loads(words[-1]))["data"]) == 1


PAIR = {"query": "a", "documents": ["b"]}
REFUSALS = [
    ("/v1/embeddings", {}, "input", "required"),
    ("/v1/embeddings", {"input": []}, "input", "empty"),
    ("/v1/embeddings", {"input": [[]]}, "input", "no tokens"),
    ("/v1/embeddings", {"input": ["a", [5]]}, "input", "not both"),
    ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "2048"),
    ("/v1/embeddings", {"input": [30522]}, "input", "outside the vocabulary"),
    ("/v1/embeddings", {"input": [5] * 257}, "input", "maximum context length is 256"),
    ("/v1/embeddings", {"input": "word " * 10**6}, "input", "maximum context length is 256"),
    ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions", "from 1 to 384"),
    ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions", ">= 1"),
    ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format", "`base64`, `float`"),
    ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not support"),
    ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "truncate_prompt_tokens", "256"),
    ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "special"),
    ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name", "no prompt named"),
    ("/v1/embeddings", {"input": "a", "normalize": True, "use_activation": False}, "normalize", "conflicts"),
    ("/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, "messages", "not support"),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model", "cannot generate"),
    ("/generate", {"text": "a"}, "model", "cannot generate"),
    ("/open_session", {"capacity_of_str_len": 1}, "model", "cannot generate"),
    ("/encode", {}, "text", "required"),
    ("/encode", {"text": "a", "input_ids": [5]}, "input_ids", "cannot be combined"),
    ("/encode", {"text": ["a", "b"], "rid": ["x"]}, "rid", "1 entries, and there are 2"),
    ("/encode", {"text": "a", "image_data": "x"}, "image_data", "not support"),
    ("/classify", {"text": "a"}, "model", "cannot classify"),
    ("/classify", {"text": "a", "input": "a"}, "text", "cannot be combined"),
    ("/v1/rerank", PAIR | {"documents": []}, "documents", "from 1 to 2048"),
    ("/v1/rerank", PAIR | {"top_n": -1}, "top_n", ">= 0"),
    ("/v1/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "text_1", "as many as `text_2`"),
    ("/v1/score", {"text_1": "a", "queries": "a", "text_2": "b"}, "queries", "cannot be combined"),
    ("/v1/score", {"text_1": "a"}, "text_2", "required"),
    ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}, "model", "cannot generate"),
]


@pytest.mark.parametrize(("path", "body", "param", "words"), REFUSALS)
def test_bad_input_is_refused_in_the_routes_own_form(embedder, path, body, param, words):
    response = embedder.http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]
    is_openai = path in ("/v1/embeddings", "/v1/chat/completions")
    assert (error["code"] == 400) != is_openai


@pytest.mark.parametrize("path", ["/v1/embeddings", "/encode", "/classify", "/v1/rerank", "/v1/score"])
def test_an_unknown_model_is_not_found(embedder, path):
    response = embedder.http.post(path, json={"model": "other"})
    assert response.status_code == 404
    assert "`other` does not exist" in response.json()["error"]["message"]
