"""A chat model and an embedding model behind one URL."""

import subprocess
from collections import Counter
from contextlib import contextmanager

import openai
import pytest

from tests.gateway.api.sglang.native import Tiny
from tests.support.pooling import EMBEDDER
from tests.support.servers import TOKENBUS, Server, environment, wait_until

HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


@contextmanager
def joined(server, *flags):
    second = Server("--model", EMBEDDER, "--replicas", "gateway=0", *flags, data_dir=server.data_dir)
    second.start()
    try:
        wait_until(lambda: second.process.poll() is not None or "gateways serve" in second.log, 240)
        assert second.process.poll() is None, second.log
        yield second
    finally:
        second.stop()


def listed(server):
    return {model["id"]: model["max_model_len"] for model in server.http.get("/v1/models").json()["data"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Tiny(tmp_path_factory.mktemp("tiny")) as running:
        yield running


@pytest.fixture(scope="class")
def both(server):
    with joined(server):
        wait_until(lambda: EMBEDDER in listed(server))
        yield server


class TestWhileBothRun:
    def test_a_request_goes_to_the_model_that_it_names_or_to_one_that_can_do_it(self, both):
        assert list(listed(both)) == ["tiny", EMBEDDER]
        assert both.client.models.retrieve(EMBEDDER).id == EMBEDDER
        assert both.client.chat.completions.create(model="tiny", **HELLO).model == "tiny"
        named = both.client.embeddings.create(model=EMBEDDER, input="Hi")
        assert (named.model, len(named.data[0].embedding)) == (EMBEDDER, 384)
        unnamed = both.http.post("/encode", json={"text": "Hi"}).json()
        assert unnamed["embedding"] == pytest.approx(named.data[0].embedding, abs=1e-6)
        assert (
            both.http.post("/tokenize", json={"model": EMBEDDER, "prompt": "hi"}).json()["tokens"][0] == 101
        )

    def test_the_wrong_model_is_a_refusal_that_names_the_cause(self, both):
        with pytest.raises(openai.BadRequestError, match="cannot generate text"):
            both.client.chat.completions.create(model=EMBEDDER, **HELLO)
        with pytest.raises(openai.BadRequestError, match="cannot embed text"):
            both.client.embeddings.create(model="tiny", input="Hi")
        with pytest.raises(openai.NotFoundError, match=f"has `tiny`, `{EMBEDDER}`"):
            both.client.embeddings.create(model="other", input="Hi")

    def test_metrics_and_health_tell_the_models_apart(self, both):
        before = {name: both.metrics(model_name=name)["request_success_total"] for name in listed(both)}
        both.client.embeddings.create(model=EMBEDDER, input="Hi")
        gained = {
            name: both.metrics(model_name=name)["request_success_total"] - n for name, n in before.items()
        }
        assert gained == {"tiny": 0, EMBEDDER: 1}
        lines = Counter(line for line in both.http.get("/metrics").text.splitlines() if line.startswith("#"))
        assert set(lines.values()) == {1}
        assert both.http.get("/health", params={"model": EMBEDDER}).status_code == 200
        assert both.http.get("/health", params={"model": "x"}).json()["problems"] == {"model": "unknown"}

    def test_a_models_settings_are_not_those_of_the_gateways_own(self, both):
        own, other = (both.http.get("/server_info", params={"model": name}).json() for name in listed(both))
        flags = {"chat_template", "runner", "reasoning_start", "thinking_token_budget"}
        assert (flags - own.keys(), flags & other.keys()) == (set(), set())
        assert (own["dtype"], other["dtype"], other["port"]) == ("float64", "float32", own["port"])

    def test_a_pause_that_names_one_model_leaves_the_other_running(self, both):
        both.http.post("/pause_generation", json={"model": "tiny", "mode": "in_place"}).raise_for_status()
        try:
            assert both.client.embeddings.create(model=EMBEDDER, input="Hi").usage.prompt_tokens == 3
        finally:
            both.http.post("/continue_generation", json={}).raise_for_status()

    def test_a_new_gateway_has_both_from_its_first_reply_unless_told_not_to(self, both):
        with both.gateway() as second:
            assert list(listed(second)) == ["tiny", EMBEDDER]
        with both.gateway("--no-serve-other-models") as third:
            assert list(listed(third)) == ["tiny"]


def test_a_model_may_come_back_changed_and_is_dropped_once_it_has_left(server):
    with joined(server, "--max-model-len", 64):
        wait_until(lambda: listed(server).get(EMBEDDER) == 64)
        assert server.client.embeddings.create(model=EMBEDDER, input="Hi").model == EMBEDDER
    stranded = server.http.post("/v1/embeddings", json={"model": EMBEDDER, "input": "Hi"})
    assert (stranded.status_code, stranded.json()["error"]["code"]) == (503, "model_unavailable")
    assert list(listed(server)) == ["tiny"]
    assert server.http.get("/health").status_code == 200


def test_a_server_with_no_gateway_needs_one_to_join(tmp_path):
    command = [*TOKENBUS, "serve", "--replicas", "gateway=0", "--data-dir", tmp_path]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.startswith(
        f"error: Without a gateway this server joins another, and none answers in {tmp_path}"
    )
