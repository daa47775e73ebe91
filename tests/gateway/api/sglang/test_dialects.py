"""One seeded prompt gives the same tokens in every dialect, on the CPU in float64."""

from functools import partial

import pytest

from tests.gateway.api.sglang.native import generate, stream
from tests.support.servers import at_once

QUESTION = "Name three rivers."
MESSAGES = [{"role": "user", "content": QUESTION}]
RENDERED = f"<s>user\n{QUESTION}</s><s>assistant\n"
LENGTH = 24


def in_every_dialect(tiny, seed, sampling):
    def post(path, **body):
        shared = sampling | {"model": "tiny", "seed": seed, "return_token_ids": True}
        return tiny.http.post(path, json=shared | body).raise_for_status().json()

    native = sampling | {"sampling_seed": seed, "max_new_tokens": LENGTH}
    text, ids = RENDERED.removeprefix("<s>"), tiny.ids(RENDERED, bos=False)
    replies = {
        "completions": post("/v1/completions", prompt=text, max_tokens=LENGTH)["choices"][0],
        "chat": post("/v1/chat/completions", messages=MESSAGES, max_tokens=LENGTH)["choices"][0],
        "messages": post("/v1/messages", messages=MESSAGES, max_tokens=LENGTH),
        "responses": post("/v1/responses", input=QUESTION, max_output_tokens=LENGTH),
    }
    return {name: reply["token_ids"] for name, reply in replies.items()} | {
        "generate, text": generate(tiny, text, native)["output_ids"],
        "generate, ids": generate(tiny, ids, native)["output_ids"],
        "generate, streamed": stream(tiny, text, native)[-1]["output_ids"],
        "generate, in a batch": generate(tiny, ["Other", text], [{"max_new_tokens": 9}, native])[1][
            "output_ids"
        ],
    }


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1},
        {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2},
    ],
)
def test_a_seed_gives_the_same_tokens(tiny, sampling):
    one, other = at_once(
        *(partial(in_every_dialect, tiny, seed, sampling | {"ignore_eos": True}) for seed in (7, 2**63 + 1))
    )
    for outputs in (one, other):
        assert outputs == dict.fromkeys(outputs, outputs["chat"])
    assert len(one["chat"]) == LENGTH
    assert one["chat"] != other["chat"]
