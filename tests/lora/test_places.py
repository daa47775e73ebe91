"""The scheduler, with more adapters than the device has places for."""

from hypothesis import given
from hypothesis import strategies as st

from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.params import StopParams
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.stages.executor.blocks import BlockPool
from tokenbus.stages.executor.lora.places import Places
from tokenbus.stages.executor.scheduler import Scheduler
from tokenbus.stages.executor.sequence import NO_SLOT, Sequence


class Bench:
    def __init__(self, places, slots=8, blocks=64):
        self.scheduler = Scheduler(BlockPool(blocks, 4), slots, 16, places=Places(places))
        self._device = [None] * places

    def add(self, name, tokens, priority=0):
        job = TokenizedGenerateReqInput(
            rid="",
            route="",
            input_ids=[1, 2, 3],
            samples=[],
            stop=StopParams(max_tokens=tokens),
            priority=priority,
            adapter=name and Adapter(name="any", path="any", digest=name),
        )
        self.scheduler.add(sequence := Sequence("", job, 0))
        return sequence

    def step(self):
        """Checks that every chunk finds its own adapter at its place."""
        plan = self.scheduler.plan()
        for sequence in plan.admitted:
            if sequence.job.adapter:
                self._device[sequence.place] = sequence.job.adapter
        for chunk in plan.decodes + plan.prefills:
            sequence = chunk.sequence
            assert sequence.job.adapter in (None, self._device[sequence.place])
            if chunk.samples:
                self.scheduler.settle(sequence, [0])
                if sequence.length == sequence.max_len:
                    self.scheduler.remove(sequence)
        return plan


REQUESTS = st.tuples(st.sampled_from([None, *"abcde"]), st.integers(1, 12), st.integers(0, 2))


@given(st.integers(1, 3), st.integers(1, 6), st.integers(4, 12), st.lists(st.lists(REQUESTS, max_size=4)))
def test_every_sequence_finishes_and_no_step_is_idle(places, slots, blocks, waves):
    bench, sequences = Bench(places, slots, blocks), []
    for wave in waves:
        sequences += [bench.add(*request) for request in wave]
        bench.step()
    while bench.scheduler.running or bench.scheduler.waiting:
        plan = bench.step()
        assert plan.decodes or plan.prefills
    assert all(one.length == one.max_len for one in sequences)


def test_a_stream_of_requests_for_placed_adapters_does_not_starve_another():
    bench = Bench(places=2)
    for step in range(16):
        bench.add("ab"[step % 2], 5)
        if step == 4:
            late = bench.add("c", 1)
        bench.step()
    assert late.output


def test_the_base_model_and_other_places_pass_one_that_waits():
    bench = Bench(places=2)
    bench.add("short", 20), bench.add("long", 50)
    behind = [bench.add(name, 9) for name in ("late", "short", "long", None)]
    bench.step()
    assert [one.slot != NO_SLOT for one in behind] == [False, False, True, True]


def test_a_higher_priority_takes_a_place_from_lower_ones_only():
    bench = Bench(places=2)
    low, mixed, high = bench.add("a", 50), bench.add("b", 50), bench.add("b", 50, priority=5)
    bench.step()
    urgent = bench.add("c", 9, priority=1)
    bench.step()
    assert [one.slot != NO_SLOT for one in (low, mixed, high, urgent)] == [False, True, True, True]
