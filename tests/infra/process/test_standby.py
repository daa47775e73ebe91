"""A supervisor, and a stand-in executor whose memory is a file with the pid of the process that made it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.servers import freeze, wait_until
from tokenbus.infra.process import supervisor as supervision
from tokenbus.infra.process.supervisor import Child, Supervisor

EXECUTOR = """
import fcntl, os, pathlib, signal, sys, time
from tokenbus.infra.process.lifecycle import report
from tokenbus.infra.process.standby import Channel, stand_by

folder, channel = pathlib.Path(sys.argv[1]), Channel.inherited()

def fail_if(name):
    if (folder / name).exists():
        (folder / name).unlink()
        report("failed", name)
        os._exit(1)

def prepare():
    (folder / "niceness").write_text(str(os.nice(0)))
    fail_if("cannot map")
    while (folder / "slow").exists():
        time.sleep(0.01)

if memory := channel.receive_memory():
    stand_by(channel, prepare, lambda: None)
    fail_if("bad memory")
else:
    memory = [[os.memfd_create("stand-in")]]
    os.write(memory[0][0], b"%d" % os.getpid())
    if not (folder / "no room").exists():
        channel.send_memory(memory)
signal.signal(signal.SIGUSR1, lambda *_: channel.end.close())
fcntl.flock(lock := open(folder / "lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)  # Two would crash.
(folder / "maker").write_bytes(os.pread(memory[0][0], 16, 0))
if (folder / "rank").exists():
    report("rank", (folder / "rank").read_text())
report("ready")
while report("alive"):
    time.sleep(0.02)
"""


class Pair:
    def __init__(self, supervisor, folder):
        command = [sys.executable, "-c", EXECUTOR, str(folder), "stage", "executor"]
        self.supervisor, self.folder = supervisor, folder
        self.standby = Child("standby", command, dict(os.environ))
        self.child = supervisor.start(Child("executor", command, dict(os.environ), standby=self.standby))
        self.until(lambda: self.child.ready)
        self.first = self.child.process.pid

    def until(self, condition):
        wait_until(lambda: self.supervisor.tend() or condition())

    def warm(self):
        self.until(lambda: self.standby.warm)
        return self.standby.process.pid

    def strike(self, number=signal.SIGKILL):
        """The pids of the next executor, and of the one that made its memory."""
        (old := self.child.process).send_signal(number)
        self.until(lambda: self.child.process is not old and self.child.ready)
        return self.child.process.pid, int((self.folder / "maker").read_text())


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setattr(supervision, "STANDBY_DELAY", 0.01)
    with Supervisor(hung_after=600) as supervisor:
        yield Pair(supervisor, tmp_path)


def title_of(pid):
    return " ".join(psutil.Process(pid).cmdline()[-2:])


def test_a_standby_goes_on_with_the_first_one_s_memory_and_no_file_is_left_open(pair):
    open_files = []
    for _ in range(3):
        standby = pair.warm()
        open_files.append(psutil.Process().num_fds())
        assert title_of(standby) == "standby (warm)"
        assert int((pair.folder / "niceness").read_text()) == min(os.nice(0) + 10, 19)
        assert Path(f"/proc/{standby}/oom_score_adj").read_text() == "1000\n"
        assert pair.strike() == (standby, pair.first)
        assert (title_of(standby), psutil.Process(standby).nice()) == ("stage executor", os.nice(0))
        assert (
            Path(f"/proc/{standby}/oom_score_adj").read_text() == Path("/proc/self/oom_score_adj").read_text()
        )
    assert open_files[-1] <= open_files[0]


def test_a_standby_that_is_not_ready_is_promoted_all_the_same(pair):
    (slow := pair.folder / "slow").touch()
    pair.until(lambda: pair.standby.process and "(cold)" in title_of(pair.standby.process.pid))
    standby = pair.standby.process.pid
    pair.child.process.kill()
    pair.until(lambda: title_of(standby) == "stage executor")
    assert not pair.child.ready
    slow.unlink()
    pair.until(lambda: pair.child.ready)
    assert pair.child.process.pid == standby


def test_an_executor_that_shared_nothing_may_close_its_files_well_before_it_has_ended(tmp_path):
    """A killed one does so on a GPU, whose driver takes seconds to let go."""
    (tmp_path / "no room").touch()
    with Supervisor(hung_after=600) as supervisor:
        pair = Pair(supervisor, tmp_path)
        pair.child.process.send_signal(signal.SIGUSR1)
        assert pair.child.channel.has_message(30)
        supervisor.tend()
        successor, maker = pair.strike()
        assert successor == maker != pair.first


def test_the_memory_outlives_a_standby_and_both_at_once(pair):
    os.kill(killed := pair.warm(), signal.SIGKILL)
    pair.until(lambda: pair.standby.process and pair.standby.process.pid != killed)
    os.kill(pair.warm(), signal.SIGKILL)
    assert pair.strike()[1] == pair.first


def test_a_frozen_executor_is_dead_before_its_standby_runs_even_if_that_was_frozen_too(pair, monkeypatch):
    freeze(standby := pair.warm())
    freeze(pair.first)
    monkeypatch.setattr(supervision, "HUNG_BESIDE_STANDBY", 0.2)
    assert pair.strike(signal.SIGSTOP) == (standby, pair.first)
    assert not psutil.pid_exists(pair.first)


def test_a_standby_waits_until_the_executors_other_ranks_have_ended(pair):
    with subprocess.Popen(["sleep", "600"]) as rank:
        (pair.folder / "rank").write_text(str(rank.pid))
        pair.strike()
        standby = pair.warm()
        pair.child.process.kill()
        pair.child.process.wait()
        for _ in range(3):
            pair.supervisor.tend()
        has_waited = pair.standby.warm
        rank.kill()
        pair.until(lambda: pair.child.process.pid == standby)
    assert has_waited


def test_a_standby_that_fails_leaves_restarts_and_says_so_once(pair, caplog):
    (pair.folder / "cannot map").touch()
    pair.until(lambda: "no standby" in caplog.text)
    [line] = caplog.messages
    assert line.startswith("The executor has no standby, and will be restarted if it dies: ")
    assert (pair.child.process.pid, pair.child.memory) == (pair.first, [])
    successor, maker = pair.strike()
    assert successor == maker


def test_memory_on_which_a_promoted_standby_fails_is_loaded_anew(pair):
    standby = pair.warm()
    (pair.folder / "bad memory").touch()
    successor, maker = pair.strike()
    assert successor == maker != standby
    assert pair.warm() == pair.strike()[0]
