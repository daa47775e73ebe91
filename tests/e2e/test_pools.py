"""`serve` with both pools, as its clients and its operator see it."""

import secrets

import pytest

from tests.cli.debugging import json_of, tokenbus
from tests.e2e.storage.test_privacy import Marked
from tests.gateway.calls import wait_until_idle
from tests.support.servers import TINY, Server, model_with, wait_until

LONG = " The sea is wide and the boat is small." * 12


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = model_with(tmp_path_factory.mktemp("pools") / "model", **TINY)
    with Server(*model, "--dtype", "float32", "--replicas", "prefill=1,decode=1") as running:
        wait_until(lambda: complete(running) and running.metrics()["kv_transfers_total"])
        yield running


def complete(
    server,
):
    body = {"prompt": LONG, "max_tokens": 4, "cache_salt": secrets.token_hex(8)}
    return server.http.post("/v1/completions", json=body).raise_for_status().json()


def test_timelines_metrics_and_the_backlog_show_both_pools(server):
    before = {pool: server.metrics(pool=pool)["pool_prefill_tokens_total"] for pool in ("prefill", "decode")}
    reply = complete(server)
    gained = {
        pool: server.metrics(pool=pool)["pool_prefill_tokens_total"] - was for pool, was in before.items()
    }
    assert gained == {"prefill": reply["usage"]["prompt_tokens"] - 1, "decode": 0}
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

    shown = wait_until(
        lambda: (
            (view := server.http.get("/ui/api/request", params={"id": reply["id"]}).json())["latency"]
            and view
        )
    )
    stages = [bar["stage"] for bar in shown["slices"]]
    assert stages[2:6] == ["queue", "prefill", "transfer", "decode"] and "takeover" not in stages
    assert "prefilled by executor-" in tokenbus("trace", reply["id"], "--data-dir", server.data_dir).stdout
    [report] = json_of("backlog", "--data-dir", server.data_dir)
    [executors] = [one for one in report["stages"] if one["pools"]]
    assert executors["pools"] == {"prefill": 1, "decode": 1}
    assert "prefill pool" in [lane["name"] for lane in executors["lanes"]]


def test_a_private_request_leaves_nothing_on_disk_by_way_of_the_prefill_pool(server):
    before = server.metrics()["kv_transfers_total"]
    for store in (False, True):
        marked = Marked(server)
        marked.complete(prompt=marked.prompt + LONG, store=store, echo=True, logprobs=1)
        assert bool(marked.traces()) == store
    assert server.metrics()["kv_transfers_total"] == before + 2
    wait_until_idle(server)
