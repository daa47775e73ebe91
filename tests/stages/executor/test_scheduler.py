"""The scheduler alone, under any arrivals and aborts, against a simulated device.

The device stores the whole prefix in each cache position. So a step reads the right KV exactly when
every earlier position of its sequence holds that sequence's own prefix.
"""

import zlib

from hypothesis import given
from hypothesis import strategies as st

from tests.properties import tried
from tests.stages.executor.harness import make_job
from tokenbus.stages.executor.blocks import BlockPool
from tokenbus.stages.executor.scheduler import Scheduler
from tokenbus.stages.executor.sequence import NO_SLOT, Sequence
from tokenbus.stages.executor.speculation import NgramProposer, accepted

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


class Simulation:
    def __init__(self, blocks=16, slots=4, step_tokens=16, drafts=0, reserve=0):
        self.pool, self.step_tokens = BlockPool(blocks, BLOCK, reserve=reserve), step_tokens
        self.scheduler = Scheduler(self.pool, slots, step_tokens, NgramProposer(drafts) if drafts else None)
        self.cache, self.table, self.tokens, self.in_flight, self.finished = {}, {}, {}, [], []

    def step(self):
        plan = self.scheduler.plan()
        launched = self.forward(plan)
        self.settle()
        self.in_flight = launched
        if self.scheduler.proposer:
            self.settle()
        held = {block for sequence in self.scheduler.running for block in sequence.blocks}
        assert len(held) + self.pool.free == self.pool.count
        return plan

    def forward(self, plan):
        chunks = plan.decodes + plan.prefills
        assert sum(chunk.length for chunk in chunks) <= self.step_tokens
        assert len({chunk.slot for chunk in chunks}) == len(chunks)
        self.table |= {(slot, index): block for slot, index, block in plan.new_blocks}
        self.tokens |= {sequence.slot: sequence.tokens() for sequence in plan.admitted}

        def place(chunk, position):
            return self.table[chunk.slot, position // BLOCK], position % BLOCK

        for chunk in chunks:
            if chunk.samples:
                self.tokens[chunk.slot][chunk.start + chunk.length - len(chunk.drafts) :] = chunk.drafts
            for position in range(chunk.start, chunk.start + chunk.length):
                self.cache[place(chunk, position)] = self.tokens[chunk.slot][: position + 1]
        launched = []
        for chunk in chunks:
            tokens, end = self.tokens[chunk.slot], chunk.start + chunk.length
            assert all(self.cache[place(chunk, at)] == tokens[: at + 1] for at in range(end))
            if chunk.samples:
                first = end - chunk.samples + 1
                sampled = [next_token(tokens[:length]) for length in range(first, end + 1)]
                tokens[first:] = sampled
                launched.append((chunk, sampled))
        return launched

    def settle(self):
        for chunk, sampled in self.in_flight:
            if chunk.live:
                self.scheduler.settle(chunk.sequence, accepted(chunk.drafts, sampled, frozenset()))
                if chunk.sequence.length >= chunk.sequence.max_len:
                    self.scheduler.remove(chunk.sequence)
                    self.finished.append(chunk.sequence)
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
    st.integers(-1, 1),
)


@tried(250)
@given(
    st.builds(
        Simulation,
        blocks=st.integers(6, 14),
        slots=st.integers(1, 5),
        step_tokens=st.integers(1, 20),
        drafts=st.sampled_from([0, 3]),
        reserve=st.integers(0, 6),
    ),
    st.lists(REQUEST | st.just("step") | st.integers(0, 9), min_size=8, max_size=40),
)
def test_every_sequence_gets_the_output_that_it_would_get_alone(simulation, events):
    scheduler, expected = simulation.scheduler, []
    for event in events:
        live = scheduler.running + scheduler.waiting
        if event == "step":
            simulation.step()
            simulation.step()
        elif isinstance(event, tuple):
            prompt, max_tokens, priority = event
            expected.append(sequence_of(prompt, max_tokens, priority=priority))
            scheduler.add(expected[-1])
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
