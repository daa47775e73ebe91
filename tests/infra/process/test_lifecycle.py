"""How one process meets repeated signals, and the loss of its broker."""

import os
import signal
import subprocess
import sys

import httpx
import pytest

from tests.support.servers import PLAIN_HTTP, TOKENBUS, Broker, environment, wait_until
from tokenbus.infra.process.broker import URL_FILE, free_port
from tokenbus.infra.process.lifecycle import REPORT_FD

DRAINER = """
import asyncio, os, signal, uvloop
from tokenbus.infra.process.lifecycle import drain_on_signal
async def main():
    draining = asyncio.Event()
    drain_on_signal(draining.set)
    os.kill(os.getpid(), signal.SIGTERM)
    await draining.wait()
    os.kill(os.getpid(), signal.SIGTERM)
uvloop.run(main())
"""


@pytest.mark.parametrize(("supervision", "code"), [({REPORT_FD: "1"}, 0), ({}, -signal.SIGTERM)])
def test_a_second_signal_cuts_a_drain_only_without_a_supervisor(supervision, code):
    done = subprocess.run([sys.executable, "-c", DRAINER], env=os.environ | supervision, timeout=60)
    assert done.returncode == code


def test_a_worker_is_not_ready_without_its_broker_and_exits_when_that_is_replaced(tmp_path):
    def probe(path):
        try:
            return httpx.get(f"http://127.0.0.1:{port}{path}", **PLAIN_HTTP).status_code
        except httpx.TransportError:
            return None

    port = free_port()
    command = [*TOKENBUS, "stage", "detokenizer", "--data-dir", tmp_path, "--probe-port", str(port)]
    with Broker() as broker:
        (tmp_path / URL_FILE).write_text(broker.url)
        with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as worker:
            try:
                wait_until(lambda: probe("/ready") == 200)
                broker.process.kill()
                wait_until(lambda: probe("/ready") == 503)
                assert probe("/live") == 200
                (tmp_path / URL_FILE).write_text(broker.url.replace("//", "//another@"))
                assert worker.wait(30) == 1
                assert "has started a new broker" in worker.stderr.read().splitlines()[-1]
            finally:
                worker.kill()
