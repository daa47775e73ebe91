import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.servers import is_running, wait_until
from tokenbus.infra.process import supervisor as supervision
from tokenbus.infra.process.lifecycle import REPLACEMENT
from tokenbus.infra.process.supervisor import FIRST_BACKOFF, Child, Supervisor

PARENT = """
import sys
from tokenbus.infra.process import supervisor as supervision
from tokenbus.infra.process.supervisor import Child, Supervisor
supervisor = Supervisor()
supervisor.start(Child("shell", ["/bin/sh", "-c", "sleep 600 & echo started; wait"], {}))
sys.stdin.read()
"""
INTERRUPTED_IN_A_FORK = """
import os, signal, sys
from tokenbus.infra.process.supervisor import Child, Supervisor, interrupt_on_signals
interrupt_on_signals()
os.register_at_fork(after_in_parent=lambda: signal.raise_signal(int(sys.argv[1])))
try:
    with Supervisor() as supervisor:
        supervisor.start(Child("sleeper", ["/bin/sh", "-c", "sleep 600"], {}))
        while True:
            supervisor.tend()
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_comes_while_a_child_is_forked_is_not_lost(number):
    command = [sys.executable, "-c", INTERRUPTED_IN_A_FORK, str(number.value)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")


def test_even_grandchildren_end_when_the_supervisor_is_killed():
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"started\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 3  # the guard, the shell and its sleep
    wait_until(lambda: not any(map(is_running, family)))


def test_a_child_that_keeps_dying_waits_longer_each_time_and_knows_that_it_is_a_replacement(tmp_path):
    log = tmp_path / "log"
    with Supervisor() as supervisor:
        child = supervisor.start(Child("echo", ["/bin/sh", "-c", f"echo ${REPLACEMENT}"], {}, log=log))
        wait_until(lambda: supervisor.tend() or log.read_text() == "\n1\n1\n")
    assert child.backoff >= 4 * FIRST_BACKOFF


WORKER = """
import time
from tokenbus.infra.process import supervisor as supervision
from tokenbus.infra.process.lifecycle import report
report("ready")
while report("alive"):
    time.sleep(0.05)
"""


def tend_until(supervisor, condition):
    wait_until(lambda: supervisor.tend() or condition())


def test_a_child_that_had_started_is_restarted_at_once_and_a_hung_one_is_replaced(caplog):
    with Supervisor(hung_after=1.0) as supervisor:
        child = supervisor.start(Child("worker", [sys.executable, "-c", WORKER], dict(os.environ)))
        for fault in (signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP):
            tend_until(supervisor, lambda: child.ready)
            old = child.process
            old.send_signal(fault)
            tend_until(supervisor, lambda old=old: child.process is not old)
            assert old.returncode == -signal.SIGKILL
    assert caplog.text.count("restarting it in 0.0 s") == 3


def test_a_broker_that_does_not_answer_is_replaced_soon_only_if_it_does_no_work(monkeypatch):
    monkeypatch.setattr(supervision, "FROZEN_AFTER", 0.5)
    with Supervisor(hung_after=600) as supervisor:
        idle, busy, frozen = (
            supervisor.start(Child("broker", ["/bin/sh", "-c", script], {}, answers=answers, ready=True))
            for script, answers in (
                ("exec sleep 600", lambda: True),
                ("while :; do :; done", lambda: False),
                ("kill -s STOP $$", lambda: False),
            )
        )
        processes = [child.process for child in (idle, busy, frozen)]
        tend_until(supervisor, lambda: frozen.process is not processes[2] and busy.silent_for > 1)
        assert [process.poll() for process in processes] == [None, None, -signal.SIGKILL]
