"""Measures the backlog as it is now, from the workers' heartbeats and a few look-ups. It reads no log.

Each poll calls the roll first, so that positions are fresh. One poll can catch a worker at a bad moment,
so lag is a mean over the polls of the last few seconds, without the worst of them.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, cast

from msgspec.structs import replace

from tokenbus.infra.bus import JOBS, PRIORITY_JOBS, REQUESTS, TEXT, Bus, Membership
from tokenbus.infra.bus.reads import broker_offset, count_after, fail_fast, first_after, queue_state
from tokenbus.infra.bus.snapshots import INPUTS, Snapshots
from tokenbus.infra.bus.streams import Log
from tokenbus.infra.diagnostics.backlog.report import (
    FLOW,
    NOTICEABLE,
    PREFILL_POOL,
    STEPS,
    UNITS,
    Lane,
    LaneId,
    Report,
    State,
    find_bottleneck,
    stage_load,
)
from tokenbus.schemas.pools import POOLS
from tokenbus.schemas.status import Stage, WorkerStatus

WINDOW = 5.0
MAX_POLLS = 64
CLOCK_INTERVAL = 60.0


class Reading(NamedTuple):
    """One poll of one lane: how much waits, and since when."""

    depth: int
    oldest: float
    done: Mapping[str, int]
    """Running totals of work done, by the worker that counts them. A new worker starts from zero."""


Readings = dict[LaneId, Reading]
_NOTHING = Reading(0, 0.0, {})


class _Poll(NamedTuple):
    time: float
    readings: Readings
    tokens: dict[str, int]


class Meter:
    def __init__(self, bus: Bus, membership: Membership) -> None:
        self._bus, self._membership = bus, membership
        self._polls: deque[_Poll] = deque(maxlen=MAX_POLLS)
        self._positions: dict[LaneId, int] = {}
        self._stepped: dict[str, tuple[int, float]] = {}
        """Each busy executor's count of steps, and when that was first seen."""
        self._unanswered: dict[str, float] = {}
        """Since when each gateway owes an answer to the roll call."""
        self._offset, self._offset_time = 0.0, -math.inf
        self._lock = asyncio.Lock()

    async def measure(self) -> Report:
        """Take one more poll. Rates need two. Raises BusError if the broker is away."""
        async with self._lock:
            poll = await self._poll()
            self._polls.append(poll)
            while self._polls[0].time < poll.time - WINDOW:
                self._polls.popleft()
            return self._report(poll)

    async def _poll(self) -> _Poll:
        if time.monotonic() - self._offset_time > CLOCK_INTERVAL:
            self._offset, self._offset_time = await broker_offset(self._bus), time.monotonic()
        now = time.time() + self._offset
        before = self._workers("gateway")
        await self._membership.refresh(NOTICEABLE)
        self._unanswered = {
            gateway.worker: self._unanswered.get(gateway.worker, now)
            for gateway in self._workers("gateway")
            if any(gateway is old for old in before)
        }
        executors = self._workers("executor")
        parts = await asyncio.gather(
            _read_requests(self._bus, now),
            _read_jobs(self._bus, executors, now),
            *(
                self._read_partition(stage, number, now)
                for stage in INPUTS
                for number in range(self._bus.streams.partitions)
            ),
            *(self._read_route(gateway, now) for gateway in self._workers("gateway")),
        )
        readings = {lane: reading for part in parts for lane, reading in part.items()}
        readings[LaneId("executor", STEPS)] = self._read_steps(executors, now)
        readings |= _read_prefill_pool(executors)
        tokens = {one.worker: one.engine.generation_tokens for one in executors if one.engine}
        return _Poll(now, readings, tokens)

    async def _read_partition(self, stage: Stage, number: int, now: float) -> Readings:
        lane = LaneId(stage, str(number))
        owners = [one for one in self._workers(stage) if number in one.partitions]
        position = max((one.partitions[number] for one in owners), default=0)
        if not position:  # it has no owner, or a new one that is about to start from the snapshot
            saved = await fail_fast(self._bus, Snapshots(self._bus.link, stage, number).position)
            position = max(saved, self._positions.get(lane, 0))
        self._positions[lane] = position
        done = {one.worker: one.handled.get(number, 0) for one in owners}
        return {lane: await _read_log(self._bus, INPUTS[stage], number, position, done, now)}

    async def _read_route(self, gateway: WorkerStatus, now: float) -> Readings:
        if gateway.position is None:  # its last word, as it leaves
            return {}
        done = {gateway.worker: gateway.counters.get("received", 0)}
        reading = await _read_log(self._bus, TEXT, gateway.worker, gateway.position, done, now)
        # Its clients wait on their sockets, where the bus cannot see them, for as long as the roll call does.
        deaf = now - self._unanswered.get(gateway.worker, now)
        return {LaneId("gateway", gateway.worker): reading._replace(oldest=max(reading.oldest, deaf))}

    def _read_steps(self, executors: list[WorkerStatus], now: float) -> Reading:
        """No stream waits for a step of the prefill pool, unless that pool is all there is."""
        before, self._stepped, done = self._stepped, {}, {}
        for executor in [one for one in executors if not one.in_prefill_pool] or executors:
            if (engine := executor.engine) is not None:
                done[executor.worker] = engine.steps
                if engine.running:
                    steps, since = before.get(executor.worker, (engine.steps, now))
                    self._stepped[executor.worker] = engine.steps, since if steps == engine.steps else now
        return Reading(0, max((now - since for _, since in self._stepped.values()), default=0.0), done)

    def _report(self, poll: _Poll) -> Report:
        states: dict[Stage, State] = dict.fromkeys(FLOW, "up")
        if self._membership.paused():
            states["executor"] = "paused"
        if not self._workers("gateway"):
            states["gateway"] = "silent"
        states |= cast(dict[Stage, State], self._membership.problems())
        stages = [
            stage_load(
                stage,
                states[stage],
                len(self._workers(stage)),
                UNITS[stage],
                [self._lane(lane) for lane in poll.readings if lane.stage == stage],
            )
            for stage in FLOW
        ]
        if members := [one.pool.name for one in self._workers("executor") if one.pool]:
            at = FLOW.index("executor")
            stages[at] = replace(stages[at], pools={pool: members.count(pool) for pool in POOLS})
        speed = self._rate([one.tokens for one in self._polls])
        return Report(
            model=self._bus.streams.model,
            since=self._polls[0].time,
            until=poll.time,
            tokens_per_second=speed,
            verdict=find_bottleneck(stages, speed),
            stages=stages,
        )

    def _lane(self, lane: LaneId) -> Lane:
        readings = [poll.readings.get(lane, _NOTHING) for poll in self._polls]
        ages = sorted(reading.oldest for reading in readings)
        return Lane(
            name=lane.name,
            depth=readings[-1].depth,
            oldest=readings[-1].oldest,
            rate=self._rate([reading.done for reading in readings]),
            lag=fmean(ages[:-1] or ages),
        )

    def _rate(self, totals: list[Mapping[str, int]]) -> float:
        gained = sum(
            max(after[name] - before[name], 0)
            for before, after in pairwise(totals)
            for name in after.keys() & before.keys()
        )
        elapsed = self._polls[-1].time - self._polls[0].time
        return gained / elapsed if elapsed > 0 else 0.0

    def _workers(self, stage: Stage) -> list[WorkerStatus]:
        return [worker for worker in self._membership.workers() if worker.stage == stage]


async def _read_requests(bus: Bus, now: float) -> Readings:
    """A request stays in its queue until its jobs are stored, so those that tokenizers hold count too."""
    state = await queue_state(bus, REQUESTS)
    depth = state.waiting + state.held
    first = await first_after(bus, REQUESTS, 0) if depth else None
    oldest = max(now - first.time, 0.0) if first else 0.0
    return {LaneId("tokenizer", REQUESTS.name): Reading(depth, oldest, {"": state.done})}


async def _read_jobs(bus: Bus, executors: list[WorkerStatus], now: float) -> Readings:
    """A job stays in its queue while it runs, so only those count that have no slot yet.

    Some of these have been delivered: executors poll ahead, and one that is frozen or dead holds jobs
    that it does not report. Slots go in order, so they are taken to be the latest deliveries.
    """
    states = {queue: await queue_state(bus, queue) for queue in (JOBS, PRIORITY_JOBS)}
    unstarted = max(sum(state.held for state in states.values()) - sum(map(_started_jobs, executors)), 0)
    readings = {}
    for queue, state in states.items():
        held = min(unstarted, state.held)
        unstarted -= held
        after = 0 if held == state.held else state.delivered - held
        first = await first_after(bus, queue, after) if held + state.waiting else None
        oldest = max(now - first.time, 0.0) if first else 0.0
        readings[LaneId("executor", queue.name)] = Reading(held + state.waiting, oldest, {"": state.done})
    return readings


def _read_prefill_pool(executors: list[WorkerStatus]) -> Readings:
    if not (pool := {one.worker: one.pool for one in executors if one.pool and one.in_prefill_pool}):
        return {}
    depth, oldest = (
        sum(one.waiting_orders for one in pool.values()),
        max(one.longest_wait for one in pool.values()),
    )
    done = {name: one.orders_done for name, one in pool.items()}
    return {LaneId("executor", PREFILL_POOL): Reading(depth, oldest, done)}


async def _read_log(
    bus: Bus, log: Log, key: int | str, position: int, done: Mapping[str, int], now: float
) -> Reading:
    """`position` is the log's reader's as of `now`. What has come since then has had no chance to be read."""
    first = await first_after(bus, log, position, key)
    if first is None or first.time > now:
        return Reading(0, 0.0, done)
    return Reading(await count_after(bus, log, position, key), now - first.time, done)


def _started_jobs(executor: WorkerStatus) -> int:
    jobs, samples = executor.tables.get("jobs", 0), executor.tables.get("samples", 0)
    waiting = executor.engine.waiting if executor.engine else 0
    return max(jobs - math.ceil(waiting * jobs / samples), 0) if samples else 0
