"""Reads the text log for every open request, with as few scans of a route as will do.

The gateway's own route is always being read. A request that starts further back, or on another route,
shares a scan with all that ask at about the same time and position, and a scan that catches up with
another hands its requests over. A request may so be shown rows again, but never misses one.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing

from tokenbus.gateway.dispatch.state import ReqState, Sample
from tokenbus.infra.bus import TEXT, Bus, Cursor
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import BatchStrOutput
from tokenbus.schemas.pooling import BatchEmbeddingOutput
from tokenbus.schemas.requests import TokenizerVerdict

GATHER_SECONDS = 0.05
MAX_SCAN_LAG = 4096
"""A request shares a scan that is at most this many log positions behind the request's start."""

DISCARDED = Failure(
    message="The server no longer has this response's output.", status=410, code="stream_expired"
)


class _Scan:
    def __init__(self, route: str, cursor: Cursor) -> None:
        self.route, self.cursor = route, cursor
        self.states: set[ReqState] = set()
        # Tuples, since a reader may be removed while its row is being delivered.
        self.readers: dict[str, tuple[tuple[ReqState, Sample], ...]] = {}
        self.task: asyncio.Task[None] | None = None

    def add(self, state: ReqState) -> None:
        self.states.add(state)
        for sample in state.samples:
            self.readers[sample.rid] = (*self.readers.get(sample.rid, ()), (state, sample))

    def remove(self, state: ReqState) -> None:
        self.states.remove(state)
        for sample in state.samples:
            if others := tuple(pair for pair in self.readers.pop(sample.rid) if pair[0] is not state):
                self.readers[sample.rid] = others


class OutputReader:
    def __init__(
        self,
        bus: Bus,
        route: str,
        replies: Cursor,
        on_verdict: Callable[[TokenizerVerdict, int, float], None],
        on_tokens: Callable[[ReqState, Sample, float], None],
    ) -> None:
        self._bus, self._on_verdict, self._on_tokens = bus, on_verdict, on_tokens
        self._home = _Scan(route, replies)
        self._scans = {route: [self._home]}
        self._scan_of: dict[ReqState, _Scan] = {}
        self._waiting: set[ReqState] = set()
        self._wanted = asyncio.Event()

    @property
    def position(self) -> int:
        """How far the gateway's own route has been read."""
        return self._home.cursor.position

    def tables(self) -> dict[str, int]:
        scans = [scan for scans in self._scans.values() for scan in scans]
        return {"samples": sum(len(scan.readers) for scan in scans), "scans": len(scans) - 1}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            home = tasks.create_task(self._read(self._home))
            try:
                await self._start_scans(tasks)
            finally:
                for task in [home, *(scan.task for scans in self._scans.values() for scan in scans)]:
                    if task is not None:
                        cancel(task)

    def join(self, state: ReqState) -> None:
        """Deliver the request's rows from `state.position` on, until it leaves or its buffer is full."""
        state.parked = False
        if (scan := self._scan_for(state)) is not None:
            self._put(state, scan)
        else:
            self._waiting.add(state)
            self._wanted.set()

    def reached(self, state: ReqState) -> int:
        """The log position up to which the request's rows have been delivered."""
        scan = self._scan_of.get(state)
        return max(state.position - 1, scan.cursor.position if scan else 0)

    def leave(self, state: ReqState) -> None:
        self._waiting.discard(state)
        if (scan := self._scan_of.pop(state, None)) is None:
            return
        scan.remove(state)
        if not scan.states and scan.task is not None:
            cancel(scan.task)
            self._scans[scan.route].remove(scan)
            if not self._scans[scan.route]:
                del self._scans[scan.route]

    def fail_discarded(self, first: int) -> None:
        """Fail requests whose rows the log dropped before `first`. With no later row, they would see no
        gap.
        """
        for state, scan in self._scan_of.items():
            overtaken = scan is not self._home and scan.cursor.position + 1 < first
            if state.position < (first if overtaken else scan.cursor.skipped_to) and not state.ended:
                state.fail(DISCARDED)

    async def _start_scans(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            await self._wanted.wait()
            await asyncio.sleep(GATHER_SECONDS)
            self._wanted.clear()
            waiting, self._waiting = self._waiting, set()
            for state in sorted(waiting, key=lambda state: state.position):
                if (scan := self._scan_for(state)) is None:
                    route = state.record.route
                    scan = _Scan(route, Cursor(self._bus.link, TEXT, route, state.position - 1))
                    scan.task = tasks.create_task(self._read(scan))
                    self._scans.setdefault(route, []).append(scan)
                self._put(state, scan)

    def _scan_for(self, state: ReqState) -> _Scan | None:
        for scan in self._scans.get(state.record.route, ()):
            lead = state.position - scan.cursor.position
            if lead > 0 and (lead <= MAX_SCAN_LAG or scan is self._home):
                return scan
        return None

    def _put(self, state: ReqState, scan: _Scan) -> None:
        self._scan_of[state] = scan
        scan.add(state)

    async def _read(self, scan: _Scan) -> None:
        before = scan.cursor.position
        async with aclosing(aiter(scan.cursor)) as messages:
            async for position, message in messages:
                if isinstance(message, BatchStrOutput):
                    self._deliver(scan, message, position)
                elif isinstance(message, BatchEmbeddingOutput):
                    _keep_vectors(scan, message)
                elif isinstance(message, TokenizerVerdict):
                    self._on_verdict(message, position, scan.cursor.stored_time)
                if scan is not self._home:
                    self._hand_over(scan, before, position)
                    before = position
                    await asyncio.sleep(0)  # Reading back must not hold up the live streams.

    def _hand_over(self, scan: _Scan, before: int, position: int) -> None:
        for other in self._scans.get(scan.route, ()):
            if other is not scan and before <= other.cursor.position <= position:
                for state in list(scan.states):
                    self.leave(state)
                    self._put(state, other)
                return

    def _deliver(self, scan: _Scan, batch: BatchStrOutput, position: int) -> None:
        now, find, on_tokens = time.monotonic(), scan.readers.get, self._on_tokens
        stored = scan.cursor.stored_time
        for rid, offset, token_ids, text, reasoning, reasoning_tokens, extras in zip(
            batch.rids,
            batch.offsets,
            batch.token_ids,
            batch.texts,
            batch.reasonings,
            batch.reasoning_tokens,
            batch.extras,
            strict=True,
        ):
            for state, sample in find(rid, ()):
                if state.buffer_room < 0:  # Its client is slow. The log keeps the rest for it.
                    self.leave(state)
                    state.position, state.parked = position, True
                elif state.on_row(
                    sample, position, offset, token_ids, text, reasoning, reasoning_tokens, extras, stored
                ):
                    on_tokens(state, sample, now)


def _keep_vectors(scan: _Scan, batch: BatchEmbeddingOutput) -> None:
    """Vectors wait in their sample for its finish. A second attempt's are as good as the first's."""
    for rid, vectors, lengths in zip(batch.rids, batch.vectors, batch.prompt_tokens, strict=True):
        for _, sample in scan.readers.get(rid, ()):
            sample.pooled = vectors, lengths
