import subprocess
import sys

import psutil

from tests.rig import is_running, wait_until
from tokenbus.infra.supervisor import FIRST_BACKOFF, Child, Supervisor

PARENT = """
import sys
from tokenbus.infra.supervisor import Child, Supervisor
supervisor = Supervisor()
supervisor.start(Child("shell", ["/bin/sh", "-c", "sleep 600 & echo started; wait"], {}))
sys.stdin.read()
"""


def test_even_grandchildren_end_when_the_supervisor_is_killed():
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"started\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 3  # the guard, the shell and its sleep
    wait_until(lambda: not any(map(is_running, family)))


def test_a_child_that_keeps_dying_waits_longer_each_time(tmp_path):
    log = tmp_path / "log"
    with Supervisor() as supervisor:
        child = supervisor.start(Child("echo", ["/bin/sh", "-c", "echo"], {}, log=log))
        wait_until(lambda: supervisor.tend() or log.read_text() == "\n" * 3)
    assert child.backoff >= 4 * FIRST_BACKOFF
