"""SGLang's and vLLM's own fields on the routes of the other dialects."""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from tests.gateway.api.sglang.native import CONTEXT, STORY, generate
from tests.gateway.calls import wait_until_idle
from tests.support.servers import wait_until

MESSAGES = [{"role": "user", "content": STORY}]
BODIES = {
    "/v1/completions": {"prompt": STORY},
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/messages": {"messages": MESSAGES},
    "/v1/responses": {"input": STORY},
}
ABORTED = {
    "/v1/completions": '"finish_reason":"abort"',
    "/v1/chat/completions": '"finish_reason":"abort"',
    "/v1/messages": "The request was aborted",
    "/v1/responses": '"status":"cancelled"',
}
SCORE = {"query": "a", "items": ["b"], "label_token_ids": [5]}


def post(tiny, path, **fields):
    return tiny.http.post(path, json=BODIES.get(path, {}) | {"max_tokens": 2, "ignore_eos": True} | fields)


def aborted_while_it_waits(tiny, name, path, **fields):
    with ThreadPoolExecutor() as pool:
        tiny.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
        try:
            reply = pool.submit(post, tiny, path, **fields)
            wait_until(lambda: reply.done() or tiny.metrics()["num_requests_waiting"])
            tiny.http.post("/abort_request", json={"rid": name}).raise_for_status()
        finally:
            tiny.http.post("/continue_generation").raise_for_status()
    wait_until_idle(tiny)
    return reply.result()


@pytest.mark.parametrize("field", ["rid", "request_id"])
@pytest.mark.parametrize("path", BODIES)
def test_a_request_is_aborted_by_the_name_in_its_body(tiny, path, field):
    name = uuid4().hex
    assert ABORTED[path] in aborted_while_it_waits(tiny, name, path, **{field: name}).text


@pytest.mark.parametrize(("rid", "name"), [("pair", "pair_1"), (["left", "right"], "right")])
def test_one_prompt_of_a_batch_is_aborted_by_its_name(tiny, rid, name):
    reply = aborted_while_it_waits(tiny, name, "/v1/completions", prompt=["a", "b"], rid=rid)
    assert [choice["finish_reason"] for choice in reply.json()["choices"]] == ["length", "abort"]


def test_extra_key_keeps_cached_prefixes_apart_as_on_generate(tiny):
    def cached(**fields):
        usage = post(tiny, "/v1/completions", **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    key = uuid4().hex
    generate(tiny, STORY)
    generate(tiny, STORY, extra_key=key)
    assert cached(extra_key=key) > 0
    assert (cached(extra_key=uuid4().hex), cached(extra_key=key, cache_salt="other")) == (0, 0)


def test_a_turn_may_add_no_ids(tiny):
    session = tiny.http.post("/open_session", json={"capacity_of_str_len": 0}).json()
    try:
        first = generate(tiny, "Once", session_params={"id": session})
        body = {"input_ids": [], "session_params": {"id": session, "rid": first["meta_info"]["id"]}}
        body |= {"sampling_params": {"max_new_tokens": 1}, "return_prompt_token_ids": True}
        reply = tiny.http.post("/generate", json=body).json()
        assert reply["prompt_token_ids"] == tiny.ids("Once") + first["output_ids"]
    finally:
        tiny.http.post("/close_session", json={"session_id": session})


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        ("/v1/completions", {"rid": ["a", "b"]}, "rid", "length 2, and there are 1 prompts"),
        ("/v1/chat/completions", {"input_ids": [1]}, "input_ids", "This route does not support"),
        ("/v1/chat/completions", {"return_meta_info": True}, "return_meta_info", "does not support"),
        ("/v1/score", SCORE | {"temperature": 2}, "temperature", "needs `apply_softmax`"),
        ("/v1/score", SCORE | {"score_extraction_token": "x"}, "score_extraction_token", "does not support"),
        ("/v1/score", SCORE | {"lora_path": "a"}, "lora_path", "This route does not support"),
        ("/v1/score", SCORE | {"items": ["b", "b" * CONTEXT]}, "items", "Item 1 of the batch"),
        ("/v1/responses", {"input": "a" * CONTEXT}, "input", "for its input alone"),
        ("/v1/responses", {"text": {"format": {"type": "xml"}}}, "text.format.type", "`json_schema`"),
        ("/pause_generation", {"mode": "x"}, "mode", "one of `abort`, `in_place`, `retract`"),
        ("/generate", {"text": "a", "return_hidden_states": ["x"]}, "return_hidden_states", "`last`"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent_and_the_cause(tiny, path, fields, param, cause):
    reply = post(tiny, path, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert cause in reply.json()["error"]["message"]
