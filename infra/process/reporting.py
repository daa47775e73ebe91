"""How a process tells its supervisor, and its own probe, how it is doing. It never waits for either."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

REPORT_FD = "TOKENBUS_INTERNAL_REPORT_FD"

Kind = Literal["progress", "ready", "alive", "draining", "failed", "connected", "disconnected"]

witnesses: list[Callable[[Kind], None]] = []
"""Whoever else, within this process, hears what it reports."""


def tell_witnesses(kind: Kind) -> None:
    for witness in witnesses:
        witness(kind)


def report(kind: Kind, text: str = "") -> bool:
    """Tell the supervisor of this process. False if there is none."""
    tell_witnesses(kind)
    if REPORT_FD not in os.environ:
        return False
    # All children share one pipe, so a line must be short enough to be written whole.
    line = json.dumps([os.getpid(), kind, text[:1000]], ensure_ascii=False) + "\n"
    with suppress(OSError):
        os.write(int(os.environ[REPORT_FD]), line.encode(errors="replace"))
    return True
