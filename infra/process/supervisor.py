"""Starts, watches and ends child processes, so that none outlives the supervisor, however it dies.

The children share a process group with a guard, a shell that kills the group when its pipe from the
supervisor closes. On Linux the kernel kills them too, in case the guard is gone. Being in another
group, they do not see the terminal's Ctrl-C, and the supervisor ends them in order.

A child may have a standby, which takes its place instead of a restart. See `standby`.
"""

import ctypes
import json
import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from tokenbus.infra.process.journal import JOURNAL_FD, new_journal, read_leases
from tokenbus.infra.process.lifecycle import RELOAD_EXIT_CODE, REPLACEMENT, REPORT_FD, Holdings, Kind
from tokenbus.infra.process.standby import CHANNEL_FD, NO_STANDBY, Channel, Memory

logger = logging.getLogger(__name__)

GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]
PR_SET_PDEATHSIG = 1
FIRST_BACKOFF = 0.1
MAX_BACKOFF = 5.0
HUNG_AFTER = 60.0
"""Seconds without a sign of life after which a child is replaced. A shorter freeze is left alone."""
HUNG_BESIDE_STANDBY = 10.0
"""The same, while a standby is ready to go on."""
STANDBY_DELAY, MAX_STANDBY_DELAY = 1.0, 300.0
"""Seconds before a standby is started. First answers and interrupted streams have the CPU meanwhile."""
FROZEN_AFTER = 2.0
"""Seconds after which a silent broker is replaced, if it uses no CPU time either. It has no replica."""
POLL = 0.05
_FROM_OUTSIDE = (0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT)
"""The exit codes of a process that someone has ended, and that has not failed."""


@dataclass(eq=False)
class Child:
    name: str
    command: list[str]
    env: dict[str, str] = field(repr=False)
    cwd: Path | None = None
    log: Path | None = None
    keep_fds: tuple[int, ...] = ()
    answers: Callable[[], bool] | None = None
    """Asks whether the child is alive, for a program that does not `report`."""
    obstacle: Callable[[bool], str | None] | None = None
    """Given whether the child is running, says why it must not, if so."""
    held: bool = False
    """Whether it is kept from running, by its `obstacle`."""
    standby: "Child | None" = None
    """The same command, which is run beside this child once that has shared its memory."""
    memory: Memory = field(default_factory=list)
    shares_memory: bool = False
    """Whether it needs a channel though it has no `standby`, as an executor's further ranks do."""
    ranks: list[psutil.Process] = field(default_factory=list)
    """Those that its process has started. They end with it, but a moment later."""
    process: subprocess.Popen[bytes] | None = None
    channel: Channel | None = None
    journal: int | None = None
    """The file in which its process notes its leases."""
    workers: list[tuple[str, str]] = field(default_factory=list)
    """As in `Holdings`."""
    ready: bool = False
    warm: bool = False
    """Whether its process has been a standby that was ready to go on."""
    failure: str = ""
    """Why a standby cannot start."""
    silent_for: float = 0.0
    still_for: float = 0.0
    """Seconds in which it has neither answered nor added to `cpu_time`. Kept only if it has `answers`."""
    cpu_time: float = 0.0
    backoff: float = FIRST_BACKOFF
    restart_at: float | None = None
    retired: bool = False

    @property
    def exit_code(self) -> int | None:
        return self.process.poll() if self.process else None

    @property
    def exit_reason(self) -> str:
        code = self.exit_code or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def release(self) -> None:
        """Close the files of its ended process."""
        if self.journal is not None:
            os.close(self.journal)
        if self.channel is not None:
            self.channel.end.close()
        self.journal, self.channel, self.workers, self.warm = None, None, [], False

    def holdings(self) -> Holdings:
        return Holdings(self.workers, {} if self.journal is None else read_leases(self.journal))


def interrupt_on_signals() -> None:
    """Have each signal that asks a program to end raise KeyboardInterrupt."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    sys.unraisablehook = _repeat_lost_interrupt


def _repeat_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised in a finalizer, or in the hooks that it runs when a child is forked."""
    if lost.exc_type is KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, POLL)
    else:
        sys.__unraisablehook__(lost)


def _cpu_time(pid: int) -> float:
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return time.monotonic()  # unknown, so never the same twice
    return times.user + times.system


def _has_ended(process: psutil.Process) -> bool:
    """A process is a zombie once its first thread has ended, but holds its devices until its last has."""
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or (process.status(), process.num_threads()) == (
            psutil.STATUS_ZOMBIE,
            1,
        )
    return True


class Report(NamedTuple):
    child: Child
    kind: Kind
    text: str


class Supervisor:
    """Use it on the main thread: Linux ties a child's life to the thread that started it."""

    def __init__(self, hung_after: float = HUNG_AFTER) -> None:
        self.on_exits: Callable[[list[Holdings]], None] | None = None
        """Hears of the children that have ended unasked. Set it before they start."""
        self.children: list[Child] = []
        self._hung_after = hung_after
        self._tended = time.monotonic()
        self._reports, self._report_fd = os.pipe()
        os.set_blocking(self._report_fd, False)
        self._partial, self._unread = b"", list[Report]()
        self._guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, env={}, process_group=0)
        self._die_with_parent = (
            partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGKILL))
            if sys.platform == "linux"
            else None
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.communicate()
        for child in (*self.children, *self._standbys()):
            if child.process is not None:
                child.process.wait()

    def start(self, child: Child) -> Child:
        """One that is given `memory` starts as a standby, which the caller promotes."""
        self._spawn(child, child.memory, is_standby=bool(child.memory))
        self.children.append(child)
        return child

    def reports(self) -> list[Report]:
        """What the children have said. Waits a moment for the first of it."""
        self._read_reports(0 if self._unread else POLL)
        reports, self._unread = self._unread, []
        return reports

    def holdings(self) -> list[Holdings]:
        """Of each child, as of now."""
        self._read_reports(0)
        return [child.holdings() for child in self.children]

    def _read_reports(self, timeout: float) -> None:
        if select.select([self._reports], [], [], timeout)[0]:
            self._partial += os.read(self._reports, 2**16)
        *lines, self._partial = self._partial.split(b"\n")
        by_pid = {one.process.pid: one for one in (*self.children, *self._standbys()) if one.process}
        reports = [Report(by_pid[pid], *rest) for pid, *rest in map(json.loads, lines) if pid in by_pid]
        for child, kind, text in reports:
            child.silent_for = 0.0
            child.ready |= kind == "ready"
            child.warm |= kind == "standby"
            if kind == "joined":
                worker, _, model = text.partition(" ")
                child.workers.append((worker, model))
            elif kind == "rank":
                with suppress(psutil.NoSuchProcess):
                    child.ranks.append(psutil.Process(int(text)))
        self._unread += reports

    def tend(self) -> None:
        """Restart what has died or hung. Call it in a loop: it takes a moment."""
        for child, kind, text in self.reports():
            if kind == "failed" and child not in self.children:
                child.failure = text
            elif kind == "failed":
                logger.error("the %s cannot start: %s", child.name, text)
            elif kind == "ready":
                logger.info("the %s is ready again", child.name)
            elif kind == "standby":
                logger.info("the %s is ready", child.name)
        now = time.monotonic()
        # A pause of the supervisor, or of the whole machine, is not held against the children.
        elapsed, self._tended = min(now - self._tended, 1.0), now
        exits = []
        for child in self.children:
            if child.retired or self._hold(child, now):
                continue
            if child.exit_code is None:
                self._kill_if_hung(child, elapsed)
                self._tend_standby(child, now)
            else:
                exits += [held] if any(held := child.holdings()) else []
                child.release()
                self._restart(child, now)
        if exits and self.on_exits:
            self.on_exits(exits)

    def reload(self, child: Child) -> None:
        """Start a child again that has ended with RELOAD_EXIT_CODE, before anyone calls `tend`."""
        child.release()
        self._restart(child, time.monotonic())

    def stop(self, children: Sequence[Child], timeout: float) -> None:
        """Ask children to end, and tend the others until they have. Those that do not are killed on exit."""
        for child in children:
            child.retired = True
            self._do_without_standby(child)
            if child.process is not None:
                child.process.terminate()
                child.process.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + timeout
        while any(child.exit_code is None for child in children) and time.monotonic() < deadline:
            self.tend()

    def _hold(self, child: Child, now: float) -> bool:
        """Keep a child down while it has an obstacle. It is killed, since a clean exit would write."""
        obstacle = child.obstacle(child.exit_code is None) if child.obstacle else None
        if obstacle and not child.held:
            assert child.process is not None
            child.process.kill()
            logger.error("%s, so the %s is paused. Requests go on once that is mended", obstacle, child.name)
        elif child.held and not obstacle:
            logger.warning("the %s can run again", child.name)
            child.restart_at = now
        child.held = obstacle is not None
        return child.held

    def _kill_if_hung(self, child: Child, elapsed: float) -> None:
        child.silent_for += elapsed
        assert child.process is not None
        if child.answers is not None:
            used = _cpu_time(child.process.pid)
            child.still_for = child.still_for + elapsed if used == child.cpu_time else 0.0
            child.cpu_time = used
            quiet = child.silent_for > self._hung_after / 4 or child.still_for > FROZEN_AFTER / 4
            if (quiet or not child.ready) and child.answers():
                child.ready, child.silent_for, child.still_for = True, 0.0, 0.0
        frozen = child.still_for > FROZEN_AFTER
        limit = min(self._hung_after, HUNG_BESIDE_STANDBY if child.standby and child.standby.warm else inf)
        # Loading has no time limit: a download may take hours.
        if (child.ready or child.warm) and (frozen or child.silent_for > limit):
            seconds = child.still_for if frozen else child.silent_for
            logger.error("the %s has been frozen or stuck for %.0f s", child.name, seconds)
            child.process.kill()
            child.silent_for = child.still_for = 0.0

    def _restart(self, child: Child, now: float) -> None:
        """Restart a child at once, or with a growing delay if it died while starting."""
        if not all(map(_has_ended, child.ranks)):
            return
        if child.restart_at is None and child.exit_code == RELOAD_EXIT_CODE:
            logger.info("the %s restarts, since other weights are in force", child.name)
            self._do_without_standby(child)
            child.restart_at = now
        elif child.restart_at is None:
            if not child.ready and child.exit_code not in _FROM_OUTSIDE:  # The memory may be to blame.
                self._do_without_standby(child)
            if child.standby and child.standby.process:
                self._promote(child, child.standby)
                return
            wait = 0.0 if child.ready else child.backoff
            child.backoff = min(max(2 * wait, FIRST_BACKOFF), MAX_BACKOFF)
            child.restart_at = now + wait
            logger.warning("the %s %s; restarting it in %.1f s", child.name, child.exit_reason, wait)
        if now >= child.restart_at:
            child.restart_at, child.ready = None, False
            try:
                self._spawn(child, child.memory)
            except OSError as error:
                logger.error("cannot restart the %s: %s", child.name, error)

    def _standbys(self) -> list[Child]:
        return [child.standby for child in self.children if child.standby]

    def _tend_standby(self, child: Child, now: float) -> None:
        if (standby := child.standby) is None or child.channel is None or not child.ready:
            return
        if not child.memory:
            child.memory = child.channel.receive_memory() if child.channel.has_message() else []
            standby.restart_at, standby.backoff = None, STANDBY_DELAY
        elif standby.process is None:
            standby.restart_at = standby.restart_at or now + standby.backoff
            if now >= standby.restart_at:
                standby.restart_at, standby.failure = None, ""
                with suppress(OSError):  # It is tried again.
                    self._spawn(standby, child.memory, is_standby=True)
        elif standby.exit_code in _FROM_OUTSIDE or (standby.warm and standby.exit_code is not None):
            # One that has been ready can start, and may only have lost a rank.
            standby.backoff = STANDBY_DELAY if standby.warm else min(2 * standby.backoff, MAX_STANDBY_DELAY)
            logger.warning("the %s %s; restarting it", standby.name, standby.exit_reason)
            standby.release()
            standby.process = None
        elif standby.exit_code is not None:
            logger.warning(NO_STANDBY, child.name, standby.failure or f"the last {standby.exit_reason}")
            self._do_without_standby(child)

    def _promote(self, child: Child, standby: Child) -> None:
        """The standby's process becomes the child's, whether or not it is ready."""
        assert standby.process is not None and standby.channel is not None
        standby.channel.promote()
        standby.process.send_signal(signal.SIGCONT)
        logger.warning("the %s %s; its standby takes over", child.name, child.exit_reason)
        child.process, child.channel, child.journal = standby.process, standby.channel, standby.journal
        child.ranks, child.ready, child.warm, child.silent_for = standby.ranks, False, standby.warm, 0.0
        standby.process, standby.channel, standby.journal, standby.warm = None, None, None, False
        standby.backoff = STANDBY_DELAY

    def _do_without_standby(self, child: Child) -> None:
        """Let go of the memory, so that it is free when the child ends and its successor loads the model."""
        if (standby := child.standby) and standby.process:
            standby.process.kill()
            standby.process.wait()
            standby.release()
            standby.process = None
        while child.memory:
            for file in child.memory.pop():
                os.close(file)

    def _spawn(self, child: Child, memory: Memory, *, is_standby: bool = False) -> None:
        child.ranks = []
        with ExitStack() as files:
            log = files.enter_context(child.log.open("ab")) if child.log else None
            fds = {REPORT_FD: self._report_fd}
            if self.on_exits and sys.platform == "linux":
                fds[JOURNAL_FD] = child.journal = new_journal()
            if child.standby or child.shares_memory or is_standby:
                child.channel, theirs = Channel.pair()
                fds[CHANNEL_FD] = files.enter_context(theirs.end).fileno()
                child.channel.send_memory(memory)
                if not is_standby:
                    child.channel.promote()
            env = child.env | {variable: str(fd) for variable, fd in fds.items()}
            if child.process or is_standby:
                env[REPLACEMENT] = "1"
            child.process = subprocess.Popen(
                child.command,
                env=env,
                cwd=child.cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(*fds.values(), *child.keep_fds),
                process_group=self._guard.pid,
                preexec_fn=self._die_with_parent,
            )
