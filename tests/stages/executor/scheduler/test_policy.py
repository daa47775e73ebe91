"""The order of service: among tenants, beside a job with many samples, and beside a long prompt."""

from collections import Counter

import pytest

from tests.stages.executor.scheduler.test_scheduler import Simulation, samples_of, sequence_of
from tokenbus.schemas.params import BATCH_PRIORITY

SHORT_OF = {"slots": {"slots": 8, "blocks": 200}, "blocks": {"slots": 64, "blocks": 16}}


def busy_with(sequences, steps=3, **sizes):
    simulation = Simulation(**{"step_tokens": 64} | sizes)
    add(simulation, sequences, steps)
    return simulation


def add(simulation, sequences, steps):
    for sequence in sequences:
        simulation.scheduler.add(sequence)
    for _ in range(steps):
        simulation.step()


def requests(count, max_tokens=20, **fields):
    return [sequence_of([1, index], max_tokens, **fields) for index in range(count)]


@pytest.mark.parametrize("short_of", SHORT_OF)
@pytest.mark.parametrize(("flood", "own"), [(0, 0), (9, 0), (0, -9)])
def test_a_tenant_does_not_wait_for_the_backlog_of_another_at_any_priority(short_of, flood, own):
    simulation = busy_with(requests(100, tenant="a", priority=flood), **SHORT_OF[short_of])
    add(simulation, small := requests(1, 4, tenant="b", priority=own), steps=8)
    assert simulation.finished == small


def test_tenants_have_equal_shares_of_what_is_wanted():
    simulation = busy_with(requests(50, tenant="a", priority=9), slots=9, blocks=200)
    add(simulation, requests(50, tenant="b") + requests(1, tenant="c"), steps=8)
    assert Counter(one.job.tenant for one in simulation.scheduler.running) == {"a": 4, "b": 4, "c": 1}


def test_tenants_take_turns_in_a_single_slot_and_preempt_nothing():
    simulation = busy_with(requests(5, tenant="a", priority=9), slots=1)
    simulation.drain(*requests(2, tenant="b"))
    assert "".join(one.job.tenant for one in simulation.finished) == "ababaaa"
    assert simulation.scheduler.preemptions == 0


def test_priority_preempts_within_a_tenant_and_spares_the_others():
    low, other = sequence_of([0], 20, tenant="a"), sequence_of([1], 20, tenant="b", priority=-1)
    simulation = busy_with([low, other], slots=2)
    simulation.drain(high := sequence_of([2], tenant="a", priority=1))
    assert simulation.finished[0] is high
    assert (low.preemptions, other.preemptions) == (1, 0)


@pytest.mark.parametrize("short_of", SHORT_OF)
def test_a_request_does_not_wait_for_all_the_samples_of_another(short_of):
    simulation = busy_with(samples_of(200, [0], 20), **SHORT_OF[short_of])
    simulation.drain(small := sequence_of([1]))
    assert simulation.finished.index(small) <= (0 if short_of == "slots" else 16)


def test_a_job_with_many_samples_uses_idle_slots_and_keeps_its_share_of_wanted_ones():
    simulation = busy_with(wide := samples_of(12, [0], 20), slots=8, blocks=200)
    assert simulation.scheduler.running == wide[:8]
    add(simulation, requests(6), steps=8)
    assert [one for one in simulation.scheduler.running if one in wide] == wide[:2]
    while not set(wide) <= set(simulation.finished):  # Other requests never stop coming.
        add(simulation, requests(6), steps=21)
        assert len(simulation.finished) < 100


def test_a_higher_priority_has_every_slot_for_its_samples():
    simulation = busy_with(wide := samples_of(8, [0], 20, priority=1), slots=8, blocks=200)
    add(simulation, requests(1), steps=3)
    assert simulation.scheduler.running == wide


@pytest.mark.parametrize(("priority", "tenant", "overtakes"), [(0, "", True), (1, "", False), (1, "a", True)])
def test_a_short_prompt_overtakes_a_long_prefill_unless_that_has_priority(priority, tenant, overtakes):
    long, short = sequence_of([0] * 200, priority=priority, tenant=tenant), sequence_of([1, 1])
    simulation = busy_with([long], steps=1, step_tokens=8, blocks=80)
    simulation.drain(short)
    assert simulation.finished == ([short, long] if overtakes else [long, short])


@pytest.mark.parametrize(("priority", "rows"), [(0, 2), (BATCH_PRIORITY, 16)])
def test_a_long_prefill_is_paced_only_while_a_live_request_streams(priority, rows):
    stream, long = sequence_of([1], 20, priority=priority), sequence_of([0] * 200)
    simulation = busy_with([stream], step_tokens=16, paced=2, blocks=80)

    def rows_of_a_step():
        before = long.computed
        simulation.step()
        return long.computed - before

    add(simulation, [long], steps=1)
    assert rows_of_a_step() == rows
    simulation.scheduler.remove(stream)
    assert rows_of_a_step() == 16


def test_a_prompt_that_will_share_a_long_prefill_waits_for_it():
    first, second = samples_of(2, [0] * 41)
    simulation = Simulation(slots=8, step_tokens=8, blocks=80)
    simulation.drain(first, second)
    assert second.cached_tokens == 40


@pytest.mark.parametrize("short_of", SHORT_OF)
@pytest.mark.parametrize("tenant", ["a", "b"])
def test_live_requests_take_all_that_batch_work_holds_and_share_no_step_with_it_until_they_speak(
    short_of, tenant
):
    batch = requests(30, tenant="a", priority=BATCH_PRIORITY)
    simulation = busy_with(batch, steps=8, **SHORT_OF[short_of])
    before = {one: one.computed for one in batch}
    add(simulation, live := requests(8, 2, tenant=tenant, priority=-9), steps=2)
    assert all(one.output for one in live)
    assert all(one.computed in (0, before[one]) for one in batch)
    simulation.drain()
    assert len(simulation.finished) == 38


@pytest.mark.parametrize(("streams", "part"), [(0, 8), (1, 2), (3, 2)])
def test_batch_work_takes_only_its_part_of_a_step_and_less_beside_live_streams(streams, part):
    simulation = busy_with(live := requests(streams), slots=64, blocks=400)
    batch = [sequence_of([index] * 14, 10, priority=BATCH_PRIORITY) for index in range(20)]
    add(simulation, batch, steps=0)
    for _ in range(10):
        before = sum(one.computed for one in batch)
        simulation.step()
        assert sum(one.computed for one in batch) - before == part
    assert [len(one.output) for one in live] == [12] * streams


def test_batch_work_stays_slow_for_a_while_after_a_live_request(monkeypatch):
    monkeypatch.setattr("tokenbus.stages.executor.scheduler.scheduler.LIVE_STEPS", 6)
    batch = [sequence_of([index] * 400, 1, priority=BATCH_PRIORITY) for index in range(2)]
    simulation = busy_with(batch, steps=1, slots=64, blocks=400)
    add(simulation, [sequence_of([9], 1)], steps=0)
    parts = []
    for _ in range(10):
        before = sum(one.computed for one in batch)
        simulation.step()
        parts.append(sum(one.computed for one in batch) - before)
    assert parts == [0, 0, 2, 2, 2, 2, 2, 8, 8, 8]


def test_batch_work_leaves_the_prefixes_of_live_requests_in_the_cache():
    simulation = Simulation(blocks=16, slots=1)
    simulation.drain(sequence_of([9] * 13))
    simulation.drain(*(sequence_of([index] * 13, priority=BATCH_PRIORITY) for index in range(9)))
    simulation.drain(again := sequence_of([9] * 13))
    assert again.cached_tokens == 12
