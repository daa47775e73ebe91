"""A request for vectors can be traced and replayed like any other."""

from tests.cli.replay.commands import answer, run
from tests.support.servers import wait_until


def test_an_embedding_request_has_a_trace_and_a_recording(embedder, tmp_path):
    reply = embedder.http.post("/v1/embeddings", json={"input": ["one", "two"]})
    name, at = reply.headers["x-request-id"], ("--data-dir", embedder.data_dir)
    wait_until(lambda: answer("trace", name, *at)["status"] == "completed")
    assert answer("replay", name, *at, "--regenerate", "--export", tmp_path / "one.json")["same"]
    shown = run("trace", tmp_path / "one.json").stdout
    assert '6 tokens, 2 inputs:\n  "one"\n  "two"' in shown, shown
    assert "768 numbers" in shown and "finish: length" in shown, shown
