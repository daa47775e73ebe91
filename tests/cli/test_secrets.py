"""Secrets that are given as flags, the worst way, and all that a process then shows."""

import socket
import subprocess
import sys

import psutil
import pytest

from tests.cli.replay.commands import run
from tests.support.servers import TINY, TOKENBUS, Server, environment, model_with, wait_until
from tokenbus.infra.process.broker import free_port


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's variables")
@pytest.mark.parametrize(
    "words",
    [
        "serve --port PORT2 --api-key hush0 hush1 --admin_key=hush2 --nats-url nats://me:hush3@127.0.0.1:PORT",
        "stage gateway --nats-url=hush@127.0.0.1:PORT --otlp-traces-endpoint http://127.0.0.1:PORT/t?k=hush",
        "tail --nats-url nats://hush@127.0.0.1:PORT",
        "bench solo --base-url http://127.0.0.1:PORT --api-key hush",
    ],
)
def test_a_command_moves_its_secrets_into_variables_before_it_connects(cold, words):
    with socket.create_server(("127.0.0.1", 0)) as peer:
        peer.settimeout(60)
        given = words.replace("PORT2", str(free_port())).replace("PORT", str(peer.getsockname()[1]))
        command = [*TOKENBUS, *given.split()]
        with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
            with peer.accept()[0]:
                seen = psutil.Process(process.pid)
                shown, kept = seen.cmdline(), seen.environ()
                peer.close()
            [error] = process.communicate(timeout=60)[1].splitlines()
    assert words.split()[0] in shown and error.startswith("error: ")
    assert "hush" not in " ".join([*shown, error])
    assert sum(value.count("hush") for name, value in kept.items() if "TOKENBUS" in name) == words.count(
        "hush"
    )


def test_nothing_that_a_server_says_or_stores_has_a_secret(cold, tmp_path):
    env = {"TOKENBUS_API_KEY": "sesame-of-clients", "TOKENBUS_ADMIN_KEY": "sesame-of-admins"}
    env["VLLM_API_KEY"] = "sesame-of-vllm"
    env["OTEL_EXPORTER_OTLP_HEADERS"] = "Authorization: Bearer sesame-of-traces"  # it should have `=`
    flags = [*model_with(tmp_path / "model", **TINY), "--enable-log-requests", "--log-prompts"]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        flags += ["--otlp-traces-endpoint", f"http://127.0.0.1:{deaf.getsockname()[1]}/t?k=sesame-in-query"]
        with Server(*flags, env=env) as server:
            body = {"prompt": "A plain prompt", "max_tokens": 1}
            replies = [
                server.http.post("/v1/completions", json=body, headers={"x-api-key": key})
                for key in ("sesame-wrong", env["TOKENBUS_API_KEY"])
            ]
            name, admin = replies[1].json()["id"], {"x-api-key": env["TOKENBUS_ADMIN_KEY"]}
            wait_until(lambda: name in server.log)
            paths = ("/server_info", "/metrics", "/ui/api/pipeline", f"/ui/api/request?id={name}")
            replies += [server.http.get(path, headers=admin).raise_for_status() for path in paths]
            run("replay", name, "--export", tmp_path / "kept", "--data-dir", server.data_dir, check=True)
            files = [tmp_path / "kept", server.data_dir / "broker.log", *server.data_dir.rglob("*.blk")]
            stored = b"".join(path.read_bytes() for path in files).decode("latin-1")
            assert not any("sesame-of-vllm" in one.environ().values() for one in server.processes())
            token = server.nats_url.removeprefix("nats://").partition("@")[0]
            assert "Bearer <hidden>" in server.log and stored.count(body["prompt"]) > 1
            for text in (server.log, stored, *(reply.text for reply in replies)):
                assert "sesame-" not in text and token not in text
