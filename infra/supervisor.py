"""Starts, watches and ends child processes, so that none outlives the supervisor, however it dies.

The children share a process group with a guard, a shell that kills the group when its pipe from the
supervisor closes. On Linux the kernel kills them too, in case the guard is gone. Being in another
group, they do not see the terminal's Ctrl-C, and the supervisor ends them in order.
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
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Self

logger = logging.getLogger(__name__)

REPORT_FD = "TOKENBUS_INTERNAL_REPORT_FD"
GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]
PR_SET_PDEATHSIG = 1
FIRST_BACKOFF = 0.1
MAX_BACKOFF = 5.0
STABLE_AFTER = 10.0


class Report(NamedTuple):
    child: str
    kind: Literal["progress", "ready", "failed"]
    text: str = ""


def report(news: Report) -> bool:
    """Tell the supervisor of this process. False if there is none."""
    if REPORT_FD not in os.environ:
        return False
    # All children share one pipe, so a line must be short enough to be written whole.
    line = json.dumps(news._replace(text=news.text[:1000]), ensure_ascii=False) + "\n"
    with suppress(OSError):
        os.write(int(os.environ[REPORT_FD]), line.encode(errors="replace"))
    return True


@dataclass
class Child:
    name: str
    command: list[str]
    env: dict[str, str] = field(repr=False)
    cwd: Path | None = None
    log: Path | None = None
    keep_fds: tuple[int, ...] = ()
    process: subprocess.Popen[bytes] | None = None
    started: float = 0.0
    backoff: float = FIRST_BACKOFF
    restart_at: float | None = None

    @property
    def exit_code(self) -> int | None:
        return self.process.poll() if self.process else None

    @property
    def fate(self) -> str:
        code = self.exit_code or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


class Supervisor:
    """Use it on the main thread: Linux ties a child's life to the thread that started it."""

    def __init__(self) -> None:
        self.children: list[Child] = []
        self._reports, self._report_fd = os.pipe()
        self._partial = b""
        self._guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, process_group=0)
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
        for child in self.children:
            if child.process is not None:
                child.process.wait()

    def start(self, child: Child) -> Child:
        self._spawn(child)
        self.children.append(child)
        return child

    def reports(self, patience: float) -> list[Report]:
        """What the children have said. Waits up to `patience` seconds for the first of it."""
        if select.select([self._reports], [], [], patience)[0]:
            self._partial += os.read(self._reports, 2**16)
        *lines, self._partial = self._partial.split(b"\n")
        return [Report(*json.loads(line)) for line in lines]

    def restart_dead(self) -> None:
        """Call it often. A child that keeps dying waits longer each time."""
        now = time.monotonic()
        for child in self.children:
            if child.restart_at is None and child.exit_code is not None:
                if now - child.started > STABLE_AFTER:
                    child.backoff = FIRST_BACKOFF
                logger.warning("the %s %s; restarting it in %.1f s", child.name, child.fate, child.backoff)
                child.restart_at = now + child.backoff
                child.backoff = min(2 * child.backoff, MAX_BACKOFF)
            if child.restart_at is not None and now >= child.restart_at:
                child.restart_at = None
                try:
                    self._spawn(child)
                except OSError as error:
                    child.started = now
                    logger.error("cannot restart the %s: %s", child.name, error)

    def stop(self, children: Iterable[Child], patience: float) -> None:
        """Ask children to end, and wait for them. Those that do not are killed on exit."""
        processes = [child.process for child in children if child.process is not None]
        for process in processes:
            process.terminate()
            process.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + patience
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())

    def _spawn(self, child: Child) -> None:
        with ExitStack() as files:
            log = files.enter_context(child.log.open("ab")) if child.log else None
            child.process = subprocess.Popen(
                child.command,
                env=child.env | {REPORT_FD: str(self._report_fd)},
                cwd=child.cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(self._report_fd, *child.keep_fds),
                process_group=self._guard.pid,
                preexec_fn=self._die_with_parent,
            )
        child.started = time.monotonic()
