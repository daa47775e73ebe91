"""Measures the backlog as it is now, from the workers' heartbeats and a few look-ups. It reads no log.

Each look calls the roll first, so that positions are fresh. One look can catch a worker at a bad moment,
so lag is a mean over the looks of the last few seconds, without the worst of them.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, cast

from tokenbus.infra.bus import PARTITIONS, TEXT, Bus, Membership
from tokenbus.infra.bus.reads import broker_offset, fail_fast
from tokenbus.infra.bus.snapshots import Snapshots
from tokenbus.infra.diagnostics.backlog.readings import Reading, Readings, read_jobs, read_log, read_requests
from tokenbus.infra.diagnostics.backlog.report import (
    FLOW,
    STEPS,
    UNITS,
    Lane,
    LaneId,
    Report,
    State,
    stage_load,
)
from tokenbus.infra.diagnostics.backlog.verdict import NOTICEABLE, judge
from tokenbus.infra.runtime.partition import INPUTS
from tokenbus.schemas.status import Stage, WorkerStatus

WINDOW = 5.0
MAX_LOOKS = 64
CLOCK_INTERVAL = 60.0

_NOTHING = Reading(0, 0.0, {})


class _Look(NamedTuple):
    time: float
    readings: Readings
    tokens: dict[str, int]


class Meter:
    def __init__(self, bus: Bus, membership: Membership) -> None:
        self._bus, self._membership = bus, membership
        self._looks: deque[_Look] = deque(maxlen=MAX_LOOKS)
        self._positions: dict[LaneId, int] = {}
        self._stepped: dict[str, tuple[int, float]] = {}
        """Each busy executor's count of steps, and when that was first seen."""
        self._unanswered: dict[str, float] = {}
        """Since when each gateway owes an answer to the roll call."""
        self._offset, self._offset_time = 0.0, -math.inf
        self._turn = asyncio.Lock()

    async def measure(self) -> Report:
        """Take one more look. Rates need two. Raises BusError if the broker is away."""
        async with self._turn:
            look = await self._look()
            self._looks.append(look)
            while self._looks[0].time < look.time - WINDOW:
                self._looks.popleft()
            return self._report(look)

    async def _look(self) -> _Look:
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
            read_requests(self._bus, now),
            read_jobs(self._bus, executors, now),
            *(self._read_partition(stage, number, now) for stage in INPUTS for number in range(PARTITIONS)),
            *(self._read_route(gateway, now) for gateway in self._workers("gateway")),
        )
        readings = {lane: reading for part in parts for lane, reading in part.items()}
        readings[LaneId("executor", STEPS)] = self._read_steps(executors, now)
        tokens = {one.worker: one.engine.generation_tokens for one in executors if one.engine}
        return _Look(now, readings, tokens)

    async def _read_partition(self, stage: Stage, number: int, now: float) -> Readings:
        lane = LaneId(stage, str(number))
        owners = [one for one in self._workers(stage) if number in one.partitions]
        position = max((one.partitions[number] for one in owners), default=0)
        if not position:  # it has no owner, or a new one that is about to start from the snapshot
            saved = await fail_fast(self._bus, Snapshots(self._bus.link, stage, number).position)
            position = max(saved, self._positions.get(lane, 0))
        self._positions[lane] = position
        done = {one.worker: one.handled.get(number, 0) for one in owners}
        return {lane: await read_log(self._bus, INPUTS[stage], number, position, done, now)}

    async def _read_route(self, gateway: WorkerStatus, now: float) -> Readings:
        if gateway.position is None:  # its last word, as it leaves
            return {}
        done = {gateway.worker: gateway.counters.get("received", 0)}
        reading = await read_log(self._bus, TEXT, gateway.worker, gateway.position, done, now)
        # Its clients wait on their sockets, where the bus cannot see them, for as long as the roll call does.
        deaf = now - self._unanswered.get(gateway.worker, now)
        return {LaneId("gateway", gateway.worker): reading._replace(oldest=max(reading.oldest, deaf))}

    def _read_steps(self, executors: list[WorkerStatus], now: float) -> Reading:
        before, self._stepped, done = self._stepped, {}, {}
        for executor in executors:
            if (engine := executor.engine) is not None:
                done[executor.worker] = engine.steps
                if engine.running:
                    steps, since = before.get(executor.worker, (engine.steps, now))
                    self._stepped[executor.worker] = engine.steps, since if steps == engine.steps else now
        return Reading(0, max((now - since for _, since in self._stepped.values()), default=0.0), done)

    def _report(self, look: _Look) -> Report:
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
                [self._lane(lane) for lane in look.readings if lane.stage == stage],
            )
            for stage in FLOW
        ]
        speed = self._rate([one.tokens for one in self._looks])
        return Report(
            model=self._bus.streams.model,
            since=self._looks[0].time,
            until=look.time,
            tokens_per_second=speed,
            verdict=judge(stages, speed),
            stages=stages,
        )

    def _lane(self, lane: LaneId) -> Lane:
        readings = [look.readings.get(lane, _NOTHING) for look in self._looks]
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
        elapsed = self._looks[-1].time - self._looks[0].time
        return gained / elapsed if elapsed > 0 else 0.0

    def _workers(self, stage: Stage) -> list[WorkerStatus]:
        return [worker for worker in self._membership.workers() if worker.stage == stage]
