"""The request log: a line of JSON for each request, written by a thread of its own.

Nothing in an entry is taken from a prompt or an output, apart from `prompts` and the error's `message`. A
slow or broken destination costs lines, and never delays a reply. Gateways that share a destination take
turns, so their lines do not mix.
"""

import fcntl
import json
import logging
import os
import sys
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, to_builtins

from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.base import Failure
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import images_of
from tokenbus.schemas.timeline import Timeline

MAX_NAME = 256
"""The longest text that is logged of what a caller chooses: a path, a field, an `x-request-id`."""

_CONTENT = ("text", "token_ids", "messages", "inputs", "query", "document")

logger = logging.getLogger(__name__)

MAX_WAITING_BYTES = 16 * 2**20
GATHER_SECONDS = 0.05
"""Lines gather for this long, so that the event loop yields to the writer seldom, and not for each line."""
WARNING_INTERVAL = 60.0


class RequestLogEntry(Struct, kw_only=True, omit_defaults=True):
    """One line of the log. The request's trace is drawn from it too."""

    id: str
    request_id: str | None = None
    """The caller's `x-request-id`."""
    trace_id: str | None = None
    tenant: str | None = None
    model: str | None = None
    adapter: str | None = None
    path: str
    outcome: str
    error: dict[str, Any] | None = None
    finish_reasons: dict[str, int] = {}
    reasoning_ends: dict[str, int] = {}
    choices: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    seed: str | None = None
    """The seed is text, since many readers of JSON round a number of 63 bits."""
    priority: int = 0
    lifetime: str = "plain"
    executors: list[str] = []
    preemptions: int = 0
    adopted: bool = False
    """The gateway that submitted the request was gone when the request ended."""
    received_time: float
    response_sent_to_client_time: float | None = None
    finished_time: float
    queue_time: float | None = None
    time_to_first_token: float | None = None
    e2e_latency: float
    stages: dict[str, float] = {}
    prompts: list[Any] | None = None


def new_entry(response_id: str, path: str, outcome: str, timeline: Timeline) -> RequestLogEntry:
    assert timeline.finished_time is not None
    return RequestLogEntry(
        id=response_id,
        path=path[:MAX_NAME],
        outcome=outcome,
        received_time=round(timeline.received_time, 6),
        response_sent_to_client_time=_rounded(timeline.response_sent_to_client_time),
        finished_time=round(timeline.finished_time, 6),
        queue_time=_rounded(timeline.queue_time),
        time_to_first_token=_rounded(timeline.time_to_first_token),
        e2e_latency=round(timeline.finished_time - timeline.received_time, 6),
        stages={stage.value: round(seconds, 6) for stage, seconds in timeline.durations().items()},
    )


def add_work(entry: RequestLogEntry, record: RequestRecord, state: ReqState) -> None:
    """Add what a request that reached the bus asked for, and what it got."""
    entry.seed, entry.priority, entry.lifetime = str(record.seed), record.priority, record.lifetime
    entry.adapter = record.options.adapter.name if record.options.adapter else None
    entry.tenant = record.tenant or None
    entry.choices, entry.adopted = len(state.samples), state.reads_back
    if state.verdict is None or state.refused:
        return
    usage = state.usage(state.samples)
    entry.prompt_tokens, entry.cached_tokens = usage.prompt_tokens, usage.cached_tokens
    entry.completion_tokens, entry.reasoning_tokens = usage.completion_tokens, usage.reasoning_tokens
    entry.finish_reasons = dict(Counter(map(state.finish_reason_of, state.samples)))
    ends = (sample.finish.reasoning_end for sample in state.samples if sample.finish)
    entry.reasoning_ends = dict(Counter(filter(None, ends)))
    stats = [sample.stats for sample in state.samples if sample.stats]
    entry.executors = sorted(
        {*(one.executor for one in stats), *(one.transfer.executor for one in stats if one.transfer)}
    )
    entry.preemptions = sum(one.preemptions for one in stats)


def error_of(failure: Failure, message_room: int) -> dict[str, Any]:
    """An error's message may quote the prompt, so it is logged only if prompts are."""
    fields = {
        "status": failure.status,
        "code": failure.code,
        "param": failure.param and failure.param[:MAX_NAME],
        "message": failure.message[:message_room],
    }
    return {name: value for name, value in fields.items() if value}


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)


class Excerpt:
    """The beginning of a request's prompts, as plain values. The cost depends on `room` alone."""

    def __init__(self, room: int) -> None:
        """`room` is in characters, keys included. A token id or any other value takes one."""
        self._room = room

    def of(self, value: Any) -> Any:
        if isinstance(value, str):
            kept = value[: max(self._room, 0)]
            self._room -= len(kept) or 1
            return kept
        if isinstance(value, Struct):
            images = {"images": self.of([one.name for one in files])} if (files := images_of(value)) else {}
            return images | {name: self.of(getattr(value, name)) for name in _CONTENT if hasattr(value, name)}
        if isinstance(value, dict) and value:
            entries = {}
            for key, entry in value.items():
                if self._room <= len(key):
                    self._room = 0
                    break
                self._room -= len(key)
                entries[key] = self.of(entry)
            return entries
        if isinstance(value, list) and value:
            items = []
            for item in value:
                if self._room <= 0:
                    break
                items.append(self.of(item))
            return items
        self._room -= 1
        return None if isinstance(value, bytes) else value


class RequestLog:
    def __init__(self, path: Path | None) -> None:
        """Without a path, the log goes to standard output. Raises StartupError."""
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

    def write(self, entry: RequestLogEntry) -> None:
        # Escaped to ASCII, since the log may be a terminal and part of a line is the caller's.
        line = json.dumps(to_builtins(entry), separators=(",", ":")).encode() + b"\n"
        if self._bytes_in - self._bytes_out + len(line) > MAX_WAITING_BYTES:
            self._refused += 1
        else:
            self._bytes_in += len(line)
            self._lines.append(line)
        self._wanted.set()

    def close(self, timeout: float) -> None:
        self._closing = True
        self._wanted.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        reported, next_warning, problem = 0, 0.0, "it is read too slowly"
        while self._lines or not self._closing:
            self._wanted.wait(WARNING_INTERVAL)
            time.sleep(0 if self._closing else GATHER_SECONDS)
            self._wanted.clear()
            if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                try:
                    self._append(b"".join(lines))
                except OSError as error:
                    self._failed, problem = self._failed + len(lines), str(error.strerror)
                self._bytes_out += sum(map(len, lines))
            lost = self._refused + self._failed
            if lost > reported and (time.monotonic() > next_warning or self._closing):
                logger.warning("the request log has lost %d lines: %s", lost - reported, problem)
                reported, next_warning = lost, time.monotonic() + WARNING_INTERVAL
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
