"""One server on a broker of its own with a small payload limit, and workers that come and go beside it."""

import json
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.cli.debugging import json_of
from tests.cli.test_serve import complete
from tests.support.servers import (
    APPLE,
    PLAIN_HTTP,
    TINY,
    TOKENBUS,
    Broker,
    Server,
    environment,
    freeze,
    frozen,
    is_running,
    model_with,
    wait_until,
)
from tokenbus.infra.process.broker import free_port

APPLES = {"prompt": "Hello", "logit_bias": {APPLE: 100}, "temperature": 0}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    model = model_with(tmp_path_factory.mktemp("model") / "tiny", **TINY)
    return *model, "--served-model-name", "tiny", "--dtype", "float32"


@pytest.fixture(scope="module")
def small_broker():
    with Broker("max_payload: 16KB") as broker:
        yield broker


@pytest.fixture(scope="module")
def server(flags, small_broker):
    with Server(*flags, "--nats-url", small_broker.url, "--replicas", "gateway=2") as running:
        yield running


@contextmanager
def worker(stage, *flags):
    command = [*TOKENBUS, "stage", stage, *map(str, flags)]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def problems(server):
    reply = server.http.get("/health")
    found = reply.json().get("problems", {})
    assert reply.status_code == (503 if found else 200)
    return found


def texts(lines):
    for line in lines:
        if line.startswith("data: {"):
            yield json.loads(line[6:])["choices"][0]["text"]


def test_messages_over_the_brokers_limit_get_through_both_ways(server):
    body = APPLES | {"prompt": " apple" * 4000, "max_tokens": 2, "echo": True, "logprobs": 20}
    [choice] = server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    assert choice["text"] == " apple" * 4002
    assert [len(top) >= 20 for top in choice["logprobs"]["top_logprobs"][1:]] == [True] * 4001


@pytest.mark.parametrize("stages", [("tokenizer", "output-processor"), ("executor", "detokenizer")])
def test_health_names_the_frozen_stages_until_they_continue(server, stages):
    pids = server.pids()
    with frozen(*(pids[stage] for stage in stages)):
        wait_until(lambda: problems(server) == dict.fromkeys(stages, "silent"))
    wait_until(lambda: not problems(server))
    assert (complete(server), server.pids()) == (3, pids)


def test_a_worker_from_elsewhere_stands_in_for_a_frozen_one_and_drains(server, flags, small_broker, tmp_path):
    def probe(path):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}{path}", **PLAIN_HTTP).status_code

    port, copy = free_port(), model_with(tmp_path / "copy", **TINY)
    with worker(
        "output-processor", *flags, *copy, "--nats-url", small_broker.url, "--probe-port", port
    ) as own:
        assert wait_until(lambda: probe("/live")) == 200
        wait_until(lambda: probe("/ready") == 200)
        body = APPLES | {"max_tokens": 300, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            pieces = texts(reply.iter_lines())
            first = next(pieces)
            with frozen(server.pids()["output-processor"]):
                assert first + "".join(pieces) == " apple" * 300
                assert [complete(server) for _ in range(8)] == [3] * 8
                assert not problems(server)
        own.terminate()
        assert (own.wait(30), own.stderr.read()) == (0, "")
    assert [complete(server) for _ in range(8)] == [3] * 8


def test_a_worker_with_other_markers_is_refused_in_one_line(server, flags, small_broker):
    markers = ("--reasoning-start", "<think>", "--reasoning-end", "</think>")
    with worker("detokenizer", *flags, *markers, "--nats-url", small_broker.url) as stranger:
        assert stranger.wait(60) == 1
        [line] = stranger.stderr.read().splitlines()
    assert "differs in its thinking markers" in line
    assert complete(server) == 3


def test_sigterm_finishes_open_replies_and_refuses_new_ones(server):
    """It ends the server, so it is the last to use it."""

    def refused():
        try:
            httpx.get(f"{server.url}/v1/models", **PLAIN_HTTP)
        except httpx.TransportError as error:
            return isinstance(error, httpx.ConnectError)

    processes, executor = server.processes(), server.pids()["executor"]
    body = APPLES | {"max_tokens": 200, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        pieces = texts(reply.iter_lines())
        first = next(pieces)
        with frozen(executor):
            server.process.terminate()
            wait_until(refused)
        assert first + "".join(pieces) == " apple" * 200
    assert server.process.wait(60) == 0
    assert not any(map(is_running, processes))
    assert "Traceback" not in server.log


def test_a_background_request_outlives_the_whole_server(flags, tmp_path):
    with Server(*flags, "--output-partitions", 64, data_dir=tmp_path) as first:  # The second is not told.
        body = APPLES | {"max_tokens": 600, "stream": True, "background": True}
        with first.http.stream("POST", "/v1/completions", json=body) as reply:
            name = next(json.loads(line[6:])["id"] for line in reply.iter_lines() if line.startswith("data:"))
            processes = first.processes()
            first.process.kill()
        wait_until(lambda: not any(map(is_running, processes)))
    with Server(*flags, data_dir=tmp_path) as second:
        assert "".join(texts(second.http.get(f"/v1/streams/{name}").iter_lines())) == " apple" * 600
        assert second.metrics()["generation_tokens_total"] > 0
        (report,) = json_of("backlog", "--data-dir", tmp_path)
        assert [len(load["lanes"]) for load in report["stages"][2:4]] == [64, 64]

        # A second signal does not wait for the drain, which a frozen executor would hold up.
        with second.http.stream("POST", "/v1/completions", json=body) as reply:
            freeze(second.pids()["executor"])
            processes = second.processes()
            wait_until(lambda: second.process.terminate() or second.process.poll() is not None, timeout=20)
        wait_until(lambda: not any(map(is_running, processes)))
