"""Secrets that are given as flags, the worst way, and all that a process then shows."""

import socket
import subprocess
import sys

import psutil
import pytest

from tests.rig import TOKENBUS, environment
from tokenbus.infra.broker import free_port


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's variables")
@pytest.mark.parametrize(
    "words",
    [
        "serve --port PORT2 --api-key hush1 --admin_key=hush2 --nats-url nats://me:hush3@127.0.0.1:PORT",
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
    assert sum("hush" in value for name, value in kept.items() if "TOKENBUS" in name) == words.count("hush")
