"""/update_weights_from_disk, against a fresh server on the new weights. A server's tests run in order."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.e2e.storage.harness import on_bus
from tests.gateway.api.sglang.native import BOS, ENDLESS, EOS, STORY, generate, streaming
from tests.stages.tokenizer.models import write_model
from tests.support.servers import Server, at_once, freeze, is_running, wait_until
from tokenbus.infra.bus.streams import ORDERS

CONTEXT = 2**18
FLAGS = ("--served-model-name", "tiny", "--dtype", "float64", "--incremental-streaming-output")
FLAGS += ("--logprobs-mode", "processed_logprobs", "--num-gpu-blocks-override", CONTEXT // 8)
SAMPLING = {"temperature": 0.7, "top_k": 2, "sampling_seed": 1, "max_new_tokens": 8, "ignore_eos": True}
HELD = ENDLESS | {"max_new_tokens": CONTEXT - 1000, "stream_interval": 64}


def save(folder, seed, **options):
    write_model(folder)
    torch.manual_seed(seed)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": 304, "bos_token_id": BOS, "eos_token_id": EOS}
    config = LlamaConfig(**shape, **ids, max_position_embeddings=CONTEXT, initializer_range=0.3)
    LlamaForCausalLM(config).save_pretrained(folder, **options)
    return folder


def answer(server):
    """Its version, and then its tokens and logprobs. The prompt is long enough to be cached."""
    meta = generate(server, STORY, SAMPLING, return_logprob=True, top_logprobs_num=2)["meta_info"]
    entries = [one[:2] for top in meta["output_top_logprobs"] for one in top]
    numbers = [number for one in entries + meta["output_token_logprobs"] for number in one[:2]]
    return meta["weight_version"], numbers


def executors(server):
    return server.http.get("/server_info").json()["internal_states"]


def check_serves(server, version, expected, count=2):
    """Asks until each executor has answered."""

    def each_has_answered():
        for found in at_once(*[lambda: answer(server)] * 4):
            assert found == (version, pytest.approx(expected, abs=1e-9))
        return all(one["generation_tokens"] for one in executors(server))

    assert [one["weight_version"] for one in executors(server)] == [version] * count
    wait_until(each_has_answered)
    assert server.http.get("/model_info").json()["weight_version"] == version


def update(server, folder, **fields):
    return server.http.post("/update_weights_from_disk", json={"model_path": str(folder)} | fields)


def ending_of(events):
    meta = [data for _, data in events][-2]["meta_info"]
    return meta["weight_version"], meta["finish_reason"]["type"]


@contextmanager
def half_updated(server, folder, version):
    """One executor has the new weights, and a stream holds the other to the old ones."""

    def warm_standbys():
        family = filter(is_running, psutil.Process(server.process.pid).children())
        return sum("(warm)" in one.cmdline() for one in family)

    wait_until(lambda: warm_standbys() == 2, 120)
    before = set(server.replicas()["executor"])
    with ThreadPoolExecutor(1) as pool, streaming(server, "Hi", HELD, rid="held") as events:
        first = next(events)[1]
        updated = pool.submit(update, server, folder, weight_version=version)
        wait_until(lambda: version in [one["weight_version"] for one in executors(server)], 120)
        [holder] = before.intersection(server.replicas()["executor"])
        assert not updated.done()
        yield holder, updated, lambda: [first, *(data for _, data in events if data != "[DONE]")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("updates")
    (root / "allowed").mkdir()
    save(root / "base", seed=0)
    return root


@pytest.fixture(scope="module")
def fresh(root):
    """The answer of a server that was started on the new weights."""
    with Server("--model", save(root / "new", seed=1), *FLAGS, "--weight-version", "new") as server:
        version, numbers = answer(server)
        refused = update(server, root / "new")
    assert version == "new"
    assert (refused.status_code, "without --allowed-model-dirs" in refused.json()["message"]) == (400, True)
    return numbers


def updatable(root, *flags):
    given = ("--model", root / "base", "--allowed-model-dirs", root / "allowed")
    return Server(*given, *FLAGS, *flags, data_dir=root / "data")


@pytest.fixture(scope="module")
def server(root):
    with updatable(root, "--replicas", "executor=2", "--standby") as server:
        yield server


@pytest.fixture
def first(server, root):
    """The new weights are in force. If they were already, no executor restarts."""
    update(server, folder := save(root / "allowed" / "1", seed=1), weight_version="1").raise_for_status()
    shutil.rmtree(folder)


def test_a_bad_checkpoint_changes_nothing(server, root):
    names, (version, old) = [one["executor"] for one in executors(server)], answer(server)
    cut = save(root / "allowed" / "cut", seed=1)
    os.truncate(cut / "model.safetensors", (cut / "model.safetensors").stat().st_size - 1)
    for folder, fields, words in (
        (cut, {"abort_all_requests": True}, "is cut short"),
        (root / "base", {}, "outside the folders of --allowed-model-dirs"),
        (
            save(root / "allowed" / "1", seed=1),
            {"weight_version": "default"},
            "name of the other weights",
        ),
        (root / "allowed" / "other", {"load_format": "pt"}, "load_format"),
    ):
        reply = update(server, folder, **fields)
        assert (reply.status_code, reply.json()["success"]) == (400, False)
        assert words in reply.json()["message"]
    check_serves(server, version, old)
    assert [one["executor"] for one in executors(server)] == names


def test_logprobs_are_a_fresh_servers_though_an_executor_is_killed_meanwhile(server, root, fresh):
    assert answer(server)[1] != pytest.approx(fresh, abs=1e-3)
    sharded = save(root / "allowed" / "sharded", seed=1, max_shard_size=50_000)
    with half_updated(server, sharded, "1") as (holder, updated, events):
        assert update(server, sharded).status_code == 409
        assert server.http.get("/model_info").json()["weight_version"] is None
        shutil.rmtree(sharded)
        os.kill(holder, signal.SIGKILL)
        metas = [one["meta_info"] for one in events()]
        assert updated.result().json()["success"]
    assert {one["weight_version"] for one in metas} == {"default"}
    assert metas[-1]["finish_reason"]["type"] == "abort"
    assert "its standby takes over" in server.log
    check_serves(server, "1", fresh)


def test_every_api_names_the_version(server, first):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    bodies = {"chat/completions": body, "messages": body, "responses": {"input": "Hi", "max_tokens": 2}}
    for path, fields in (bodies | {"completions": {"prompt": "Hi"}}).items():
        for stream in (False, True):
            text = server.http.post(f"/v1/{path}", json=fields | {"stream": stream}).text
            assert text.count('"weight_version":"1"') == text.count("weight_version") > 0
    scored = server.http.post("/v1/score", json={"query": "Hi", "items": ["a"], "label_token_ids": [5]})
    assert scored.json()["weight_version"] == "1"


def test_weights_that_an_executor_cannot_load_are_taken_back(server, root, fresh, first):
    doomed = save(root / "allowed" / "doomed", seed=2)
    copies = set(server.data_dir.glob("weights/*/*"))
    with half_updated(server, doomed, "2") as (_, updated, events):
        for folder in (doomed, *set(server.data_dir.glob("weights/*/*")) - copies):
            shutil.rmtree(folder)
        server.http.post("/abort_request", json={"rid": "held"}).raise_for_status()
        assert {one["meta_info"]["weight_version"] for one in events()} == {"1"}
        reply = updated.result()
    assert (reply.status_code, "the weights 1 are back" in reply.json()["message"]) == (400, True)
    check_serves(server, "1", fresh)


def test_finite_weights_whose_output_is_not_finite_are_taken_back(server, root, fresh, first):
    path = save(root / "allowed" / "huge", seed=2) / "model.safetensors"
    save_file({name: one.double() * 1e200 for name, one in load_file(path).items()}, path)
    reply = update(server, path.parent)
    assert (reply.status_code, "output is not finite" in reply.json()["message"]) == (400, True)
    check_serves(server, "1", fresh)


def test_a_restarted_server_has_the_update_and_every_rank_gets_the_next(server, root, fresh, first):
    server.stop()
    with updatable(root, "--tensor-parallel-size", "2") as ranks:
        check_serves(ranks, "1", fresh, count=1)
        with streaming(ranks, "Hi", HELD) as events:
            next(events)
            ranks.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
            reply = update(ranks, save(root / "allowed" / "3", seed=3), weight_version="3").json()
            ranks.http.post("/continue_generation").raise_for_status()
            assert (reply["num_paused_requests"], ending_of(events)) == (1, ("1", "abort"))
        assert answer(ranks)[1] != pytest.approx(fresh, abs=1e-3)
        with streaming(ranks, "Hi", HELD) as events:
            next(events)
            version = update(ranks, save(root / "allowed" / "4", seed=1), abort_all_requests=True).json()[
                "weight_version"
            ]
            assert ending_of(events) == ("3", "abort")
        check_serves(ranks, version, fresh, count=1)
        assert len([*ranks.data_dir.glob("weights/*/*/")]) == 2


def test_an_update_waits_for_no_batch_and_outlives_the_executor_that_was_to_check_it(root):
    flags = "--model", root / "base", "--allowed-model-dirs", root / "allowed"
    body = {"prompt": "Hi", "max_tokens": HELD["max_new_tokens"], "ignore_eos": True}
    with Server(*flags, *FLAGS) as server, ThreadPoolExecutor(1) as pool:
        file = server.client.files.create(
            file=json.dumps({"custom_id": "a", "body": body}).encode(), purpose="batch"
        )
        batch = server.client.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="1h"
        )
        wait_until(lambda: executors(server)[0]["generation_tokens"])
        folder = save(root / "allowed" / "5", seed=5)
        freeze(executor := server.pids()["executor"])
        asked = on_bus(server, lambda bus: bus.end_of(ORDERS))
        updated = pool.submit(update, server, folder, weight_version="5")
        wait_until(lambda: on_bus(server, lambda bus: bus.end_of(ORDERS)) > asked)
        os.kill(executor, signal.SIGKILL)
        assert updated.result().json()["success"]
        assert answer(server)[0] == "5"
        wait_until(lambda: executors(server)[0]["generation_tokens"] > 100)
        assert server.client.batches.retrieve(batch.id).status == "in_progress"
