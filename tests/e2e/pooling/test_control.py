from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.api.admin.test_control import post
from tests.gateway.calls import wait_until_idle
from tests.support.servers import wait_until


def test_an_embedding_model_is_probed_paused_flushed_and_aborted(embedder):
    def embed():
        return embedder.http.post("/v1/embeddings", json={"input": "Hello"})

    def queued(pool, count):
        reply = pool.submit(embed)
        wait_until(lambda: embedder.metrics()["num_requests_waiting"] == count)
        return reply

    assert embedder.http.get("/health_generate").json() == {"status": "ok"}
    assert embedder.http.get("/server_info").json()["is_generation"] is False
    expected = embed().json()["data"][0]["embedding"]
    with ThreadPoolExecutor() as pool:
        post(embedder, "/pause_generation", mode="in_place")
        try:
            assert embedder.http.get("/health_generate").json() == {"status": "paused"}
            doomed = queued(pool, 1)
            post(embedder, "/abort_request", abort_all=True)
            assert doomed.result().json()["error"]["code"] == "aborted"
            kept = queued(pool, embedder.metrics()["num_requests_waiting"] + 1)
            post(embedder, "/flush_cache")
            assert not kept.done()
        finally:
            post(embedder, "/continue_generation")
    assert kept.result().json()["data"][0]["embedding"] == pytest.approx(expected, abs=1e-5)
    wait_until_idle(embedder)
