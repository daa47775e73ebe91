import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.support.servers import PLAIN_HTTP, wait_until
from tokenbus.infra.process import probe as probing
from tokenbus.infra.process.broker import free_port
from tokenbus.infra.settings import Settings

BUSY = """
import sys
from tokenbus.infra.process.probe import Probe
from tokenbus.infra.settings import Settings
Probe(Settings(), int(sys.argv[1]))
print(sorted({"starlette", "uvicorn", "httpx", "nats"} & sys.modules.keys()), flush=True)
while True:
    pass
"""


@pytest.fixture
def probe():
    with probing.Probe(Settings(), 0) as started:
        yield started
        started.shutdown()


def ask(address, path, method="GET"):
    reply = httpx.request(method, "http://{}:{}".format(*address) + path, **PLAIN_HTTP | {"timeout": 2})
    return reply.status_code, reply.text


def test_the_answers_follow_the_life_cycle(probe, monkeypatch):
    def after(*kinds):
        for kind in kinds:
            probe.on_report(kind)
        return ask(address, "/live")[0], *ask(address, "/ready?verbose")

    address = probe.socket.getsockname()
    assert after("progress") == (200, 503, "starting\n")
    assert after("ready") == (200, 200, "ready\n")
    assert (ask(address, "/ready", "HEAD"), ask(address, "/health")[0]) == ((200, ""), 404)
    assert after("disconnected") == (200, 503, "no broker\n")
    monkeypatch.setattr(probing, "STUCK_AFTER", 0)
    assert after("connected") == (503, 503, "stuck\n")
    assert after("draining") == (200, 503, "draining\n")


def test_clients_that_send_a_byte_at_a_time_do_not_keep_it_from_answering(probe):
    address = probe.socket.getsockname()
    with ExitStack() as stack:
        slow = [stack.enter_context(socket.create_connection(address)) for _ in range(20)]
        for byte in b"GET /":
            for client in slow:
                client.send(bytes([byte]))
            assert ask(address, "/live")[0] == 200
            time.sleep(0.3)


def test_a_request_that_never_ends_is_cut_off_quietly(probe, monkeypatch, capfd):
    def is_cut():
        with suppress(ConnectionError):
            client.send(b"a")
            return False
        return True

    monkeypatch.setattr(probing, "CONNECTION_TIMEOUT", 0.2)
    with socket.create_connection(probe.socket.getsockname()) as client:
        wait_until(is_cut)
    assert capfd.readouterr().err == ""


def test_it_imports_little_and_answers_while_the_main_thread_is_busy():
    port = free_port()
    with subprocess.Popen([sys.executable, "-c", BUSY, str(port)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"[]\n"
            assert ask(("127.0.0.1", port), "/live") == (200, "starting\n")
        finally:
            process.kill()
