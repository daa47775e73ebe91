"""The scheduler with recurrent states, against a simulated device in which a state is its whole prefix."""

from hypothesis import given
from hypothesis import strategies as st

from tests.stages.executor.harness import make_job
from tests.stages.executor.scheduler.test_scheduler import (
    BLOCK,
    MAX_OUTPUT,
    MAX_PROMPT,
    REQUEST,
    Simulation,
    assert_each_as_alone,
    sequence_of,
)
from tests.support.properties import tried
from tokenbus.cli.bench.workloads import WORKLOADS
from tokenbus.schemas.model import Markers, ModelCard
from tokenbus.stages.executor.kv_cache.block_pool import BlockPool
from tokenbus.stages.executor.kv_cache.hybrid import HybridCacheManager
from tokenbus.stages.executor.scheduler.plan import Limits
from tokenbus.stages.executor.scheduler.scheduler import Scheduler
from tokenbus.stages.executor.scheduler.sequence import Sequence

STATE = 2
CARD = ModelCard(
    name="",
    source="",
    vocab_size=99,
    max_model_len=512,
    eos_token_ids=(7,),
    markers=Markers(start=(8,), end=(9,), force=(9,)),
    tool_format=None,
)


class HybridSimulation(Simulation):
    """A block's first cell stands for its part of a state, which so overwrites KV, and is overwritten."""

    def __init__(self, blocks=64, **sizes):
        super().__init__(max(blocks, (MAX_PROMPT + MAX_OUTPUT) // BLOCK + 2 * STATE), **sizes)
        kv = HybridCacheManager(self.pool, STATE, BLOCK, CARD, lookahead=self.lookahead)
        self.scheduler = Scheduler(kv, self.limits, drafts=self.drafts)
        self.states, self.dirty = {}, set(range(self.pool.count))

    def forward(self, plan):
        for sources, targets in plan.copies:
            for index, target in enumerate(targets):
                self.cache[target, 0] = self.cache[sources[index], 0] if sources else None
            self.dirty = self.dirty | set(targets) if sources else self.dirty - set(targets)
        self.states |= {new.slot: new.state_blocks for new in plan.admitted}
        known = self.tokens | {new.slot: new.job.input_ids + new.output for new in plan.admitted}
        starts = {chunk.slot: len(known[chunk.slot]) - 1 for chunk in plan.decodes}
        starts |= {chunk.slot: chunk.start for chunk in plan.prefills}
        for slot, start in starts.items():
            for index, block in enumerate(self.states[slot]):
                assert not start or self.cache[block, 0] == ("state", index, known[slot][:start])
                self.dirty.add(block)
        launched = super().forward(plan)
        for chunk in plan.decodes + plan.prefills:
            end = -1 if chunk.samples else chunk.start + chunk.length
            for index, block in enumerate(self.states[chunk.slot]):
                self.cache[block, 0] = ("state", index, self.tokens[chunk.slot][:end])
            assert self.table[0, chunk.slot, starts[chunk.slot] // BLOCK] not in self.dirty
        return launched


@tried(300)
@given(
    st.builds(
        HybridSimulation,
        blocks=st.integers(10, 24),
        slots=st.integers(1, 5),
        step_tokens=st.integers(1, 20),
        drafts=st.sampled_from([0, 3]),
        lookahead=st.integers(0, 1),
        reserve=st.integers(0, 6),
    ),
    st.lists(REQUEST | st.just("step") | st.integers(0, 9), min_size=8, max_size=40),
)
def test_every_sequence_goes_on_from_its_own_state(simulation, events):
    assert_each_as_alone(simulation, events)


def cached_in_turn(*prompts):
    simulation, sequences = HybridSimulation(), [sequence_of(prompt) for prompt in prompts]
    for sequence in sequences:
        simulation.drain(sequence)
    return [sequence.cached_tokens for sequence in sequences]


def test_the_next_turn_hits_when_a_block_ends_inside_the_thinking_that_it_drops():
    assert cached_in_turn([1] * 7 + [8, 2, 9, 2], [1] * 7 + [3] * 9) == [0, 4]


def test_a_system_prompt_serves_the_second_request():
    assert cached_in_turn(*([1] * 9 + [7] + [user] * 9 + [7, 8] for user in (2, 3))) == [0, 8]


def test_a_prefix_that_two_prompts_have_shared_serves_the_third():
    assert cached_in_turn(*([1] * 9 + [user] * 9 for user in (2, 3, 4))) == [0, 0, 8]


def test_a_snapshot_outlasts_the_traffic_that_passes_during_a_long_reply():
    simulation, chat = HybridSimulation(blocks=40), sequence_of([1] * 9, 60)
    simulation.scheduler.add(chat)
    for other in range(18):
        simulation.scheduler.add(sequence_of([10 + other] * 5, 1))
        for _ in range(3):
            simulation.step()
    simulation.drain()
    simulation.drain(next_turn := sequence_of([1] * 12))
    assert next_turn.cached_tokens == 8


def test_waiting_for_a_snapshot_preempts_nobody():
    simulation = HybridSimulation()
    simulation.scheduler.add(sequence_of([2], 9))
    simulation.step()
    urgent = [sequence_of([1] * 9, priority=1) for _ in range(2)]
    simulation.drain(*urgent)
    assert (urgent[1].cached_tokens, simulation.scheduler.preemptions) == (8, 0)


def test_most_of_the_agent_workload_comes_from_the_cache():
    """With the sizes of Qwen3.5-27B in 36 GiB."""
    workload, kv = WORKLOADS["agent"], HybridCacheManager(BlockPool(9216), 41, 64, CARD)
    scheduler = Scheduler(kv, Limits(256, 8192, 16384, 64))
    jobs = [make_job(body["prompt"], workload.output_tokens) for body in workload.bodies([], {})]
    sequences = [Sequence(job.rid, job, seed=0) for job in jobs]
    next_turn = {one: sequences[at] for at, one in enumerate(sequences, 1) if at % workload.turns}
    for sequence in sequences[:: workload.turns]:
        scheduler.add(sequence)
    while scheduler.running or scheduler.waiting:
        plan = scheduler.plan()
        for chunk in (chunk for chunk in plan.decodes + plan.prefills if chunk.samples):
            scheduler.update(sequence := scheduler.by_epoch[chunk.epoch], chunk, [0])
            if sequence.length == sequence.max_len:
                scheduler.remove(sequence)
                if sequence in next_turn:
                    scheduler.add(next_turn[sequence])
    assert sum(one.cached_tokens for one in sequences) > 0.85 * sum(one.prompt_len for one in sequences)
