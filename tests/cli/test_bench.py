import json
import subprocess
import sys
from array import array
from dataclasses import replace
from pathlib import Path

import pytest

from tests.gateway.calls import first, wait_until_idle
from tests.support.servers import TOKENBUS, Server, environment
from tokenbus.cli.bench import BenchError
from tokenbus.cli.bench.client import Endpoint
from tokenbus.cli.bench.figures import figures_of, median_of
from tokenbus.cli.bench.metrics import read_counts, tokens_per_step
from tokenbus.cli.bench.run import Bench
from tokenbus.cli.bench.stream import Stopwatch, Timing, Usage
from tokenbus.cli.bench.workloads import WORKLOADS

MAKE_MODEL = Path(__file__).parents[2] / "benchmarks" / "make_model.py"
KEY = "sesame"
CHUNK = b'data: {"choices": [{"text": "a"}], "usage": null}\r\n\r\n'
USAGE = b'data:{"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}\n\ndata: [DONE]\n\n'


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3-tiny")
    subprocess.run([sys.executable, MAKE_MODEL, "qwen3-tiny", folder], check=True)
    with Server(
        "--model", folder, "--load-format", "dummy", "--max-model-len", 512, "--api-key", KEY
    ) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def bench(server, *words, **extra):
    command = [
        *TOKENBUS,
        "bench",
        "--base-url",
        f"{server.url}/v1",
        "--api-key",
        KEY,
        "--extra-body",
        json.dumps(extra),
    ]
    return subprocess.run([*command, *words], env=environment(), capture_output=True, text=True)


def added_since(before, server):
    return {name: value - before.get(name, 0) for name, value in wait_until_idle(server).items()}


def test_the_made_model_thinks_without_marker_flags(tiny):
    body = {
        "messages": [{"role": "user", "content": "한"}],
        "thinking_token_budget": 4,
        "max_tokens": 12,
        "seed": 1,
    }
    choice = first(tiny, body)
    assert choice["reasoning_end"] == "budget"
    assert choice["message"]["reasoning"]
    assert choice["message"]["content"]


def test_it_sends_the_workloads_and_reports_what_the_server_did(tiny):
    before = wait_until_idle(tiny)
    done = bench(tiny, "cpu-solo", "cpu-batch", "--json", max_tokens=2, temperature=0)
    assert (done.returncode, done.stderr) == (0, "")
    solo, batch = map(json.loads, done.stdout.splitlines())
    assert (solo["workload"], batch["workload"]) == ("cpu-solo", "cpu-batch")
    assert solo["prompt_tokens_per_second"] / solo["output_tokens_per_second"] == pytest.approx(
        64 / 2, rel=0.01
    )
    assert 0 < batch["ttft_ms_p50"] < batch["ttft_ms_p99"]

    # Each stream warms up with one request.
    added = added_since(before, tiny)
    assert added["prompt_tokens_total"] == (1 + 3) * 64 + (16 + 32) * 128
    assert added["generation_tokens_total"] == (1 + 3 + 16 + 32) * 2
    assert added["prefix_cache_hits_total"] == 0


def test_processes_share_the_requests_of_many_streams(tiny):
    workload = replace(WORKLOADS["budget"], streams=33, requests=35, prompt_tokens=4, output_tokens=1)
    before = wait_until_idle(tiny)
    Bench(Endpoint(tiny.url, KEY), None, {"temperature": 0}, "<think>").measure(workload, runs=1)
    assert added_since(before, tiny)["prompt_tokens_total"] == (33 + 35) * 4


def test_a_conversation_s_turns_follow_one_another_and_share_their_prefixes(tiny):
    sizes = {"streams": 2, "requests": 3, "prompt_tokens": 32, "output_tokens": 1, "shared_tokens": 48}
    before = wait_until_idle(tiny)
    Bench(Endpoint(tiny.url, KEY), None, {}, "<think>").measure(
        replace(WORKLOADS["agent"], turns=2, **sizes), 1
    )
    added = added_since(before, tiny)
    assert added["prompt_tokens_total"] == 2 * 80 + 3 * (80 + 112)
    assert added["prefix_cache_hits_total"] == 48 + 2 * 48 + 3 * 80


def test_several_runs_make_one_row_of_a_table(tiny):
    before = wait_until_idle(tiny)["generation_tokens_total"]
    *_, heading, row = bench(tiny, "cpu-solo", "--runs", "3", max_tokens=1).stdout.splitlines()
    assert wait_until_idle(tiny)["generation_tokens_total"] - before == 1 + 3 * 3
    assert len(row) == len(heading)
    assert (row.split()[0], *row.split()[-2:]) == ("cpu-solo", "-", "1.00")


@pytest.mark.parametrize(
    ("words", "extra", "problem"),
    [
        (["cpu-solo"], {"logit_bias": {"7": 100}, "stop_token_ids": [7]}, "asked for 16 tokens and got 1"),
        (["prefill"], {}, "maximum context length is"),
        (["solo", "--api-key", "wrong"], {}, "HTTP 401"),
        (["solo", "--base-url", "localhost"], {}, "--base-url must"),
        (["solo", "--extra-body", "[]"], {}, "--extra-body must"),
        (["sprint"], {}, "no workload 'sprint'"),
    ],
)
def test_a_failed_run_is_one_line_and_no_figures(tiny, words, extra, problem):
    done = bench(tiny, *words, **extra)
    [line] = done.stderr.splitlines()
    assert problem in line
    assert (done.returncode != 0, done.stdout) == (True, "")


def test_a_thinking_prompt_ends_with_the_marker_and_keeps_its_length():
    prompts = [body["prompt"] for body in WORKLOADS["budget"].bodies([44, 46], {})]
    assert {(len(prompt), *prompt[-2:]) for prompt in prompts} == {(256, 44, 46)}


def test_events_may_be_cut_anywhere():
    stopwatch = Stopwatch()
    for byte in b": keep-alive\n\n" + CHUNK * 2 + USAGE:
        stopwatch.receive(bytes([byte]))
    timing = stopwatch.stop(2)
    assert (len(timing.chunks), timing.usage) == (2, Usage(5, 2))


@pytest.mark.parametrize("stream", [CHUNK * 2, USAGE, CHUNK + b'data: {"error": {"code": 500}}\n\n' + USAGE])
def test_a_broken_stream_has_no_timing(stream):
    stopwatch = Stopwatch()
    with pytest.raises(BenchError):
        stopwatch.receive(stream)
        stopwatch.stop(2)


def test_figures_follow_from_the_timings():
    steady = Timing(0, array("d", [1, 2, 3]), 3, Usage(10, 3))
    merged = Timing(1, array("d", [4, 10]), 10, Usage(30, 4))
    figures = figures_of([steady, merged])
    assert figures == {
        "output_tokens_per_second": 0.7,
        "prompt_tokens_per_second": 4,
        "ttft_ms_p50": 2000,
        "ttft_ms_p99": 3000,
        "itl_ms_p50": 1000,
        "itl_ms_p99": 6000,
        "tpot_ms_p50": 1500,
        "tpot_ms_p99": 2000,
    }
    assert median_of([dict.fromkeys(figures, 0), dict.fromkeys(figures, 1e9), figures]) == figures


def test_tokens_a_step_follow_from_the_counters_once_they_have_caught_up():
    class Lagging:
        counts = iter([(10, 5), (40, 5), (110, 65)])

        async def send(self, _path, _body, receive):
            generated, accepted = next(self.counts)
            receive(f'vllm:generation_tokens_total{{model_name="a b"}} {generated}.0\n'.encode())
            receive(f"vllm:spec_decode_num_accepted_tokens_total {accepted}\n".encode())

    assert tokens_per_step(Lagging(), read_counts(Lagging()), 100) == 2.5
