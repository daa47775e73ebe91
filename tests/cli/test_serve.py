import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.messages import job
from tests.support.servers import (
    MODEL,
    TINY,
    TOKENBUS,
    Broker,
    Server,
    environment,
    freeze,
    is_running,
    model_with,
    wait_until,
)
from tests.support.warm import COLD
from tokenbus.infra.bus import Bus
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process import broker as embedded
from tokenbus.infra.settings import Settings

STAGES = {"gateway", "tokenizer", "executor", "output-processor", "detokenizer"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """What its processes import counts, so they start as a user's do."""
    with Server(*model_with(tmp_path_factory.mktemp("cold") / "model", **TINY), env=COLD) as running:
        yield running


def refusal(*flags, **options):
    """The one line with which `serve` fails."""
    server = Server(*flags, **options)
    done = subprocess.run(server.command, env=environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


def complete(server, **headers):
    body = {"prompt": "Hello", "max_tokens": 3, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()
    return reply.json()["usage"]["completion_tokens"]


def test_five_stages_are_separate_processes_and_only_the_executor_has_torch(server):
    pids = server.pids()
    assert set(pids) == STAGES | {"broker"}
    if sys.platform == "linux":
        maps = {name: Path(f"/proc/{pid}/maps").read_text() for name, pid in pids.items()}
        assert {name for name in maps if "libtorch" in maps[name]} == {"executor"}


def test_no_library_prints_anything_as_it_starts(server):
    starting = server.log.partition("Ready in")[0].splitlines()
    assert [line for line in starting if not line.startswith(("Fetching ", "executor: "))] == []


def test_the_embedded_broker_is_private(server):
    [listener] = [
        c for c in psutil.Process(server.pids()["broker"]).net_connections() if c.status == "LISTEN"
    ]
    assert listener.laddr.ip == "127.0.0.1"
    assert "refused the credentials" in refusal("--nats-url", f"nats://127.0.0.1:{listener.laddr.port}")
    for path in (server.data_dir, *server.data_dir.iterdir()):
        assert path.stat().st_mode & 0o077 == 0, path


def test_two_servers_cannot_share_a_data_folder(server):
    assert "Another server is using" in refusal(data_dir=server.data_dir)
    assert complete(server) == 3


def test_servers_on_different_ports_have_different_default_folders():
    assert embedded.data_folder(Settings(port=8000)) != embedded.data_folder(Settings(port=8001))


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal("--port", taken.getsockname()[1])


def test_a_wrong_model_name_is_one_line():
    assert "no folder or hub model named" in refusal("--model", "not a/model")


def test_an_unknown_flag_is_one_line():
    assert "--max-model-len" in refusal("--max-model-length", "5")


def test_an_unreachable_broker_is_one_line_without_its_password():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        line = refusal("--nats-url", f"nats://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}")
    assert "cannot be reached" in line
    assert "hunter2" not in line


def test_a_broker_without_jetstream_is_one_line():
    with Broker(jetstream=False) as broker:
        assert "has no JetStream" in refusal("--nats-url", broker.url)


def test_a_missing_broker_binary_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(StartupError, match="apt install nats-server"):
        embedded.EmbeddedBroker(Settings())


def test_syncing_is_set_where_the_broker_has_it_and_else_is_one_line(tmp_path):
    (tmp_path / "probe.conf").write_text("jetstream { sync_interval: always }")
    check = [embedded.find_nats_server(), "-t", "-c", tmp_path / "probe.conf"]
    if subprocess.run(check, capture_output=True).returncode:
        assert "needs nats-server 2.10" in refusal("--sync-writes")
    else:
        broker = embedded.EmbeddedBroker(Settings(data_dir=tmp_path / "data", sync_writes=True))
        assert "sync_interval: always" in (broker.folder / "broker.conf").read_text()
        subprocess.run([*broker.command, "-t"], check=True)


def test_a_stage_without_a_broker_is_one_line(tmp_path):
    command = [*TOKENBUS, "stage", "detokenizer", "--data-dir", tmp_path]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "--nats-url" in line


def test_an_unsupported_architecture_is_one_line(tmp_path):
    flags = model_with(tmp_path / "model", architectures=["MambaForCausalLM"], model_type="mamba")
    assert "MambaForCausalLM" in refusal(*flags, "--load-format", "auto")  # before weights are looked for


def test_too_little_memory_is_one_line(tmp_path):
    flags = model_with(tmp_path / "model", num_hidden_layers=400, intermediate_size=2**24)
    assert "memory" in refusal(*flags, "--load-format", "auto")  # before weights are looked for


def test_an_executor_killed_while_loading_is_put_down_to_memory():
    server = Server("--model", MODEL)
    server.start()
    try:
        executor = wait_until(lambda: server.pids().get("executor"))
        processes = server.processes()
        os.kill(executor, signal.SIGKILL)
        assert server.process.wait(60) == 1
        assert "lack of memory" in server.log.splitlines()[-1]
        wait_until(lambda: not any(map(is_running, processes)))
    finally:
        server.stop()


def test_a_server_restarts_what_dies_leaves_nothing_when_killed_and_starts_again(tmp_path):
    flags = (*model_with(tmp_path / "first", **TINY), "--served-model-name", "tiny", "--api-key", "s3cret")
    with Server(*flags, data_dir=tmp_path / "data") as server:
        shown = [
            server.log,
            *(" ".join(p.cmdline()) for p in [*server.processes(), psutil.Process(server.process.pid)]),
        ]
        token = server.nats_url.removeprefix("nats://").partition("@")[0]
        assert not [text for text in shown if "s3cret" in text or token in text]

        for name in ("detokenizer", "broker"):
            old = server.pids()[name]
            os.kill(old, signal.SIGKILL)
            wait_until(lambda name=name, old=old: server.pids().get(name, old) != old)
            wait_until(lambda: server.http.get("/health").is_success)
            assert complete(server, Authorization="Bearer s3cret") == 3

        freeze(server.pids()["executor"])
        asyncio.run(on_bus(server, lambda bus: bus.send(job())))
        processes = server.processes()
        server.process.kill()
        wait_until(lambda: not any(map(is_running, processes)))

    other = model_with(tmp_path / "second", **TINY | {"num_hidden_layers": 2})
    line = refusal(*other, "--served-model-name", "tiny", data_dir=tmp_path / "data")
    assert "in its model configuration" in line
    assert "delete that folder" in line
    with Server(*flags, data_dir=tmp_path / "data") as server:
        assert complete(server, Authorization="Bearer s3cret") == 3
        processes = server.processes()
        body = {"prompt": "Hello", "max_tokens": 300, "ignore_eos": True, "stream": True}
        key = {"Authorization": "Bearer s3cret"}
        with server.http.stream("POST", "/v1/completions", json=body, headers=key) as reply:
            for process in processes:  # as systemd does by default
                process.terminate()
            server.process.send_signal(signal.SIGINT)
            ending = reply.read()[-1000:]
        assert b'"length"' in ending or b"shutting_down" in ending
        assert server.process.wait(60) == 0
        assert not any(map(is_running, processes))
        assert "Traceback" not in server.log


async def on_bus(server, act):
    bus = await Bus.connect(Settings(nats_url=server.nats_url, model="tiny"), "test")
    await act(bus)
    await bus.close()
