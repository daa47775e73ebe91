"""The rules of a timeline, whatever its stamps say."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenbus.schemas import timestamps
from tokenbus.schemas.outputs import Extras, SampleStats, TransferStats
from tokenbus.schemas.timeline import RequestStage, Stamps, build_timeline, clock_offset, slowest

TIMES = st.just(0.0) | st.floats(1, 100)
STAMPS = st.builds(Stamps, **dict.fromkeys(Stamps.__struct_fields__, TIMES))
DELAYS = st.floats(0, 1)


def stats(waited, **more):
    times = {"queued_time": 9000, "scheduled_time": 9000 + waited}
    return Extras(stats=SampleStats(executor="e", cached_tokens=0, preemptions=0, **times | more))


def test_each_stage_lasts_until_the_next_begins():
    stamps = Stamps(claimed=13, scheduled=16, first_sampled=20, last_sampled=25, judged=31, decoded=38)
    timeline = build_timeline(10, 11, stamps, until=46, finished=True, first_token=21, sent=22)
    stages = [stage for stage in RequestStage if stage is not RequestStage.TRANSFER]
    assert timeline.durations() == dict(zip(stages, range(1, 9), strict=True))
    assert (timeline.queue_time, timeline.time_to_first_token, timeline.e2e_latency) == (5, 11, 36)


@given(st.floats(1, 100), TIMES, STAMPS, TIMES, TIMES)
def test_slices_fill_a_requests_life_in_order_whatever_the_clocks_say(received, tokenized, stamps, end, sent):
    timeline = build_timeline(received, tokenized, stamps, until=end, finished=True, sent=sent)
    edges = [received, *(one.end for one in timeline.slices)]
    assert [(one.start, one.end) for one in timeline.slices] == list(pairwise(edges))
    assert edges == sorted(edges) and edges[-1] == timeline.finished_time
    assert [*timeline.durations()] == [stage for stage in RequestStage if stage in timeline.durations()]
    for moment in (timeline.first_token_time, timeline.response_sent_to_client_time):
        assert moment is None or received <= moment <= timeline.finished_time


def test_a_transfer_lasts_from_the_end_of_the_prefill_to_the_first_token():
    transfer = TransferStats(executor="p", prefilled_time=9005, bytes=1, seconds=1)
    stamps = timestamps.sampled(timestamps.claimed(Stamps(), 10), [7], stats(2, transfer=transfer), 19)
    seconds = build_timeline(8, 9, stamps, until=20, finished=False).durations()
    assert [seconds[stage] for stage in ("queue", "prefill", "transfer")] == [2, 3, 4]


def test_an_attempt_that_gave_no_token_was_waiting_and_a_later_takeover_changes_nothing():
    stamps = timestamps.sampled(timestamps.claimed(Stamps(), 10), [], stats(waited=1), 12)
    stamps = timestamps.sampled(timestamps.claimed(stamps, 20), [7], stats(waited=2), 25)
    assert stamps == Stamps(claimed=20, scheduled=22, first_sampled=25)
    assert timestamps.sampled(timestamps.claimed(stamps, 30), [8], stats(waited=3), 35) == stamps


@pytest.mark.parametrize(("waited", "scheduled"), [(-60, 10), (60, 12)])
def test_an_executors_clock_that_jumps_stays_between_its_stored_messages(waited, scheduled):
    assert timestamps.sampled(Stamps(claimed=10), [7], stats(waited), 12).scheduled == scheduled


def test_a_request_follows_its_least_advanced_sample_and_then_its_latest():
    early, late, running = Stamps(decoded=5), Stamps(decoded=6), Stamps(claimed=1, first_sampled=2)
    assert (slowest([late, early]), slowest([late, running, early])) == (late, running)
    assert slowest([running, Stamps()]) == Stamps()


@given(st.just(0) | st.floats(-900, 900), DELAYS, st.floats(0, 60), DELAYS)
def test_a_clock_is_placed_to_within_a_hop_however_long_the_answer_takes(skew, out, work, back):
    stored = 1000 + out + skew
    offset = clock_offset(1000, stored, stored + work, 1000 + out + work + back)
    assert abs(offset - skew) <= max(out, back) + 1e-9
