"""Bad input gets a 4xx in SGLang's form, which names the field and the cause."""

import pytest

from tests.gateway.api.sglang.native import CONTEXT, refused

TWO = {"text": ["a", "b"]}


def sampling(**params):
    return {"text": "a", "sampling_params": params}


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({}, "text", "One of `text`, `input_ids` and `input_embeds`"),
        ({"text": "a", "input_ids": [1]}, "input_ids", "cannot be combined with `text`"),
        ({"input_ids": [1], "input_embeds": [[1.0]]}, "input_embeds", "cannot be combined with `input_ids`"),
        ({"text": []}, "text", "empty"),
        ({"text": ["a", 1]}, "text", "expected `str`"),
        ({"input_ids": [1, [2]]}, "input_ids", "not both"),
        ({"input_ids": []}, "input_ids", "empty"),
        ({"input_ids": [[1], []]}, "input_ids", "no tokens. (Item 1 of the batch.)"),
        ({"input_ids": [10**6]}, "input_ids", "in input_ids is outside the vocabulary"),
        ({"text": ["a", "a", "a" * CONTEXT]}, "text", "for its text alone. (Item 2 of the batch.)"),
        *(
            (TWO | {name: [value] * 3}, name, "a list of length 3, and there are 2 prompts")
            for name, value in {
                "sampling_params": {},
                "rid": "r",
                "priority": 1,
                "cache_salt": "s",
                "routing_key": "k",
                "return_logprob": True,
                "logprob_start_len": 0,
                "top_logprobs_num": 1,
                "token_ids_logprob": [1],
                "session_params": {"id": "s"},
            }.items()
        ),
        (TWO | {"rid": ["r", "r"]}, "rid", "the same"),
        (TWO | {"sampling_params": [{"n": 2}, {}]}, "sampling_params.n", "the same for every prompt"),
        (TWO | {"token_ids_logprob": [1, [2]]}, "token_ids_logprob", "not both"),
        (TWO | {"return_logprob": True, "token_ids_logprob": [10**6]}, "token_ids_logprob", "vocabulary"),
        (TWO | {"logprob_start_len": -2}, "logprob_start_len", ">= -1"),
        ({"text": ["a"] * 64, "sampling_params": {"n": 128}}, "sampling_params.n", "4096 choices"),
        (sampling(max_tokens=1), "sampling_params.max_tokens", "no such sampling parameter"),
        (sampling(temperature=-1), "sampling_params.temperature", ">= 0"),
        (sampling(top_p=0), "sampling_params.top_p", "> 0"),
        (sampling(stream_interval=0), "sampling_params.stream_interval", ">= 1"),
        (sampling(min_new_tokens=129), "sampling_params.min_new_tokens", "which is 128"),
        (
            sampling(max_new_tokens=CONTEXT - 1) | {"text": "Hi there"},
            "sampling_params.max_new_tokens",
            "maximum context length is",
        ),
        (sampling(logit_bias={"999": 1}), "sampling_params.logit_bias", "vocabulary"),
        (sampling(regex="a", ebnf="b"), "sampling_params.ebnf", "combined with `sampling_params.regex`"),
        (sampling(regex="("), "sampling_params.regex", "regex"),
        (sampling(json_schema="{"), "sampling_params.json_schema", "truncated"),
        (
            sampling(custom_params={"thinking_budget": 1}) | {"max_thinking_tokens": 2},
            "sampling_params.custom_params.thinking_budget",
            "conflicts with `max_thinking_tokens`",
        ),
        (sampling(stop_regex="a"), "sampling_params.stop_regex", "does not support"),
        *(
            (TWO | {name: value}, name, "does not support")
            for name, value in {
                "image_data": [None, "a.png"],
                "audio_data": "a.wav",
                "video_data": "a.mp4",
                "lora_id": "adapter",
                "bootstrap_room": 0,
            }.items()
        ),
        (TWO | {"image_data": {}}, "image_data[0].url", "required"),
        (TWO | {"image_data": False}, "image_data", "got `bool`"),
        (TWO | {"session_params": {"id": "nobody"}}, "session_params.id", "`nobody` does not exist"),
        (TWO | {"session_params": {"rid": "a"}}, "session_params.id", "required"),
    ],
)
def test_it_names_the_field_and_the_cause(tiny, body, param, cause):
    error = refused(tiny, body)
    assert error["param"] == param
    assert cause in error["message"]


@pytest.mark.parametrize("path", ["/generate", "/open_session", "/close_session"])
def test_an_unknown_model_is_a_404(tiny, path):
    assert "`other` does not exist" in refused(tiny, {"text": "a", "model": "other"}, path, 404)["message"]


def test_options_that_a_batch_would_multiply_are_bounded(tiny):
    body = {
        "text": ["a"] * 2000,
        "sampling_params": {"regex": "a" * 2**18},
        "return_logprob": [True, False] * 1000,
    }
    assert "options of all prompts" in refused(tiny, body, status=413)["message"]
