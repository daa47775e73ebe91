"""A lock whose time is shared fairly: equally among subqueues, and within one by the size of the work.

It goes to the subqueue that has held it least. There a small piece of work passes larger ones, but only those
that came a little before it, so none waits for ever. Work of one size goes in order of arrival.
"""

import asyncio
import heapq
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass
class _Line:
    seconds: float = 0.0
    """How long this subqueue has held the lock."""
    served: int = 0
    """The due point of its latest turn. New work is due its own size after that."""
    waiting: list[tuple[int, int, asyncio.Future[None]]] = field(default_factory=list)


class Turns:
    def __init__(self) -> None:
        self._lines: defaultdict[int, _Line] = defaultdict(_Line)
        self._arrivals = itertools.count()
        self._is_taken = False
        self._level = 0.0
        """The seconds of the line that was served last. An idle line saves up no more credit than that."""

    @asynccontextmanager
    async def take(self, subqueue: int, size: int = 0) -> AsyncIterator[None]:
        line, turn = self._lines[subqueue], asyncio.get_running_loop().create_future()
        line.seconds = max(line.seconds, self._level)
        heapq.heappush(line.waiting, (line.served + size, next(self._arrivals), turn))
        if not self._is_taken:
            self._pass_on()
        try:
            await turn
            began = time.monotonic()
            yield
            line.seconds += time.monotonic() - began
        finally:
            if not turn.cancelled():
                self._pass_on()

    def _pass_on(self) -> None:
        self._is_taken = False
        while not self._is_taken and (lines := [line for line in self._lines.values() if line.waiting]):
            line = min(lines, key=lambda line: line.seconds)
            line.served, _, turn = heapq.heappop(line.waiting)
            if not turn.cancelled():
                self._is_taken, self._level = True, line.seconds
                turn.set_result(None)
