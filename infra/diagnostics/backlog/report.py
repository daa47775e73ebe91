"""What a measurement of the backlog says. Times are in seconds, on the broker's clock."""

from typing import Literal, NamedTuple

from tokenbus.schemas.base import Record
from tokenbus.schemas.status import WORKER_STAGES, Stage

FLOW: tuple[Stage, ...] = (*WORKER_STAGES, "gateway")
"""In the order in which they read from the bus."""
UNITS: dict[Stage, str] = dict.fromkeys(FLOW, "messages") | {"tokenizer": "requests", "executor": "jobs"}

STEPS = "steps"
"""The executors' lane in which running samples wait for their next token. It holds no jobs."""

State = Literal["up", "paused", "silent", "starting", "stalled", "unowned", "unknown"]


class LaneId(NamedTuple):
    stage: Stage
    name: str


class Lane(Record, frozen=True, kw_only=True):
    """One line of work in front of a stage: a queue, a partition, or a gateway's route."""

    name: str
    depth: int
    """How much waits now. For a past window, the most that did."""
    oldest: float
    """The age of the oldest that waits now. For a past window, the longest wait."""
    rate: float
    """How much was done a second."""
    lag: float
    """The usual age of the oldest, over the window: how far behind the stage runs."""


class StageLoad(Record, frozen=True, kw_only=True):
    stage: Stage
    state: State
    workers: int | None
    """None for a past window, since heartbeats are not stored."""
    unit: str
    """What `depth` and `rate` count."""
    depth: int
    oldest: float
    rate: float
    lag: float
    lanes: list[Lane]


class Verdict(Record, frozen=True, kw_only=True):
    stage: Stage | None
    """The bottleneck, if there is one."""
    text: str


class Report(Record, frozen=True, kw_only=True):
    model: str
    since: float
    until: float
    coverage: float = 1.0
    """The share of the window that was read. A long one is sampled."""
    tokens_per_second: float
    verdict: Verdict
    stages: list[StageLoad]


def stage_load(stage: Stage, state: State, workers: int | None, unit: str, lanes: list[Lane]) -> StageLoad:
    counted = [lane for lane in lanes if lane.name != STEPS]
    return StageLoad(
        stage=stage,
        state=state,
        workers=workers,
        unit=unit,
        depth=sum(lane.depth for lane in counted),
        oldest=max((lane.oldest for lane in lanes), default=0.0),
        rate=sum(lane.rate for lane in counted),
        lag=max((lane.lag for lane in lanes), default=0.0),
        lanes=sorted(lanes, key=lambda lane: lane.name),
    )


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
