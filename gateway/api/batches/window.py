"""Decides when a gateway may start another line of a batch.

Only so many lines are open as keep the executors busy, so the backlog stays in the input files. Executors put
live requests first, but the other stages serve in order of arrival. So while live requests are coming, lines
start one at a time, with a rest that grows as those stages get slower.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tokenbus.gateway.limits import MAX_BODY_BYTES
from tokenbus.gateway.models.registry import ModelRegistry

LOOK_AHEAD = 32
"""How many lines may be open beyond the executors' slots."""
MAX_STARTING = 16
"""How many lines may be on their way through the tokenizer, while no live requests come."""
LIVE_SECONDS = 10.0
"""Live requests count as coming for this long after the latest."""
REST_FACTOR, MAX_REST = 5, 1.0
"""The rest after a line is this many times its trip through the tokenizer, and at most that many seconds."""


@dataclass(eq=False)
class OpenLine:
    size: int
    opened: float
    on_started: Callable[["OpenLine"], None]

    def started(self) -> None:
        """The tokenizer has answered."""
        self.on_started(self)


class Window:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._lines = self._bytes = 0
        self._starting: set[OpenLine] = set()
        self._rested_at = 0.0
        self._changed = asyncio.Event()
        self._turn = asyncio.Lock()
        self._tenants_turn: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def enter(self, tenant: str, size: int) -> OpenLine:
        """Wait for room. Tenants take turns, and so do the batches of each. Always `leave` afterwards."""
        async with self._tenants_turn[tenant], self._turn:
            while self._lines and not self._has_room(size):
                self._changed.clear()
                await self._changed.wait()
            if self._has_live_requests():
                await asyncio.sleep(self._rested_at - time.monotonic())
            self._starting.add(line := OpenLine(size, time.monotonic(), self._on_started))
            self._lines, self._bytes = self._lines + 1, self._bytes + size
            return line

    def leave(self, line: OpenLine) -> None:
        self._starting.discard(line)
        self._lines, self._bytes = self._lines - 1, self._bytes - line.size
        self._changed.set()

    def _on_started(self, line: OpenLine) -> None:
        if line in self._starting:
            self._starting.remove(line)
            now = time.monotonic()
            self._rested_at = now + min(REST_FACTOR * (now - line.opened), MAX_REST)
            self._changed.set()

    def _has_live_requests(self) -> bool:
        return any(pipeline.live_time > time.monotonic() - LIVE_SECONDS for pipeline in self._models)

    def _has_room(self, size: int) -> bool:
        most_starting = 1 if self._has_live_requests() else MAX_STARTING
        if len(self._starting) >= most_starting or self._bytes + size > MAX_BODY_BYTES:
            return False
        executors = [one for pipeline in self._models for one in pipeline.membership.executors()]
        slots = sum(int(one.settings.get("max_num_seqs") or 0) for one in executors)
        return self._lines < min(slots + LOOK_AHEAD, self._models.default.settings.max_concurrent_requests)
