import json
import os
import pty
import secrets
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from tests.cli.debugging import complete, json_of, refusal_of, tiny_server, tokenbus, under_load
from tests.support.servers import TOKENBUS, environment, wait_until


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with tiny_server(tmp_path_factory.mktemp("purge"), "--drain-timeout", 0) as server:
        yield server


def holders_of(text, server):
    """The streams in whose files it is."""
    found = set()
    for path in server.data_dir.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            if text.encode() in path.read_bytes():
                found.add(path.parts[-3].rpartition("_")[2])
    return found


def purge(server, *flags):
    (result,) = json_of("purge", "--yes", "--data-dir", server.data_dir, *flags)
    return result


@contextmanager
def paused(server):
    server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    try:
        yield
    finally:
        server.http.post("/continue_generation", json={}).raise_for_status()


def wait_for_a_job(server):
    wait_until(lambda: server.metrics()["num_requests_waiting"])


def test_tail_follows_one_request_by_its_label_even_before_it_comes(tiny):
    words = ("tail", "sampled", "text", "records", "--json", "--request", "mine", "--data-dir", tiny.data_dir)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*TOKENBUS, *words], env=environment(), **pipes) as tail, under_load(tiny, 2, 16):
        try:
            assert b"Waiting" in tail.stderr.readline()
            body = {"prompt": "a", "max_tokens": 9, "ignore_eos": True, "return_token_ids": True}
            reply = tiny.http.post("/v1/completions", json=body, headers={"x-request-id": "mine"}).json()
            tokens = []
            for line in map(json.loads, tail.stdout):
                message = line["message"]
                assert all(rid[:24] in reply["id"] for rid in message.get("rids") or [message["rid"]])
                if message["type"] == "BatchStrOutput":
                    tokens += [token for row in message["token_ids"] for token in row]
                    if len(tokens) >= 9:
                        break
            assert tokens == reply["choices"][0]["token_ids"]
        finally:
            tail.terminate()


def test_a_prompt_is_gone_from_the_disk_and_the_server_goes_on(tiny):
    secret = secrets.token_hex(8)
    reply = complete(tiny, secret, stop=secret, echo=True, resumable=True).json()
    large = {"input": "Hi", "max_output_tokens": 16, "chat_template_kwargs": {"unused": secret * 80_000}}
    tiny.http.post("/v1/responses", json=large).raise_for_status()  # too large for a message, so an object
    session = tiny.http.post("/open_session", json={"capacity_of_str_len": 100}).json()
    turn = {"text": secret, "session_params": {"id": session}, "sampling_params": {"max_new_tokens": 2}}
    tiny.http.post("/generate", json=turn).raise_for_status()
    tiny.http.post("/v1/responses", json={"input": secret, "max_output_tokens": 16}).raise_for_status()
    holders = {"prompts", "objects", "sampled", "tokens", "text", "records", "responses"}
    wait_until(lambda: holders_of(secret, tiny) >= holders, timeout=10)
    assert tiny.http.get(f"/v1/streams/{reply['id']}").status_code == 200
    (record, *_) = json_of(
        "tail", "records", "--no-follow", "--request", reply["id"], "--data-dir", tiny.data_dir
    )
    assert record["message"]["secret"] == ""

    assert purge(tiny)["kept"] == 0
    wait_until(lambda: not holders_of(secret, tiny), timeout=10)
    assert tiny.http.get(f"/v1/streams/{reply['id']}").status_code == 404
    assert tiny.http.post("/generate", json=turn).status_code in (400, 404)
    os.kill(tiny.pids()["output-processor"], signal.SIGKILL)  # its successor finds no snapshot
    assert complete(tiny).json()["usage"]["completion_tokens"] == 8


def test_it_asks_first(tiny):
    def answered(answer):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        try:
            return tokenbus("purge", "--data-dir", tiny.data_dir, stdin=terminal)
        finally:
            os.close(keyboard)
            os.close(terminal)

    complete(tiny, secret := secrets.token_hex(8))
    assert "--yes" in refusal_of("purge", "--data-dir", tiny.data_dir)
    declined = answered(b"\n")
    assert declined.returncode == 1 and "[y/N]" in declined.stderr and holders_of(secret, tiny)
    assert answered(b"y\n").stdout.startswith("Erased")
    wait_until(lambda: not holders_of(secret, tiny), timeout=10)


def test_a_server_that_is_never_idle_is_purged_and_no_request_suffers(tiny):
    old = complete(tiny, resumable=True).json()["id"]
    with under_load(tiny, clients=3, max_tokens=64):
        assert purge(tiny)["erased"] > 0
    assert tiny.http.get(f"/v1/streams/{old}").status_code == 404


def test_an_unfinished_request_is_spared_unless_forced_and_then_it_is_told(tiny):
    with ThreadPoolExecutor(1) as pool, paused(tiny):
        reply = pool.submit(complete, tiny, secret := secrets.token_hex(8))
        wait_for_a_job(tiny)
        assert "unfinished" in refusal_of("purge", "--yes", "--wait", 0, "--data-dir", tiny.data_dir)
        assert holders_of(secret, tiny) and not reply.done()
        purge(tiny, "--force")
        assert reply.result().json()["error"]["code"] == "purged"
        wait_until(lambda: not holders_of(secret, tiny), timeout=10)
    assert complete(tiny).status_code == 200


def test_a_stopped_servers_folder_is_purged(tiny):
    """The last to use the server."""
    tiny.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    body = {"prompt": (secret := secrets.token_hex(8)), "stop": secret, "stream": True, "background": True}
    with tiny.http.stream("POST", "/v1/completions", json=body):
        wait_for_a_job(tiny)
    tiny.stop()
    assert "unfinished" in refusal_of("purge", "--yes", "--data-dir", tiny.data_dir)
    assert "jobs" in holders_of(secret, tiny)
    assert purge(tiny, "--force")["kept"] == 0
    assert not holders_of(secret, tiny)
    assert json_of("tail", "all", "prompts", "--data-dir", tiny.data_dir) == []
