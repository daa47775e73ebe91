"""A pooling request ends once, like any other: through crashes, aborts and hang-ups, and with a record."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.pooling import TEXTS, ask, assert_close
from tests.support.servers import TOKENBUS, environment, wait_until

BATCH = [f"Text number {number}" + " again" * (number % 5) for number in range(100)]
"""It takes two jobs."""


def vectors(server, texts, **options):
    return [one["embedding"] for one in ask(server, "/v1/embeddings", input=texts, **options)["data"]]


def wait_until_idle(server):
    def idle():
        metrics = server.metrics()
        return metrics["table_size"] == metrics["num_requests_waiting"] == 0

    wait_until(lambda: idle() and server.http.get("/health").status_code == 200)


@contextmanager
def paused(server):
    ask(server, "/pause_generation", mode="in_place")
    try:
        yield
    finally:
        ask(server, "/continue_generation")


@pytest.mark.parametrize("victim", ["executor", "broker"])
def test_requests_in_flight_survive_a_kill(embedder, reference, victim):
    killed, wanted = threading.Event(), reference.encode(BATCH)

    def client():
        replies = [vectors(embedder, BATCH)]
        while not killed.is_set():
            replies.append(vectors(embedder, BATCH))
        return replies

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            wait_until(lambda: embedder.metrics()["num_requests_running"] > 0)
            os.kill(embedder.pids()[victim], signal.SIGKILL)
        finally:
            killed.set()
    for reply in (reply for one in clients for reply in one.result()):
        assert_close(reply, wanted)
    wait_until_idle(embedder)


def test_an_abort_fails_its_request_and_no_other(embedder, reference):
    with ThreadPoolExecutor(2) as pool, paused(embedder):
        doomed = pool.submit(embedder.http.post, "/encode", json={"text": BATCH, "rid": "doomed"})
        spared = pool.submit(vectors, embedder, TEXTS)
        wait_until(lambda: embedder.metrics()["num_requests_waiting"] == 3)
        embedder.http.post("/abort_request", json={"rid": "doomed"}).raise_for_status()
        assert (doomed.result().status_code, spared.done()) == (499, False)
    assert_close(spared.result(), reference.encode(TEXTS))
    wait_until_idle(embedder)


def test_a_hang_up_aborts_its_request(embedder):
    def aborted():
        return embedder.metrics(finished_reason="abort")["request_success_total"]

    before = aborted()
    with paused(embedder):
        with pytest.raises(httpx.ReadTimeout):
            embedder.http.post("/v1/embeddings", json={"input": TEXTS}, timeout=0.5)
        wait_until(lambda: aborted() == before + 1)
    wait_until_idle(embedder)


def test_a_request_can_be_traced_by_its_id(embedder):
    name = ask(embedder, "/v1/embeddings", input=BATCH)["id"]

    def trace(*flags):
        command = [*TOKENBUS, "trace", name, "--data-dir", embedder.data_dir, *flags]
        return subprocess.check_output(command, env=environment(), text=True)

    def completed():
        found = json.loads(trace("--json"))
        return found if found["status"] == "completed" and found["prompts"] else None

    groups = wait_until(completed)["prompts"]["request"]["prompts"]
    assert [text for group in groups for text in group["inputs"]] == BATCH
    assert f"{name}  completed" in trace()
