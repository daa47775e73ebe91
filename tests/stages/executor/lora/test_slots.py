"""The scheduler, with more adapters than the device has LoRA slots for."""

from hypothesis import given
from hypothesis import strategies as st

from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.params import StopParams
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.stages.executor.kv_cache.block_pool import BlockPool
from tokenbus.stages.executor.kv_cache.manager import KVCacheManager
from tokenbus.stages.executor.lora.slots import LoraSlots
from tokenbus.stages.executor.scheduler.plan import Limits
from tokenbus.stages.executor.scheduler.scheduler import Scheduler
from tokenbus.stages.executor.scheduler.sequence import NO_SLOT, Sequence


class Bench:
    def __init__(self, loras, slots=8, blocks=64):
        self.scheduler = Scheduler(
            KVCacheManager(BlockPool(blocks), [0], 4), Limits(slots, 16, 64, 4), LoraSlots(loras)
        )
        self._device = [None] * loras

    def add(self, name, tokens, priority=0, tenant=""):
        job = TokenizedGenerateReqInput(
            rid="",
            route="",
            input_ids=[1, 2, 3],
            samples=[],
            stop=StopParams(max_tokens=tokens),
            priority=priority,
            tenant=tenant,
            adapter=name and Adapter(name="any", path="any", digest=name),
        )
        self.scheduler.add(sequence := Sequence("", job, 0))
        return sequence

    def step(self):
        """Checks that every chunk finds its own adapter in its LoRA slot."""
        plan = self.scheduler.plan()
        for sequence in plan.admitted:
            if sequence.job.adapter:
                self._device[sequence.lora_slot] = sequence.job.adapter
        for chunk in plan.decodes + plan.prefills:
            sequence = self.scheduler.by_epoch[chunk.epoch]
            assert sequence.job.adapter in (None, self._device[sequence.lora_slot])
            if chunk.samples:
                self.scheduler.update(sequence, chunk, [0])
                if sequence.length == sequence.max_len:
                    self.scheduler.remove(sequence)
        return plan


REQUESTS = st.tuples(st.sampled_from([None, *"abcde"]), st.integers(1, 12), st.integers(0, 2))


@given(st.integers(1, 3), st.integers(1, 6), st.integers(4, 12), st.lists(st.lists(REQUESTS, max_size=4)))
def test_every_sequence_finishes_and_no_step_is_idle(loras, slots, blocks, waves):
    bench, sequences = Bench(loras, slots, blocks), []
    for wave in waves:
        sequences += [bench.add(*request) for request in wave]
        bench.step()
    while bench.scheduler.running or bench.scheduler.waiting:
        plan = bench.step()
        assert plan.decodes or plan.prefills
    assert all(one.length == one.max_len for one in sequences)


def test_a_stream_of_requests_for_loaded_adapters_does_not_starve_another():
    bench = Bench(loras=2)
    for step in range(16):
        bench.add("ab"[step % 2], 5)
        if step == 4:
            late = bench.add("c", 1)
        bench.step()
    assert late.output


def test_the_base_model_and_other_slots_pass_one_that_waits():
    bench = Bench(loras=2)
    bench.add("short", 20), bench.add("long", 50)
    behind = [bench.add(name, 9) for name in ("late", "short", "long", None)]
    bench.step()
    assert [one.slot != NO_SLOT for one in behind] == [False, False, True, True]


def test_no_priority_takes_a_slot_from_another_tenant():
    bench = Bench(loras=1)
    low = bench.add("a", 50, tenant="one")
    bench.step()
    bench.add("b", 9, priority=1, tenant="another")
    bench.step()
    assert bench.scheduler.running == [low]


def test_a_higher_priority_takes_a_slot_from_lower_ones_only():
    bench = Bench(loras=2)
    low, mixed, high = bench.add("a", 50), bench.add("b", 50), bench.add("b", 50, priority=5)
    bench.step()
    urgent = bench.add("c", 9, priority=1)
    bench.step()
    assert [one.slot != NO_SLOT for one in (low, mixed, high, urgent)] == [False, True, True, True]
