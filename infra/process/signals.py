"""SIGTERM and SIGINT: the first drains a worker, and a second ends it at once, unless it is supervised.

A signal to all of a server's processes reaches a supervised worker twice, as the supervisor passes its
own on. A supervisor in a hurry uses SIGKILL.
"""

import asyncio
import signal
from collections.abc import Callable

from tokenbus.infra.process.reporting import report

SIGNALS = (signal.SIGTERM, signal.SIGINT)


def drain_on_signal(drain: Callable[[], None]) -> None:
    """Call it on the main thread's event loop."""

    def begin() -> None:
        announce_drain()
        drain()

    for number in SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, begin)


def announce_drain() -> None:
    """For the handler of the first signal."""
    supervised = report("draining")
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN if supervised else signal.SIG_DFL)
