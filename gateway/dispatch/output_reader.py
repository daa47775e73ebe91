"""Reads the text log for every open request, with as few scans of a route as will do.

The gateway's own route is always being read. A request that starts further back, or on another route,
shares a scan with all that ask at about the same time and position, and a scan that catches up with
another hands its requests over. A request may so be shown rows again, but never misses one.

A request that starts further back is first given what the archive has of it. So is one whose rows turn out to
be gone from the log.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from tokenbus.gateway.dispatch.state import ReqState, Sample
from tokenbus.infra.bus import TEXT, Bus, BusError, Cursor
from tokenbus.infra.bus.archive import find_record, find_shelved, transcripts
from tokenbus.infra.tasks import TaskGroup, cancel
from tokenbus.schemas.archive import TextRow
from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import BatchStrOutput
from tokenbus.schemas.pooling import BatchEmbeddingOutput
from tokenbus.schemas.requests import TokenizerVerdict

GATHER_SECONDS = 0.05
MAX_SCAN_LAG = 4096
"""A request shares a scan that is at most this many log positions behind the request's start."""
RETRY_WAIT = 0.5
MAX_GAPS = 4
"""How often in a row the archive is asked for missing rows. The archiver may be about to store them."""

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


@dataclass
class _CatchUp:
    """A request's reading of the archive."""

    due: Failure | None
    """What the request fails with if the archive does not have it."""
    task: asyncio.Task[None] = field(init=False)
    unparked: asyncio.Event = field(default_factory=asyncio.Event)
    gap: Failure | None = None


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
        self._catching_up: dict[ReqState, _CatchUp] = {}
        self._gaps: dict[ReqState, tuple[int, int]] = {}
        """For a request that has met gaps: its tokens at the last one, and how many it has met with those."""
        self._log_start = 0

    @property
    def position(self) -> int:
        """How far the gateway's own route has been read."""
        return self._home.cursor.position

    @property
    def oldest(self) -> int:
        """How far the slowest reader of the log has come."""
        starting = (state for state in (*self._waiting, *self._catching_up) if not state.parked)
        scans = (scan for scans in self._scans.values() for scan in scans)
        return min((*(scan.cursor.position for scan in scans), *(state.position for state in starting)))

    def tables(self) -> dict[str, int]:
        scans = [scan for scans in self._scans.values() for scan in scans]
        return {"samples": sum(len(scan.readers) for scan in scans), "scans": len(scans) - 1}

    async def run(self) -> None:
        async with TaskGroup() as tasks:
            home = tasks.create_task(self._read(self._home))
            try:
                await self._start_scans(tasks)
            finally:
                scanning = (scan.task for scans in self._scans.values() for scan in scans)
                for task in [home, *scanning, *(one.task for one in self._catching_up.values())]:
                    if task is not None:
                        cancel(task)

    def add(self, state: ReqState) -> None:
        """Deliver a new request's rows, until it leaves or its buffer is full."""
        state.on_gap = self._on_gap
        self._read_log(state)

    def join(self, state: ReqState) -> None:
        """The same for a request that has rows already, from `state.position` on."""
        state.on_gap, state.parked = self._on_gap, False
        if (catch_up := self._catching_up.get(state)) is not None:
            catch_up.unparked.set()
        else:
            self._turn_to_archive(state, None)

    def reached(self, state: ReqState) -> int:
        """The log position up to which the request's rows have been delivered. -1 while that is unknown."""
        if state in self._catching_up:
            return -1
        scan = self._scan_of.get(state)
        return max(state.position - 1, scan.cursor.position if scan else 0)

    def leave(self, state: ReqState) -> None:
        self._gaps.pop(state, None)
        if (catch_up := self._catching_up.pop(state, None)) is not None:
            cancel(catch_up.task)
        self._leave_log(state)

    def note_log_start(self, first: int) -> None:
        """Look out for requests whose rows the log has dropped. With no later row, they would see no gap."""
        self._log_start = first
        for state, scan in list(self._scan_of.items()):
            overtaken = scan is not self._home and scan.cursor.position + 1 < first
            if state.position < (first if overtaken else scan.cursor.skipped_to) and not state.ended:
                self._turn_to_archive(state, DISCARDED)

    async def recheck(self, state: ReqState) -> bool:
        """Whether a silent request is in fact over, and the log has lost its last rows. Raises BusError."""
        shelved = await find_shelved(self._bus, state.rid)
        record = None if shelved else await find_record(self._bus, state.rid)
        over = shelved.has_ended if shelved else record is not None and record.erased
        if over and state in self._scan_of:
            self._turn_to_archive(state, DISCARDED)
        return over

    def _on_gap(self, state: ReqState, failure: Failure) -> None:
        if (catch_up := self._catching_up.get(state)) is not None:
            catch_up.gap = failure
            return
        self._turn_to_archive(state, failure, after_gap=True)

    def _turn_to_archive(self, state: ReqState, due: Failure | None, *, after_gap: bool = False) -> None:
        self._leave_log(state)
        catch_up = self._catching_up[state] = _CatchUp(due, gap=due if after_gap else None)
        catch_up.task = asyncio.create_task(self._catch_up(state, catch_up))

    async def _catch_up(self, state: ReqState, catch_up: _CatchUp) -> None:
        while not state.ended:
            if catch_up.gap is not None:
                tokens = sum(sample.tokens for sample in state.samples)
                before, gaps = self._gaps.get(state, (tokens, 0))
                self._gaps[state] = tokens, (gaps := gaps + 1 if tokens == before else 1)
                if gaps > MAX_GAPS:
                    state.fail(catch_up.gap)
                    break
                catch_up.gap = None
                await asyncio.sleep(RETRY_WAIT * (gaps - 1))
            try:
                await self._read_archive(state, catch_up)
            except BusError:
                await asyncio.sleep(RETRY_WAIT)
            else:
                if catch_up.gap is None:
                    break
        del self._catching_up[state]
        if not state.ended:
            self._read_log(state)

    async def _read_archive(self, state: ReqState, catch_up: _CatchUp) -> None:
        if (shelved := await find_shelved(self._bus, state.rid)) is None:
            record = await find_record(self._bus, state.rid)
            if failure := DISCARDED if record is not None and record.erased else catch_up.due:
                state.fail(failure)
            return
        samples, log_start = {sample.rid: sample for sample in state.samples}, self._log_start
        async with aclosing(transcripts(self._bus, shelved)) as stored:
            async for transcript in stored:
                for row in transcript.rows:
                    if row.position >= state.position and (sample := samples.get(state.rid + row.sample)):
                        if state.buffer_room < 0:
                            state.parked = True
                            catch_up.unparked.clear()
                            state.wake()
                            await catch_up.unparked.wait()
                        self._deliver_archived(state, sample, row)
                        if catch_up.gap is not None or state.ended:
                            return
                state.position = max(state.position, transcript.end + 1)
        if shelved.has_ended and not state.ended:
            state.fail(DISCARDED)
        elif (outcome := state.record.outcome) and (outcome.last_position or log_start) < log_start:
            catch_up.gap = DISCARDED  # Its end has left the log, and has not reached the archive.
        # The archiver would have saved any row that the log has discarded. If not, a gap will show.
        state.position = max(state.position, log_start)

    def _deliver_archived(self, state: ReqState, sample: Sample, row: TextRow) -> None:
        content = row.token_ids, row.text, row.reasoning, row.reasoning_tokens, row.extras
        if state.on_row(sample, row.position, row.offset, *content, row.time):
            self._on_tokens(state, sample, time.monotonic())

    def _read_log(self, state: ReqState) -> None:
        if (scan := self._scan_for(state)) is not None:
            self._put(state, scan)
        else:
            self._waiting.add(state)
            self._wanted.set()

    def _leave_log(self, state: ReqState) -> None:
        self._waiting.discard(state)
        if (scan := self._scan_of.pop(state, None)) is None:
            return
        scan.remove(state)
        if not scan.states and scan.task is not None:
            cancel(scan.task)
            self._scans[scan.route].remove(scan)
            if not self._scans[scan.route]:
                del self._scans[scan.route]

    async def _start_scans(self, tasks: TaskGroup) -> None:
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
                    self._leave_log(state)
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
                    self._leave_log(state)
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
