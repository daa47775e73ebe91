"""guidellm's counts, which must be the server's own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gateway.calls import wait_until_idle

pytestmark = pytest.mark.timeout(600)

REQUESTS, OUTPUT_TOKENS = 8, 16


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_a_concurrent_run(smollm, offline, tmp_path, route):
    before = wait_until_idle(smollm)
    command = [Path(sys.executable).with_name("guidellm"), "run"]
    command += ["--backend", f"kind=openai_http,target={smollm.url},request_format={route}"]
    command += [
        "--profile",
        "kind=concurrent,streams=4",
        "--constraint",
        f"kind=max_requests,count={REQUESTS}",
    ]
    command += ["--data", f"kind=synthetic_text,prompt_tokens=32,output_tokens={OUTPUT_TOKENS}"]
    subprocess.run(command, cwd=tmp_path, env=offline, check=True)
    [benchmark] = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [one["output_tokens"] for one in requests["successful"]] == [OUTPUT_TOKENS] * REQUESTS
    assert all(one["time_to_first_token_ms"] > 0 for one in requests["successful"])
    prompt_tokens = wait_until_idle(smollm)["prompt_tokens_total"] - before.get("prompt_tokens_total", 0)
    assert sum(one["prompt_tokens"] for one in requests["successful"]) == prompt_tokens
