"""What a measurement of the backlog says, and which stage is the bottleneck. No I/O, and no clock.

Times are in seconds, on the broker's clock.

Rates cannot name the bottleneck: every stage of a pipeline runs at the pace of the slowest. Work waits in
front of the slowest, so lag can. A slow stage also holds up those before it, which keep their slots and jobs
until it has answered, and it wakes them in bursts. So of stages that lag alike, the last one is to blame.
"""

from typing import Literal, NamedTuple

from tokenbus.schemas.base import Record
from tokenbus.schemas.pools import Pool
from tokenbus.schemas.status import WORKER_STAGES, Stage

FLOW: tuple[Stage, ...] = (*WORKER_STAGES, "gateway")
"""In the order in which they read from the bus."""
UNITS: dict[Stage, str] = dict.fromkeys(FLOW, "messages") | {"tokenizer": "requests", "executor": "jobs"}

STEPS = "steps"
"""The executors' lane in which running samples wait for their next token. It holds no jobs."""
PREFILL_POOL = "prefill pool"
"""The executors' lane in which jobs that the decode pool has claimed wait for the prefill pool."""
NOTICEABLE = 0.1
"""Seconds of lag. A stage that keeps up has about a millisecond."""
ALIKE = 0.5
"""The share of the worst lag that counts as lagging alike."""
SERIOUS = 2.0
"""Seconds of lag that always count as alike. With a stage so far behind, more executors would not help."""
TROUBLES = {
    "silent": "none of its workers answers",
    "starting": "its workers are still starting",
    "stalled": "its workers are stuck",
    "unowned": "some of its partitions have no owner",
    "paused": "generation is paused, until POST /continue_generation",
}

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
    pools: dict[Pool, int] = {}
    """How many of the workers are in each pool. Empty if none is in any."""


class Bottleneck(Record, frozen=True, kw_only=True):
    stage: Stage | None
    """The bottleneck, if there is one."""
    text: str
    pool: Pool | None = None
    """Which of the executors' pools it is, if both have members."""


class Report(Record, frozen=True, kw_only=True):
    model: str
    since: float
    until: float
    coverage: float = 1.0
    """The share of the window that was read. A long one is sampled."""
    tokens_per_second: float
    verdict: Bottleneck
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
        rate=sum(lane.rate for lane in counted if lane.name != PREFILL_POOL),
        lag=max((lane.lag for lane in lanes), default=0.0),
        lanes=sorted(lanes, key=lambda lane: lane.name),
    )


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def find_bottleneck(stages: list[StageLoad], tokens_per_second: float) -> Bottleneck:
    """`stages` are in the order of the flow."""
    if all(load.state == "silent" for load in stages):
        return Bottleneck(stage=None, text="No worker of this model is running.")
    if down := [load for load in stages if load.state in TROUBLES]:
        worst = max(down, key=lambda load: load.oldest)
        others = "".join(
            f" The {_name(load)} is down too."
            for load in down
            if load is not worst and load.state != "paused"
        )
        return _blame(worst, TROUBLES[worst.state], others)
    worst_lag = max(load.lag for load in stages)
    if worst_lag < NOTICEABLE:
        return Bottleneck(stage=None, text=_all_clear(stages, tokens_per_second))
    bar = max(NOTICEABLE, min(ALIKE * worst_lag, SERIOUS))
    worst = next(load for load in reversed(stages) if load.lag >= bar)
    return (
        _blame_pool(worst, bar) if worst.pools and all(worst.pools.values()) else _blame(worst, _how(worst))
    )


def _blame_pool(load: StageLoad, bar: float) -> Bottleneck:
    """Jobs that wait for the prefill pool keep their places in the decode pool, so the queue grows too."""
    lag = max((lane.lag for lane in load.lanes if lane.name == PREFILL_POOL), default=0.0)
    pool: Pool = "prefill" if lag >= bar else "decode"
    reason = f"prompts wait {duration(lag)} for it" if pool == "prefill" else _how(load)
    return Bottleneck(stage=load.stage, pool=pool, text=f"The {pool} pool is the bottleneck: {reason}.")


def _blame(load: StageLoad, reason: str, more: str = "") -> Bottleneck:
    return Bottleneck(stage=load.stage, text=f"The {_name(load)} is the bottleneck: {reason}.{more}")


def _how(load: StageLoad) -> str:
    lane, lag = max(load.lanes, key=lambda lane: lane.lag), duration(load.lag)
    if lane.name == STEPS:
        return f"running samples go {lag} without a token"
    if load.stage == "executor":
        return f"jobs wait {lag} to start"
    alone = len(load.lanes) > 1 and sum(one.lag >= ALIKE * lane.lag for one in load.lanes) == 1
    kind = "route" if load.stage == "gateway" else "partition"
    return f"it runs {lag} behind" + (f" on {kind} {lane.name}" if alone else "")


def _all_clear(stages: list[StageLoad], tokens_per_second: float) -> str:
    if not tokens_per_second and not any(load.rate or load.depth for load in stages):
        return "No bottleneck: there is no traffic."
    text = "No bottleneck: every stage keeps up" + (" with the executor." if tokens_per_second else ".")
    longest = max(stages, key=lambda load: load.oldest)
    if longest.oldest >= SERIOUS:
        text += f" The longest wait was {duration(longest.oldest)}, for the {_name(longest)}."
    return text


def _name(load: StageLoad) -> str:
    return load.stage.replace("-", " ")
