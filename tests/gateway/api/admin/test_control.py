"""The control routes, on a server with two executors of two slots each and a second gateway beside it."""

import asyncio
import json
import os
import secrets
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from tests.gateway.calls import COMPLETIONS, completion, path_of, thinking, wait_until_idle, whole
from tests.support.servers import (
    PLAIN_HTTP,
    THINKING_FLAGS,
    TINY,
    TOKENBUS,
    UNHURRIED,
    Server,
    at_once,
    environment,
    frozen,
    model_with,
    wait_until,
)
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.reads import find_labelled
from tokenbus.infra.process.broker import free_port
from tokenbus.infra.settings import Settings

KEY, ADMIN = "users-key", "operators-key"
AS_USER = {"authorization": f"Bearer {KEY}"}
ENDLESS = completion(max_tokens=8000)
SAMPLED = {"temperature": 1, "seed": 5, "logit_bias": {}, "max_tokens": 150, "return_token_ids": True}
PAUSED = {"message": "Generation paused successfully.", "status": "ok"}
CONTINUED = {"message": "Generation continued successfully.", "status": "ok"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    flags = model_with(tmp_path_factory.mktemp("model") / "tiny", **TINY)
    return *flags, "--served-model-name", "tiny", "--dtype", "float64", *THINKING_FLAGS


@pytest.fixture(scope="module")
def shared(model):
    flags = ("--replicas", "executor=2", "--max-num-seqs", 2, "--speculative-ngram", 2)
    with Server(*model, *flags, "--api-key", KEY, "--admin-key", ADMIN, env=UNHURRIED) as server:
        server.http.headers["authorization"] = f"Bearer {ADMIN}"
        yield server


@pytest.fixture
def server(shared):
    yield shared
    post(shared, "/abort_request", abort_all=True)
    post(shared, "/continue_generation")
    wait_until_idle(shared)


@contextmanager
def gateway_beside(server):
    port = free_port()
    flags = ("--served-model-name", "tiny", "--nats-url", server.nats_url, "--port", port)
    flags += ("--admin-key", ADMIN)
    transport = httpx.HTTPTransport(retries=10, **PLAIN_HTTP)
    with (
        subprocess.Popen([*TOKENBUS, "stage", "gateway", *map(str, flags)], env=environment()) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=120) as http,
    ):
        try:
            http.headers["authorization"] = f"Bearer {ADMIN}"
            wait_until(lambda: http.get("/health").status_code == 200)
            yield SimpleNamespace(http=http)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def other(shared):
    with gateway_beside(shared) as gateway:
        yield gateway


@pytest.fixture
def begin():
    """Opens a stream, which has been accepted when it returns."""
    with ExitStack() as stack:

        def begin(gateway, body, label=None):
            headers = {"x-request-id": label} if label else {}
            call = gateway.http.stream("POST", path_of(body), json=body | {"stream": True}, headers=headers)
            return Stream(stack.enter_context(call))

        yield begin


class Stream:
    def __init__(self, response):
        assert response.status_code == 200, response.read()
        self.response, self.lines, self.events = response, response.iter_lines(), []

    def event(self):
        line = next(line for line in self.lines if line.startswith("data: "))
        if line != "data: [DONE]":
            self.events.append(json.loads(line[6:]))
            return self.events[-1]
        return None

    def choices(self):
        while self.event():
            pass
        return [choice for event in self.events for choice in event["choices"]]

    def finishes(self):
        return [choice["finish_reason"] for choice in self.choices() if choice["finish_reason"]]


def post(gateway, path, **body):
    response = gateway.http.post(path, json=body or None)
    assert response.status_code == 200, response.text
    return response


def executors(server):
    return server.http.get("/server_info").json()["internal_states"]


def load(server, field):
    return sum(executor[field] for executor in executors(server))


def finish_of(gateway, label, **fields):
    reply = gateway.http.post(COMPLETIONS, json=completion(**fields), headers={"x-request-id": label}).json()
    return reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]


def test_pausing_and_continuing_changes_no_token(server, other, begin):
    raw = [completion(**SAMPLED, prompt=f"Story {index}", ignore_eos=True) for index in range(2)]
    letters = {"structured_outputs": {"regex": "([a-z]{1,6} ){80}"}}
    bodies = [*raw, thinking(60, **SAMPLED), thinking(9, **SAMPLED, **letters), completion(max_tokens=300)]
    bodies = [body | {"return_token_ids": True} for body in bodies]
    replies = at_once(*(partial(whole, server, body) for body in bodies))
    expected = [reply["choices"][0]["token_ids"] for reply in replies]
    before = wait_until_idle(server)

    post(server, "/pause_generation", mode="in_place")
    streams = [begin(gateway, body) for body, gateway in zip(bodies, [server, other] * 3, strict=False)]
    held = dict.fromkeys(["in_place", "retract"], 0)
    for mode in [*held] * 3:
        steps = load(server, "steps")
        assert post(other, "/continue_generation").json() == CONTINUED
        wait_until(lambda: load(server, "steps") > steps or not server.metrics()["table_size"])  # noqa: B023
        assert post(server, "/pause_generation", mode=mode).json() == PAUSED
        assert [executor["paused"] for executor in executors(server)] == [mode] * 2
        held[mode] += load(server, "running" if mode == "in_place" else "waiting")
        if mode == "retract":
            assert load(server, "kv_blocks_used") == 0
            post(server, "/flush_cache")
    post(server, "/continue_generation")

    tokens = [[token for choice in one.choices() for token in choice.get("token_ids", ())] for one in streams]
    assert tokens == expected
    assert all(held.values())
    after = wait_until_idle(server)
    for name in ("num_preemptions_total", "spec_decode_num_accepted_tokens_total"):
        assert after[name] > before[name]


def test_a_paused_server_is_healthy_and_keeps_its_work_past_a_lease(server, other, begin):
    running, leaving = begin(server, ENDLESS), begin(server, ENDLESS)
    name, _ = running.event()["id"], leaving.event()
    post(other, "/pause_generation", mode="in_place")
    generated, waiting = load(server, "generation_tokens"), begin(other, completion())
    assert next(waiting.lines).startswith(":")  # after 2.5 s, which with the next is more than a lease
    assert next(filter(None, waiting.lines)).startswith(":")
    assert (load(server, "generation_tokens"), load(server, "running")) == (generated, 2)
    assert (server.http.get("/health").status_code, server.metrics()["generation_paused"]) == (200, 1)
    assert other.http.get("/health_generate").json() == {"status": "paused"}

    assert post(other, "/abort_request", rid=name).content == b""
    assert (load(server, "running"), running.finishes()) == (1, ["abort"])
    leaving.response.close()
    wait_until(lambda: not load(server, "running"))
    post(server, "/continue_generation")
    assert waiting.finishes() == ["length"]
    assert server.metrics()["generation_paused"] == 0


@pytest.mark.parametrize(
    ("path", "body"), [("/abort_request", {"abort_all": True, "rid": ""}), ("/pause_generation", {})]
)
def test_aborting_all_reaches_running_queued_and_orphaned_work(server, other, begin, path, body):
    streams = [begin(gateway, ENDLESS | {"n": 2}) for gateway in [server, other] * 8]
    with gateway_beside(server) as doomed:
        orphan = doomed.http.post(COMPLETIONS, json=ENDLESS | {"background": True}).json()["id"]
    wait_until(lambda: load(server, "running") == 4 and server.metrics(queue="jobs")["bus_backlog"])
    post(other, path, **body)
    assert [stream.finishes() for stream in streams] == [["abort", "abort"]] * len(streams)
    reply = server.http.get(f"/v1/streams/{orphan}", params={"stream": "false"}).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("abort", 0)
    later = begin(server, completion())
    post(server, "/continue_generation")
    assert later.finishes() == ["length"]


@pytest.mark.parametrize("everything", [False, True])
def test_a_request_that_no_tokenizer_has_read_can_be_aborted(server, other, everything):
    async def is_stored(label):
        settings = Settings(model="tiny", nats_url=server.nats_url)
        async with aclosing(await Bus.connect(settings, "test")) as bus:
            return await find_labelled(bus, label)

    label = secrets.token_hex(4)
    with ThreadPoolExecutor() as pool, frozen(server.pids()["tokenizer"]):
        reply = pool.submit(finish_of, server, label, max_tokens=8000)
        wait_until(lambda: asyncio.run(is_stored(label)))
        post(other, "/abort_request", **({"abort_all": True} if everything else {"rid": label}))
    assert reply.result() == ("abort", 0)


def test_a_label_aborts_its_requests_and_spares_their_successors(server, other, begin):
    label = "run/*.> 1"
    bystander = begin(server, ENDLESS, label + "0")
    named = [begin(gateway, ENDLESS, label) for gateway in (server, other)]
    post(other, "/abort_request", rid=label)
    assert [stream.finishes() for stream in named] == [["abort"], ["abort"]]
    assert finish_of(server, label) == ("length", 20)
    post(server, "/abort_request", rid=label)  # too late
    assert finish_of(server, label) == finish_of(other, label) == ("length", 20)
    assert load(server, "running") == 1
    assert bystander.event()["choices"][0]["finish_reason"] is None


def test_an_abort_that_overtakes_its_request_ends_that_one_alone(server, other):
    for label in ("near", "far", "later"):
        post(server, "/abort_request", rid=label)
    assert finish_of(server, "near", max_tokens=1) == ("abort", 0)
    assert finish_of(other, "far", max_tokens=8000)[0] == "abort"
    with gateway_beside(server) as newcomer:
        assert finish_of(newcomer, "later", max_tokens=8000)[0] == "abort"
    for gateway in (server, other):
        assert finish_of(gateway, "near") == finish_of(gateway, "far") == ("length", 20)


@pytest.mark.parametrize("rid", [None, "batch"])
def test_one_prompt_of_a_batch_is_aborted_by_its_id_and_then_the_rest(server, other, rid):
    params = {"max_new_tokens": 8000, "ignore_eos": True}
    body = {"text": ["a", "b", "c"], "rid": rid, "sampling_params": params, "stream": True}
    with server.http.stream("POST", "/generate", json=body) as response:
        metas = (event["meta_info"] for event in iter(Stream(response).event, None))
        name = next(metas)["id"].rpartition("_")[0]
        finished = (meta for meta in metas if meta["finish_reason"])
        post(other, "/abort_request", rid=f"{name}_1")
        meta = next(finished)
        assert (meta["id"], meta["finish_reason"]["type"]) == (f"{name}_1", "abort")
        assert load(server, "running") + load(server, "waiting") == 2
        post(other, "/abort_request", rid=name)
        assert sorted(meta["id"] for meta in finished) == [f"{name}_0", f"{name}_2"]


def test_a_flush_empties_every_cache_and_is_refused_while_busy(server, other, begin):
    def cached_tokens():
        usage = whole(server, completion(prompt=list(range(100, 140)), max_tokens=1))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def fill_both():
        hits = [executor["prefix_cache_hits"] for executor in executors(server)]
        wait_until(
            lambda: (
                cached_tokens()
                and all(
                    one["prefix_cache_hits"] > old for one, old in zip(executors(server), hits, strict=True)
                )
            )
        )

    for _ in range(2):
        fill_both()
        assert other.http.get("/flush_cache").text == "Cache flushed.\n"
        assert cached_tokens() == 0

    stream = begin(server, ENDLESS)
    name = stream.event()["id"]
    (busy,) = (executor["executor"] for executor in executors(server) if executor["running"])
    for mode, status in [(None, 400), ("in_place", 400), ("retract", 200)]:
        if mode:
            post(server, "/pause_generation", mode=mode)
        response = server.http.post("/flush_cache")
        assert (response.status_code, busy in response.text) == (status, status == 400)
    post(server, "/continue_generation")
    assert server.http.post("/flush_cache?timeout=0.2").status_code == 400
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(server.http.post, "/flush_cache?timeout=60")
        post(other, "/abort_request", rid=name)
    assert patient.result().status_code == 200


def test_the_probe_generates_a_token_and_does_not_queue_or_preempt(server, begin):
    before = load(server, "generation_tokens")
    assert server.http.get("/health_generate").json() == {"status": "ok"}
    assert load(server, "generation_tokens") == before + 1
    for _ in range(4):
        begin(server, ENDLESS | {"n": 8})
    wait_until(lambda: all(executor["waiting"] for executor in executors(server)))
    steps = [executor["steps"] for executor in executors(server)]
    wait_until(lambda: all(one["steps"] > old + 2 for one, old in zip(executors(server), steps, strict=True)))

    def preempts_nothing():
        before = load(server, "preemptions")
        assert server.http.get("/health_generate").json() == {"status": "busy"}
        return load(server, "preemptions") == before

    assert any(preempts_nothing() for _ in range(3))  # Those four may still be sharing out the slots.


def test_the_probe_names_a_stage_that_is_down(server):
    with frozen(server.pids()["detokenizer"]):
        response = server.http.get("/health_generate")
    assert (response.status_code, "detokenizer" in response.json()["error"]["message"]) == (503, True)


def test_info_has_resolved_settings_and_no_keys(server, model):
    described = server.http.get("/get_model_info", headers=AS_USER).json()
    assert described == server.http.get("/model_info?model=tiny").json()
    paths = {"model_path": model[1], "tokenizer_path": model[1], "is_generation": True}
    assert paths.items() <= described.items()
    response = server.http.get("/get_server_info")
    resolved = {"dtype": "float64", "block_size": 16, "max_num_seqs": 2, "max_model_len": 8192}
    assert (described | resolved | {"port": server.port, "paused": None}).items() <= response.json().items()
    assert len(response.json()["internal_states"]) == 2
    assert KEY not in response.text
    assert ADMIN not in response.text


def test_only_one_request_can_be_aborted_without_the_admin_key(server):
    def status(path, **body):
        return server.http.post(path, json=body, headers=AS_USER).status_code

    assert status("/abort_request", rid="mine") == 200
    assert status("/abort_request", abort_all=True) == 401
    for path in ("/pause_generation", "/continue_generation", "/flush_cache"):
        assert status(path) == 401
    for path in ("/server_info", "/get_server_info"):
        assert server.http.get(path, headers=AS_USER).status_code == 401


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/abort_request", {}, 400, "rid"),
        ("/abort_request", {"rid": ["a"]}, 400, "rid"),
        ("/abort_request", {"rid": "a", "abort_all": True}, 400, "rid"),
        ("/abort_request", {"abort_all": "yes"}, 400, "abort_all"),
        ("/abort_request", {"rid": "a", "model": "absent"}, 404, "model"),
        ("/pause_generation", {"mode": "inplace"}, 400, "mode"),
        ("/pause_generation", {"model": "absent"}, 404, "model"),
        ("/continue_generation?model=absent", {}, 404, "model"),
        *((f"/flush_cache?timeout={bad}", {}, 400, "timeout") for bad in ("soon", "-1", "nan", "inf")),
    ],
)
def test_bad_input_is_refused_by_name(shared, path, body, status, param):
    response = shared.http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (status, status, param)
    assert param in error["message"]


def test_a_pause_outlasts_the_broker(server, begin):
    post(server, "/pause_generation", mode="retract")
    waiting, broker = begin(server, completion()), server.pids()["broker"]
    os.kill(broker, signal.SIGKILL)
    wait_until(lambda: server.pids().get("broker", broker) != broker)
    wait_until(lambda: server.http.get("/health_generate").json() == {"status": "paused"})
    assert post(server, "/continue_generation").json() == CONTINUED
    assert waiting.finishes() == ["length"]


def test_a_paused_server_stops_on_sigterm_and_starts_paused(model, tmp_path, begin):
    with Server(*model, "--drain-timeout", 600, data_dir=tmp_path) as first:
        stream = begin(first, ENDLESS)
        stream.event()
        post(first, "/pause_generation", mode="retract")
        kept = first.http.post(COMPLETIONS, json=completion(background=True)).json()["id"]
        first.process.terminate()
        assert first.process.wait(60) == 0
        assert next(event for event in iter(stream.event, None) if "error" in event)["error"]["code"] == (
            "shutting_down"
        )
    with Server(*model, data_dir=tmp_path) as second:
        wait_until(lambda: "PAUSED (retract" in second.log.partition("Ready in")[2])
        assert second.http.get("/health_generate").json() == {"status": "paused"}
        assert load(second, "steps") == 0
        post(second, "/continue_generation")
        reply = second.http.get(f"/v1/streams/{kept}", params={"stream": "false"}).json()
        assert reply["choices"][0]["text"] == " apple" * 20
