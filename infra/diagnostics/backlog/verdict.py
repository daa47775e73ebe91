"""Names the bottleneck. It does no I/O and reads no clock.

Rates cannot tell: every stage of a pipeline runs at the pace of the slowest. Work waits in front of the
slowest, so lag can. A slow stage also holds up those before it, which keep their slots and jobs until it
has answered, and it wakes them in bursts. So of stages that lag alike, the last in the flow is to blame.
"""

from tokenbus.infra.diagnostics.backlog.report import STEPS, StageLoad, Verdict, duration

NOTICEABLE = 0.1
"""Seconds of lag. A stage that keeps up has about a millisecond."""
ALIKE = 0.5
"""The share of the worst lag that counts as lagging alike."""
SERIOUS = 2.0
"""Seconds of lag that do too. Beside a long queue for executors, it says that more of them would not help."""

TROUBLES = {
    "silent": "none of its workers answers",
    "starting": "its workers are still starting",
    "stalled": "its workers are stuck",
    "unowned": "some of its partitions have no owner",
    "paused": "generation is paused, until POST /continue_generation",
}


def judge(stages: list[StageLoad], tokens_per_second: float) -> Verdict:
    """`stages` are in the order of the flow."""
    if all(load.state == "silent" for load in stages):
        return Verdict(stage=None, text="No worker of this model is running.")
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
        return Verdict(stage=None, text=_all_clear(stages, tokens_per_second))
    bar = max(NOTICEABLE, min(ALIKE * worst_lag, SERIOUS))
    worst = next(load for load in reversed(stages) if load.lag >= bar)
    return _blame(worst, _how(worst))


def _blame(load: StageLoad, reason: str, more: str = "") -> Verdict:
    return Verdict(stage=load.stage, text=f"The {_name(load)} is the bottleneck: {reason}.{more}")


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
