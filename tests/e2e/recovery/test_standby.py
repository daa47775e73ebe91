"""Kills of a server's only executor, and of one that was started on its own."""

import os
import signal
import subprocess

import httpx
import psutil
import pytest

from benchmarks.chaos.faults import toy_server
from tests.e2e.recovery.harness import check_undisturbed_by, served_again
from tests.support.servers import (
    PLAIN_HTTP,
    TOKENBUS,
    environment,
    is_running,
    listens,
    wait_until,
)
from tokenbus.infra.process.broker import free_port

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def server():
    with toy_server("--standby") as server:
        yield server
        print(server.log)


def child_with(word, parent):
    """The pid of the child that has this word in its command line, if any."""
    for child in psutil.Process(parent.pid).children():
        if is_running(child) and word in " ".join(child.cmdline()):
            return child.pid
    return None


async def test_streams_outlive_one_executor_after_another_and_a_standby_is_no_worker(server):
    async def kill_two(client):
        os.kill(server.pids()["executor"], signal.SIGKILL)
        await served_again(client)
        assert server.pids()["executor"] == standby
        os.kill(standby, signal.SIGKILL)  # with little time to prepare the next
        await served_again(client)

    standby = wait_until(lambda: child_with("standby (warm)", server.process), 120)
    assert server.metrics(stage="executor")["workers_ready"] == 1
    await check_undisturbed_by(kill_two, server.url)
    assert server.log.count("was killed by signal 9") == 2
    assert "no standby" not in server.log


def test_an_executor_on_its_own_has_a_standby_which_takes_over_its_probe(server):
    port, flags = free_port(), server.command[server.command.index("--data-dir") :]
    command = [*TOKENBUS, "stage", "executor", *flags, "--probe-port", str(port)]

    def is_ready():
        return listens(port) and httpx.get(f"http://127.0.0.1:{port}/ready", **PLAIN_HTTP).is_success

    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as stage:
        try:
            standby = wait_until(lambda: child_with("standby (warm)", stage), 120)
            assert is_ready()
            os.kill(child_with("stage executor", stage), signal.SIGKILL)
            wait_until(lambda: child_with("stage executor", stage) == standby and is_ready())
            family = psutil.Process(stage.pid).children()
        finally:
            stage.terminate()
        assert "The executor is ready." in stage.stdout.read()
    assert stage.returncode == 0
    assert not any(map(is_running, family))
