"""A worker's side of supervision: it reports how it is doing, and drains on a signal.

Reports go to the supervisor and to the worker's own probe, and never block.

The first SIGTERM or SIGINT drains a worker. A second ends it at once, unless it is supervised: a signal to
all of a server's processes reaches such a worker twice, as the supervisor passes its own on. A supervisor in
a hurry uses SIGKILL.
"""

import asyncio
import json
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

SIGNALS = (signal.SIGTERM, signal.SIGINT)
REPORT_FD = "TOKENBUS_INTERNAL_REPORT_FD"
REPLACEMENT = "TOKENBUS_INTERNAL_REPLACEMENT"
"""Is set for a process that takes another's place: a restart or a standby."""
RELOAD_EXIT_CODE = 75
"""Of an executor that must be started again, since other weights are in force."""

Kind = Literal[
    "progress",
    "joined",
    "rank",
    "standby",
    "ready",
    "alive",
    "draining",
    "failed",
    "connected",
    "disconnected",
]

listeners: list[Callable[[Kind], None]] = []
"""Callbacks in this process, such as its probe's, that hear each report too."""


class Holdings(NamedTuple):
    """What a supervised process has on the bus."""

    workers: list[tuple[str, str]]
    """Each name that it had on the bus, with that name's model. A gateway may serve several."""
    leases: dict[str, float]
    """Each lease's subject, and when it was last renewed, by `time.monotonic`. -inf if it has ended."""


def notify_listeners(kind: Kind) -> None:
    for listener in listeners:
        listener(kind)


def report(kind: Kind, text: str = "") -> bool:
    """Tell the supervisor of this process. False if there is none."""
    notify_listeners(kind)
    if REPORT_FD not in os.environ:
        return False
    # All children share one pipe, so a line must be short enough to be written whole.
    line = json.dumps([os.getpid(), kind, text[:1000]], ensure_ascii=False) + "\n"
    with suppress(OSError):
        os.write(int(os.environ[REPORT_FD]), line.encode(errors="replace"))
    return True


def drain_on_signal(drain: Callable[[], None]) -> None:
    """Have the first signal call `drain`. Call this on the main thread's event loop."""

    def begin() -> None:
        announce_drain()
        drain()

    for number in SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, begin)


def announce_drain() -> None:
    """Report the drain, and decide what a second signal does. The first signal's handler calls this."""
    supervised = report("draining")
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN if supervised else signal.SIG_DFL)
