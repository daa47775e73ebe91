"""Works out from a stretch of the logs how long each piece of work waited for each stage. No I/O.

The logs do not say when a message was read, but they date what was made of it: the stage had read a
batch once its output holds the batch's first row. The queues forget, but the tokenizer's verdict says when
a request came, and its record says when its jobs were queued and when its gateway had the verdict and finish.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from tokenbus.infra.bus import JOBS, PRIORITY_JOBS, REQUESTS, SAMPLED, TEXT, TOKENS
from tokenbus.infra.bus.streams import Log
from tokenbus.infra.diagnostics.backlog.report import STEPS, LaneId
from tokenbus.schemas.base import Message
from tokenbus.schemas.ids import partition_of
from tokenbus.schemas.outputs import BatchOutput
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import TokenizerVerdict
from tokenbus.schemas.status import Stage
from tokenbus.schemas.timeline import RequestStage

TOKENIZER = LaneId("tokenizer", REQUESTS.name)


class Wait(NamedTuple):
    """When one piece of work came, and when it went."""

    since: float
    until: float = math.inf
    served: bool = True
    """False if it ended some other way, which does not show that the stage had got so far."""
    counts: bool = True
    """Whether it counts toward the rate."""


class Span(NamedTuple):
    start: float
    end: float


class WaitStats(NamedTuple):
    depth: int
    """The most that waited at once."""
    longest: float
    usual: float
    """The median wait."""
    done: int
    area: float
    """The age of the oldest, integrated over time."""


class _Boundary:
    """Pairs an output stage's input batches with its outputs. It is given all of the inputs first."""

    def __init__(self, stage: Stage, partitions: int) -> None:
        self._stage: Stage = stage
        self._partitions = partitions
        self._open: defaultdict[str, deque[tuple[float, int]]] = defaultdict(deque)
        """By the sample of their first row: when each batch was stored, and where that row ends."""
        self._closed: list[tuple[str, Wait]] = []

    def put(self, time: float, batch: BatchOutput) -> None:
        self._open[batch.rids[0]].append((time, batch.offsets[0] + len(batch.token_ids[0])))

    def take(self, time: float, batch: BatchOutput) -> None:
        for row, rid in enumerate(batch.rids):
            if waiting := self._open.get(rid):
                extras, end = batch.extras[row], batch.offsets[row] + len(batch.token_ids[row])
                while waiting and (waiting[0][1] <= end or (extras and extras.finish)):
                    since, needed = waiting.popleft()
                    # A row past a finish, or a repeated one, has no output of its own.
                    served = needed <= end and since <= time
                    self._closed.append((rid, Wait(since, max(time, since), served)))

    def waits(self) -> Iterator[tuple[LaneId, list[Wait]]]:
        lanes: dict[int, list[Wait]] = {number: [] for number in range(self._partitions)}
        unread = [(rid, Wait(since)) for rid, waiting in self._open.items() for since, _ in waiting]
        for rid, wait in (*self._closed, *unread):
            lanes[partition_of(rid, self._partitions)].append(wait)
        return ((LaneId(self._stage, str(number)), in_order(waits)) for number, waits in lanes.items())

    @property
    def caught_up(self) -> bool:
        return not any(self._open.values())


class Traffic:
    """Give it the sampled log, then tokens, text and records. Batches before `begin` only explain others."""

    def __init__(self, begin: float, partitions: int) -> None:
        self._begin = begin
        self._processing = _Boundary("output-processor", partitions)
        self._decoding = _Boundary("detokenizer", partitions)
        self._tokenizing: dict[str, Wait] = {}
        self._steps: list[Wait] = []
        self._first_row: dict[str, float] = {}
        self._last_row: dict[str, float] = {}
        """When the latest row of each unfinished sample was stored."""
        self._records: dict[str, RequestRecord] = {}
        self._routes: defaultdict[str, list[Wait]] = defaultdict(list)
        self.tokens: list[tuple[float, int]] = []
        """The time of each step, and how many tokens it sampled."""

    def add(self, log: Log, time: float, message: Message) -> None:
        if isinstance(message, RequestRecord):
            self._add_record(time, message)
        elif isinstance(message, TokenizerVerdict) and message.request_time:
            self._tokenizing.setdefault(message.rid, Wait(message.request_time, time))
        elif isinstance(message, BatchOutput) and message.rids:
            if log is SAMPLED:
                self._add_step(time, message)
            elif log is TOKENS:
                self._add_processed(time, message)
            elif log is TEXT:
                self._decoding.take(time, message)

    def waits(self) -> dict[LaneId, list[Wait]]:
        """Whatever the stretch does not see served is taken to wait still."""
        steps = self._steps
        if self._processing.caught_up:  # or a sample may have finished without our knowing
            steps = steps + [Wait(time) for time in self._last_row.values() if time >= self._begin]
        jobs: dict[str, list[Wait]] = {JOBS.name: [], PRIORITY_JOBS.name: []}
        for record in self._records.values():
            jobs[(PRIORITY_JOBS if record.priority > 0 else JOBS).name] += self._job_waits(record)
        return {
            TOKENIZER: list(self._tokenizing.values()),
            **{LaneId("executor", name): in_order(waits) for name, waits in jobs.items()},
            LaneId("executor", STEPS): steps,
            **dict(self._processing.waits()),
            **dict(self._decoding.waits()),
            # A route is read in order, so a slow client is not held against its gateway.
            **{LaneId("gateway", route): in_order(waits) for route, waits in self._routes.items()},
        }

    def _add_step(self, time: float, batch: BatchOutput) -> None:
        if time >= self._begin:
            self._processing.put(time, batch)
        if (before := self._last_row.get(batch.rids[0])) is not None:
            self._steps.append(Wait(before, time, counts=False))
        for rid in set(batch.rids).difference(self._first_row):
            self._first_row[rid] = -math.inf if batch.offsets[batch.rids.index(rid)] else time
        self._last_row.update(dict.fromkeys(batch.rids, time))
        self.tokens.append((time, sum(map(len, batch.token_ids))))

    def _add_processed(self, time: float, batch: BatchOutput) -> None:
        self._processing.take(time, batch)
        if time >= self._begin:
            self._decoding.put(time, batch)
        for rid, extras in zip(batch.rids, batch.extras, strict=True):
            if extras is not None and extras.finish is not None:
                self._last_row.pop(rid, None)

    def _add_record(self, time: float, record: RequestRecord) -> None:
        self._records[record.rid] = record
        if (outcome := record.outcome) is None:
            if record.tokenized_time:
                self._routes[record.route].append(Wait(record.tokenized_time, time, counts=False))
        elif not record.tokenized_time:
            given_up = Wait(record.received_time + record.clock_offset, time, served=False, counts=False)
            self._tokenizing.setdefault(record.rid, given_up)
        # The end of a request that may have had no client is written down whenever someone finds it.
        elif record.lifetime == "plain" and outcome.timeline is not None:
            last = outcome.timeline.slices[-1]
            if last.stage is RequestStage.SEND:
                self._routes[record.route].append(Wait(last.start, max(time, last.start)))

    def _job_waits(self, record: RequestRecord) -> Iterator[Wait]:
        """Each job's wait for its first row."""
        queued, outcome = record.tokenized_time, record.outcome
        if not queued or (outcome is not None and outcome.kind == "refused"):
            return
        starts = [self._first_row.get(rid) for rid in record.sample_ids()[:: record.n]]
        for start in starts:
            if start is not None:
                yield Wait(queued, max(start, queued), counts=start >= queued)
            elif outcome is not None:
                waited = outcome.timeline.queue_time if outcome.timeline is not None else None
                yield Wait(queued, queued + (waited or 0.0), served=False, counts=outcome.kind == "completed")
            elif queued >= self._begin or not any(starts):  # or it may have run before the stretch
                yield Wait(queued)


def in_order(waits: Iterable[Wait]) -> list[Wait]:
    """For a lane that is served in order: whatever came before one that was served waited no longer."""
    capped, bound = [], math.inf
    for wait in sorted(waits, reverse=True):
        capped.append(wait._replace(until=min(wait.until, bound)))
        if wait.served:
            bound = min(bound, wait.until)
    return capped[::-1]


def wait_stats(waits: Iterable[Wait], span: Span) -> WaitStats:
    inside = sorted(wait for wait in waits if wait.since < span.end and wait.until >= span.start)
    area, covered = 0.0, span.start
    for wait in inside:  # each is the oldest from when all earlier ones have gone
        begin, end = max(wait.since, covered), min(wait.until, span.end)
        if end > begin:
            area += ((end - wait.since) ** 2 - (begin - wait.since) ** 2) / 2
            covered = end
    waiting = [wait for wait in inside if wait.until > span.start]
    changes = sorted(change for wait in waiting for change in ((wait.since, 1), (wait.until, -1)))
    lengths = [min(wait.until, span.end) - wait.since for wait in inside] or [0.0]
    return WaitStats(
        depth=max(accumulate((step for _, step in changes), initial=0)),
        longest=max(lengths),
        usual=median(lengths),
        done=sum(wait.counts and wait.until < span.end for wait in inside),
        area=area,
    )


def busy_time(waits: Iterable[Wait], span: Span) -> float:
    """For how long anything waited."""
    total, covered = 0.0, span.start
    for wait in sorted(waits):
        begin, end = max(wait.since, covered), min(wait.until, span.end)
        if end > begin:
            total, covered = total + end - begin, end
    return total
