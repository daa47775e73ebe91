"""The scheduler alone, under any arrivals and aborts, against a simulated device.

The device stores the whole prefix in each cache position. So a step reads the right KV exactly when
every position that it attends to holds that sequence's own prefix. The device knows only what plans tell it,
and each plan reaches it as msgpack.
"""

import math
import zlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.stages.executor.harness import make_job
from tests.support.properties import tried
from tokenbus.schemas.control import Progress
from tokenbus.schemas.params import BATCH_PRIORITY
from tokenbus.stages.executor.io.commands import Past
from tokenbus.stages.executor.kv_cache.block_pool import BlockPool
from tokenbus.stages.executor.kv_cache.manager import KVCacheManager
from tokenbus.stages.executor.kv_cache.specs import CacheGroups, CacheSpec
from tokenbus.stages.executor.scheduler import plan as plan_module
from tokenbus.stages.executor.scheduler.drafts import DraftPolicy
from tokenbus.stages.executor.scheduler.plan import Limits, Outlook, StepPlan
from tokenbus.stages.executor.scheduler.policy import GROUP, REACH, ArrivalOrder
from tokenbus.stages.executor.scheduler.scheduler import Scheduler
from tokenbus.stages.executor.scheduler.sequence import NO_SLOT, Sequence

BLOCK, MAX_PROMPT, MAX_OUTPUT = 4, 14, 10


def next_token(prefix):
    return zlib.crc32(bytes(prefix)) % 7 % 2


def alone(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def sequence_of(prompt, max_tokens=4, **fields):
    job = make_job(prompt, max_tokens, **fields)
    return Sequence(job.rid, job, seed=0)


def samples_of(n, prompt, max_tokens=4, **fields):
    job = make_job(prompt, max_tokens, **fields)
    return [Sequence(f"{job.rid}-{index}", job, seed=0) for index in range(n)]


def groups_of(*windows):
    return CacheGroups([CacheSpec(1, 1, window) for window in windows])


class Simulation:
    def __init__(
        self, blocks=16, slots=4, step_tokens=16, drafts=0, reserve=0, windows=(0,), lookahead=0, paced=None
    ):
        groups, self.limits = groups_of(*windows), Limits(slots, step_tokens, 512, BLOCK, drafts, 0, 8, paced)
        least = groups.most_blocks(MAX_PROMPT + MAX_OUTPUT, BLOCK, step_tokens)
        self.pool, self.windows = BlockPool(max(blocks, least), min(reserve, blocks)), groups.windows
        self.lookahead, self.drafts = lookahead, DraftPolicy(drafts, lambda rows, *_: math.hypot(rows, 64))
        kv = KVCacheManager(self.pool, self.windows, BLOCK, lookahead=lookahead)
        self.scheduler = Scheduler(kv, self.limits, drafts=self.drafts)
        self.cache, self.table, self.tokens, self.in_flight, self.finished = {}, {}, {}, [], []
        self.head_cache = {}
        self.outlook = lambda sequence: Outlook(promising=True, certain=0)

    def step(self):
        plan = msgspec.msgpack.decode(msgspec.msgpack.encode(self.scheduler.plan()), type=StepPlan)
        launched = self.forward(plan)
        self.settle()
        self.in_flight = launched
        held = {block for one in self.scheduler.running for run in one.blocks.runs for block in run.blocks}
        held |= {block for one in self.scheduler.running for block in one.blocks.state}
        assert len(held) + self.pool.free == self.pool.count
        assert self.scheduler.waiting_tokens == sum(one.expected_tokens for one in self.scheduler.waiting)
        return plan

    def forward(self, plan):
        chunks = plan.decodes + plan.prefills
        assert sum(chunk.length for chunk in chunks) <= self.limits.step_tokens
        assert len({chunk.slot for chunk in chunks}) == len(chunks)
        for slot in plan.freed:
            del self.tokens[slot]
        self.tokens |= {new.slot: new.job.input_ids + new.output for new in plan.admitted}
        self.table |= {entry[:3]: entry.block for entry in plan.new_blocks}

        def cell(group, chunk, position):
            return self.table[group, chunk.slot, position // BLOCK], position % BLOCK

        views = {}
        for chunk in chunks:
            known = self.tokens[chunk.slot]
            start = len(known) - 1 if chunk in plan.decodes else chunk.start
            views[chunk] = tokens, rows = (
                known + [0] * (chunk.samples - 1),
                range(start, start + chunk.length),
            )
            for group in range(len(self.windows)):
                self.cache |= {cell(group, chunk, at): (group, tokens[: at + 1]) for at in rows}
        launched = []
        for chunk, (tokens, rows) in views.items():
            for group, window in enumerate(self.windows):
                seen = range(max(rows.start - window + 1, 0) if window else 0, rows.stop)
                assert all(self.cache[cell(group, chunk, at)] == (group, tokens[: at + 1]) for at in seen)
            if chunk.samples:
                new = [next_token(self.tokens[chunk.slot])]
                while len(new) < chunk.samples and new[-1] == 0:  # Every draft is 0.
                    new.append(next_token(self.tokens[chunk.slot] + new))
                self.tokens[chunk.slot] += new
                launched.append((chunk, new))
        if self.lookahead:  # A head's KV, which has the next token too, follows the sampling.
            for chunk, (_, rows) in views.items():
                self.head_cache |= {cell(0, chunk, at): self.tokens[chunk.slot][: at + 2] for at in rows}
            for chunk, _ in launched:
                known = self.tokens[chunk.slot]
                if not self.windows[0]:
                    assert all(
                        self.head_cache[cell(0, chunk, at)] == known[: at + 2] for at in range(len(known) - 1)
                    )
        return launched

    def settle(self):
        for chunk, tokens in self.in_flight:
            if sequence := self.scheduler.by_epoch.get(chunk.epoch):
                sequence.outlook = self.outlook(sequence)
                self.scheduler.update(sequence, chunk, tokens)
                if sequence.length >= sequence.max_len:
                    self.scheduler.remove(sequence)
                    self.finished.append(sequence)
        self.in_flight = []

    def drain(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("the scheduler stopped making progress")


REQUEST = st.tuples(
    st.builds(
        lambda same, rest: ([0] * same + rest)[:MAX_PROMPT], st.integers(1, 12), st.lists(st.integers(0, 1))
    ),
    st.integers(1, MAX_OUTPUT),
    st.sampled_from([-1, 0, 1, BATCH_PRIORITY]),
    st.sampled_from("aaab"),
    st.sampled_from([1, 1, 1, 4]),
)


@tried(400)
@given(
    st.builds(
        Simulation,
        blocks=st.integers(6, 14),
        slots=st.integers(1, 5),
        step_tokens=st.integers(1, 20),
        drafts=st.sampled_from([0, 3]),
        lookahead=st.integers(0, 1),
        reserve=st.integers(0, 6),
        windows=st.lists(st.sampled_from([0, 0, 1, 3, 6]), min_size=1, max_size=3),
    ),
    st.lists(REQUEST | st.just("step") | st.integers(0, 9), min_size=8, max_size=40),
)
def test_every_sequence_gets_the_output_that_it_would_get_alone(simulation, events):
    assert_each_as_alone(simulation, events)


def assert_each_as_alone(simulation, events):
    scheduler, expected = simulation.scheduler, []
    for event in events:
        live = scheduler.running + scheduler.waiting
        if event == "step":
            simulation.step()
            simulation.step()
        elif isinstance(event, tuple):
            prompt, max_tokens, priority, tenant, n = event
            for sequence in samples_of(n, prompt, max_tokens, priority=priority, tenant=tenant):
                expected.append(sequence)
                scheduler.add(sequence)
        elif event < len(live):
            scheduler.remove(live[event])
            expected.remove(live[event])
    simulation.drain()
    assert sorted(simulation.finished, key=id) == sorted(expected, key=id)
    for sequence in expected:
        assert sequence.output == alone(sequence.job.input_ids, sequence.job.stop.max_tokens)
    assert simulation.pool.free == simulation.pool.count


def test_decodes_go_on_while_a_long_prompt_is_prefilled():
    simulation = Simulation(step_tokens=5)
    simulation.scheduler.add(sequence_of([1], 20))
    simulation.step()
    simulation.scheduler.add(sequence_of([0] * 10))
    plans = [simulation.step() for _ in range(3)]
    assert [(len(plan.decodes), plan.prefills[0].length) for plan in plans] == [(1, 4), (1, 4), (1, 2)]


def test_samples_of_one_prompt_share_its_blocks_from_the_first_step():
    simulation, twins = Simulation(), [sequence_of([1] * 9) for _ in range(3)]
    for sequence in twins:
        simulation.scheduler.add(sequence)
    assert [chunk.length for chunk in simulation.step().prefills] == [9, 1, 1]


def test_output_is_cached_for_the_next_turn_but_not_for_another_salt():
    simulation, first = Simulation(), sequence_of([1] * 5, 9)
    simulation.drain(first)
    again, salted = sequence_of(first.tokens()), sequence_of(first.tokens(), cache_salt="other")
    simulation.drain(again, salted)
    assert (again.cached_tokens, salted.cached_tokens) == (12, 0)


def test_the_reserve_is_touched_for_running_sequences_and_not_for_old_prefixes():
    simulation = Simulation(blocks=16, reserve=10)
    for first in range(8):
        simulation.drain(sequence_of([first] * 8))
    assert {block for block, _ in simulation.cache} == set(range(6))
    together = [sequence_of([first] * 8) for first in range(8, 12)]
    simulation.drain(*together)
    assert {block for block, _ in simulation.cache} == set(range(12))
    assert not any(sequence.preemptions for sequence in together)


def test_a_higher_priority_takes_the_slot_of_a_lower_one():
    simulation, low, high = Simulation(slots=1), sequence_of([0], 9), sequence_of([1], priority=1)
    simulation.scheduler.add(low)
    simulation.step()
    simulation.drain(high)
    assert simulation.finished == [high, low]
    assert (low.preemptions, low.slot) == (1, NO_SLOT)


def test_a_window_holds_only_its_own_blocks_however_long_the_sequence():
    simulation, held = Simulation(blocks=6, step_tokens=4, windows=(8,)), []
    simulation.scheduler.add(sequence := sequence_of([1] * 100, 100))
    while not simulation.finished:
        simulation.step()
        held.append(simulation.pool.count - simulation.pool.free)
    assert sequence.output == alone([1] * 100, 100)
    assert max(held) == 3


def test_a_prefix_is_found_although_its_windows_have_moved_on():
    simulation, first = Simulation(blocks=40, windows=(0, 4)), sequence_of([1] * 5, 20)
    simulation.drain(first)
    longer, shorter = sequence_of(first.tokens()), sequence_of([*first.tokens()[:13], 7])
    simulation.drain(longer, shorter)
    assert (longer.cached_tokens, shorter.cached_tokens) == (24, 12)


@pytest.mark.parametrize(
    ("full", "sliding", "layers_per_group", "groups"),
    [(36, 0, 36, 1), (12, 12, 12, 2), (4, 22, 4, 7), (8, 9, 3, 6)],
)
def test_layers_are_grouped_with_little_padding(full, sliding, layers_per_group, groups):
    made = groups_of(*[128] * sliding, *[0] * full)
    assert (made.layers_per_group, len(made)) == (layers_per_group, groups)
    assert len(set(made.places)) == full + sliding
    assert [made.windows[group] for group, _ in made.places] == [128] * sliding + [0] * full


def test_a_step_attends_to_no_more_than_its_scratch_space_allows(monkeypatch):
    monkeypatch.setattr(plan_module, "MAX_DECODE_CONTEXT", 1)
    simulation, twins = Simulation(blocks=80, step_tokens=256), [sequence_of([1] * 200) for _ in range(4)]
    for sequence in twins:
        simulation.scheduler.add(sequence)
    assert max(len(simulation.step().decodes) for _ in range(20)) == 512 // 200
    assert simulation.finished == twins


@pytest.mark.parametrize(("accepted", "rows"), [(10, [1, 1, 1, 1]), (90, [4, 1, 1, 1])])
def test_drafts_get_rows_only_if_the_whole_step_gains(accepted, rows):
    simulation, sequences = Simulation(drafts=3), [sequence_of([at], MAX_OUTPUT) for at in range(4)]
    simulation.outlook = lambda sequence: Outlook(promising=sequence is sequences[0], certain=0)
    for _ in range(99):
        simulation.drafts.record(100, accepted)
    for sequence in sequences:
        simulation.scheduler.add(sequence)
    *_, plan = (simulation.step() for _ in range(3))
    assert [chunk.length for chunk in plan.decodes] == rows


def served(keys):
    """The indices of these arrivals, in the order of their turns."""
    arrivals = ArrivalOrder()
    turns = [arrivals.turn(key) for key in keys]
    assert len(set(turns)) == len(turns)
    return sorted(range(len(keys)), key=turns.__getitem__)


def test_those_with_one_key_go_together():
    assert served(["a", None, "b", "a", None, "b"]) == [0, 3, 1, 2, 5, 4]


def test_one_key_cannot_keep_others_waiting():
    assert served(["a", None] + ["a"] * 1000).index(1) == GROUP
    assert served(["a", *map(str, range(REACH)), "a"])[-1] == REACH + 1


@given(st.lists(st.none() | st.sampled_from("abc"), max_size=300))
def test_those_with_one_key_or_none_keep_their_order(keys):
    order = served(keys)
    for key in set(keys):
        own = [index for index in order if keys[index] == key]
        assert own == sorted(own)


@pytest.mark.parametrize(
    ("output", "received_time", "priority", "displaces"),
    [([1], 1.0, 0, True), ([1], 3.0, 0, False), ([], 1.0, 0, False), ([1], 1.0, -1, False)],
)
def test_an_interrupted_stream_displaces_only_a_later_request(output, received_time, priority, displaces):
    simulation, running = Simulation(slots=1), sequence_of([0, 1], 8, received_time=2.0)
    simulation.scheduler.add(running)
    simulation.step()
    resumed = sequence_of([1, 0], 8, received_time=received_time, priority=priority)
    resumed.resume(Past(list(output), Progress(rid=resumed.rid)))
    simulation.scheduler.add(resumed)
    simulation.step()
    assert simulation.scheduler.running == [resumed if displaces else running]
