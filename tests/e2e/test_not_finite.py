"""What a client gets when the model overflows on its request."""

import json

from tests.stages.executor.harness import save_model
from tests.stages.executor.speculation.heads import rewrite
from tests.support.servers import Server

OVERFLOWING = 200


def test_a_request_that_overflows_float16_fails_alone(tmp_path):
    save_model(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][OVERFLOWING].fill_(1e5))
    with Server("--model", tmp_path, "--dtype", "float16") as server:

        def complete(prompt, **options):
            body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
            return server.http.post("/v1/completions", json=body | options)

        pids, expected = server.pids(), complete([1, 2]).json()["choices"]
        reply = complete([1, OVERFLOWING], logprobs=1)
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (500, "output_not_finite")
        assert "not finite" in error["message"]
        assert "--dtype bfloat16" in error["message"]

        lines = complete([1, 2], logit_bias={OVERFLOWING: 100}, stream=True).text.splitlines()
        *chunks, last = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
        assert [token for one in chunks for token in one["choices"][0]["token_ids"]] == [OVERFLOWING]
        assert last["error"] == error

        assert complete([1, 2]).json()["choices"] == expected
        assert server.pids() == pids
