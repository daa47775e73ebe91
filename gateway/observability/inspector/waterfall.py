"""A request's timeline, with what only its logs can tell: the cost of takeovers, and an unfinished prefill.

An executor reports when a sample got its slot with the sample's first row, which follows the first step of
its prefill. Until then the timeline counts the sample as waiting, though that step may be running. The
timeline also counts a takeover as part of the stage that it interrupted.
"""

import math
from collections.abc import Container
from itertools import pairwise

from msgspec import Struct

from tokenbus.infra.bus import SAMPLED, TOKENS
from tokenbus.infra.diagnostics.history import Entry, History, Output, Row, outputs, rows_of
from tokenbus.schemas.control import Claim
from tokenbus.schemas.timeline import RequestStage, Timeline

TAKEOVER = "takeover"
"""From an attempt's last token to the next attempt's first. Before any token, from claim to claim."""
QUEUE_OR_PREFILL = "queue_or_prefill"
"""From the claim of an executor that has sent no row."""
WAITS = (RequestStage.DISPATCH, RequestStage.QUEUE)


class Bar(Struct, frozen=True):
    """Its times are seconds since the request was received."""

    stage: str
    start: float
    end: float


def waterfall(history: History, timeline: Timeline) -> list[Bar]:
    """The bars have no gap or overlap. Like the timeline, they are those of the slowest sample."""
    origin = timeline.received_time
    bars = [Bar(one.stage, one.start - origin, one.end - origin) for one in timeline.slices]
    accepted = outputs(history.logs[TOKENS.name])
    rid = max(history.record.sample_ids(), key=lambda one: _lateness(accepted[one]), default="")
    log = history.logs[SAMPLED.name]
    claims, rows = _granted_claims(log, rid), _accepted_rows(log, rid, accepted[rid])

    def overlay(stage: str, start: float, end: float, over: Container[str]) -> None:
        bars[:] = _overlaid(bars, Bar(stage, start - origin, end - origin), over)

    if early := [claim for claim in claims if not rows or claim.position <= rows[0].attempt]:
        overlay(
            TAKEOVER, early[0].time, early[-1].time, (*WAITS, RequestStage.PREFILL, RequestStage.TRANSFER)
        )
        if RequestStage.PREFILL not in timeline.durations():
            overlay(QUEUE_OR_PREFILL, early[-1].time, math.inf, WAITS)
    for before, after in pairwise(rows):
        if after.attempt != before.attempt:
            overlay(TAKEOVER, before.time, after.time, [RequestStage.DECODE])
    if rows and claims and claims[-1].position > rows[-1].attempt:  # The latest attempt has no token yet.
        overlay(TAKEOVER, rows[-1].time, math.inf, [RequestStage.DECODE])
    return bars


def _lateness(output: Output) -> tuple[bool, bool, float]:
    return not output.token_ids, output.finish is None, output.rows[-1].time if output.rows else 0.0


def _granted_claims(log: list[Entry], rid: str) -> list[Entry]:
    """An optimistic claim is refused unless it is the first."""
    granted: list[Entry] = []
    for entry in log:
        claim = entry.message
        if isinstance(claim, Claim) and rid in claim.rids and not (claim.optimistic and granted):
            granted.append(entry)
    return granted


def _accepted_rows(log: list[Entry], rid: str, accepted: Output) -> list[Row]:
    """The sampled rows whose tokens counted. A superseded executor may have sent more."""
    ends = {row.attempt: row.end for row in accepted.rows if row.token_ids}
    own = (row for row in rows_of(log) if row.rid == rid and row.token_ids)
    return [row for row in own if row.offset < ends.get(row.attempt, 0)]


def _overlaid(bars: list[Bar], top: Bar, over: Container[str]) -> list[Bar]:
    """`top` replaces what it covers of the stages in `over`."""
    result: list[Bar] = []
    for bar in bars:
        start, end = max(bar.start, top.start), min(bar.end, top.end)
        if bar.stage in over and start < end:
            parts = Bar(bar.stage, bar.start, start), Bar(top.stage, start, end), Bar(bar.stage, end, bar.end)
            result += (part for part in parts if part.start < part.end)
        else:
            result.append(bar)
    return result
