"""One look at one lane: how much waits, and since when."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tokenbus.infra.bus import JOBS, PRIORITY_JOBS, REQUESTS, Bus
from tokenbus.infra.bus.reads import count_after, first_after, queue_state
from tokenbus.infra.bus.streams import Log
from tokenbus.infra.diagnostics.backlog.report import LaneId
from tokenbus.schemas.status import WorkerStatus


class Reading(NamedTuple):
    depth: int
    oldest: float
    done: Mapping[str, int]
    """Running totals, by whoever keeps them. A worker's begins anew with it."""


Readings = dict[LaneId, Reading]


async def read_requests(bus: Bus, now: float) -> Readings:
    """A request stays in its queue until its jobs are stored, so those that tokenizers hold count too."""
    state = await queue_state(bus, REQUESTS)
    depth = state.waiting + state.held
    first = await first_after(bus, REQUESTS, 0) if depth else None
    oldest = max(now - first.time, 0.0) if first else 0.0
    return {LaneId("tokenizer", REQUESTS.name): Reading(depth, oldest, {"": state.done})}


async def read_jobs(bus: Bus, executors: list[WorkerStatus], now: float) -> Readings:
    """A job stays in its queue while it runs, so only those count that have no slot yet.

    Some of these have been delivered: executors look ahead, and one that is frozen or dead holds jobs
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


async def read_log(
    bus: Bus, log: Log, key: int | str, position: int, done: Mapping[str, int], now: float
) -> Reading:
    """`position` is its reader's as of `now`. What has come since then has had no chance to be read."""
    first = await first_after(bus, log, position, key)
    if first is None or first.time > now:
        return Reading(0, 0.0, done)
    return Reading(await count_after(bus, log, position, key), now - first.time, done)


def _started_jobs(executor: WorkerStatus) -> int:
    jobs, samples = executor.tables.get("jobs", 0), executor.tables.get("samples", 0)
    waiting = executor.engine.waiting if executor.engine else 0
    return max(jobs - math.ceil(waiting * jobs / samples), 0) if samples else 0
