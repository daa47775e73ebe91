"""The request log: a line of JSON for each request, written by a thread of its own.

A slow or broken destination costs lines, and never delays a reply. Gateways that share one take turns,
so their lines do not mix.
"""

import fcntl
import json
import logging
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from msgspec import to_builtins

from tokenbus.gateway.evidence.account import Account
from tokenbus.infra.errors import StartupError

logger = logging.getLogger(__name__)

MAX_WAITING_BYTES = 16 * 2**20
GATHER_SECONDS = 0.05
"""So that a busy gateway's loop gives way to this thread a few times a second, and not for each line."""
COMPLAIN_EVERY = 60.0


class RequestLog:
    def __init__(self, path: Path | None) -> None:
        """Without a path, it goes to standard output. Raises StartupError."""
        self._path = path
        try:
            self._fd = os.dup(sys.stdout.fileno()) if path is None else _open(path)
        except OSError as error:
            raise StartupError(f"Cannot write to --request-log {path}: {error.strerror}.") from None
        self._lines: deque[bytes] = deque()
        self._wanted = threading.Event()
        self._closing = self._torn = False
        # Each of these has one writer, so neither thread waits for the other.
        self._bytes_in = self._bytes_out = self._refused = self._failed = 0
        self._thread = threading.Thread(target=self._run, name="request log", daemon=True)
        self._thread.start()

    def write(self, account: Account) -> None:
        # Escaped to ASCII, since the log may be a terminal and part of a line is the caller's.
        line = json.dumps(to_builtins(account), separators=(",", ":")).encode() + b"\n"
        if self._bytes_in - self._bytes_out + len(line) > MAX_WAITING_BYTES:
            self._refused += 1
        else:
            self._bytes_in += len(line)
            self._lines.append(line)
        self._wanted.set()

    def close(self, patience: float) -> None:
        self._closing = True
        self._wanted.set()
        self._thread.join(patience)

    def _run(self) -> None:
        reported, next_complaint, problem = 0, 0.0, "it is read too slowly"
        while self._lines or not self._closing:
            self._wanted.wait(COMPLAIN_EVERY)
            time.sleep(0 if self._closing else GATHER_SECONDS)
            self._wanted.clear()
            if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                try:
                    self._append(b"".join(lines))
                except OSError as error:
                    self._failed, problem = self._failed + len(lines), str(error.strerror)
                self._bytes_out += sum(map(len, lines))
            lost = self._refused + self._failed
            if lost > reported and (time.monotonic() > next_complaint or self._closing):
                logger.warning("the request log has lost %d lines: %s", lost - reported, problem)
                reported, next_complaint = lost, time.monotonic() + COMPLAIN_EVERY
            if self._closing:
                self._wanted.set()
        os.close(self._fd)

    def _append(self, lines: bytes) -> None:
        self._follow_rotation()
        rest = memoryview(b"\n" + lines if self._torn else lines)
        # A pipe keeps only short writes whole. This lock, unlike flock's, is not shared with a child.
        with suppress(OSError):
            fcntl.lockf(self._fd, fcntl.LOCK_EX)
        try:
            while rest:
                rest = rest[os.write(self._fd, rest) :]
                self._torn = bool(rest)
        finally:
            with suppress(OSError):
                fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _follow_rotation(self) -> None:
        if self._path is None:
            return
        with suppress(FileNotFoundError):
            if os.path.samestat(self._path.stat(), os.fstat(self._fd)):
                return
        moved, self._fd = self._fd, _open(self._path)
        os.close(moved)


def _open(path: Path) -> int:
    """A named pipe that nobody reads is an error, and not a wait."""
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
    os.set_blocking(fd, True)
    return fd
