"""SIGTERM and SIGINT: the first drains a worker, and a second ends it at once."""

import asyncio
import signal
from collections.abc import Callable

from tokenbus.infra.supervisor import report

SIGNALS = (signal.SIGTERM, signal.SIGINT)


def drain_on_signal(drain: Callable[[], None]) -> None:
    """Call it on the main thread's event loop."""

    def begin() -> None:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        report("draining")
        drain()

    for number in SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, begin)
