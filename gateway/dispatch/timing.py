"""The timeline of an open request, from the stamps in its rows and this gateway's own moments."""

import time

from tokenbus.gateway.dispatch.samples import Sample
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.schemas.stamping import timeline_from_stamps
from tokenbus.schemas.timeline import Timeline, build_timeline, slowest


def timeline_of(state: ReqState, sample: Sample | None = None) -> Timeline:
    """As it stands now: that of one sample, or of the whole request, which follows its slowest."""
    record, samples = state.record, state.samples if sample is None else [sample]
    assert record is not None
    if state.reads_back:  # When this gateway read the rows says nothing about the request.
        read = [one.stamps for one in samples if one.finish is None or one.stamps.decoded]
        return timeline_from_stamps(
            record, read, time.time() + record.clock_offset, ended=bool(state.finished_time)
        )

    received = record.received_time + record.clock_offset

    def placed(moment: float) -> float:
        return received + (moment - state.opened_time) if moment else 0.0

    return build_timeline(
        received,
        0.0 if state.refused else record.tokenized_time,
        slowest(one.stamps for one in samples),
        until=placed(state.finished_time or time.monotonic()),
        finished=bool(state.finished_time) or all(one.finish is not None for one in samples),
        first_token=placed(min((one.first_token_time for one in samples if one.first_token_time), default=0)),
        sent=placed(state.sent_time),
    )
