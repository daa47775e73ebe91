"""Decides what runs in each step. It knows neither torch nor the bus.

One token budget a step goes first to decoding sequences, then to the prefill in progress, then to new
ones. A sequence is admitted with blocks for all that it has so far and grows a block at a time. When
none is left, the lowest-ranked sequence is preempted, and later recomputed. The pool holds any single
sequence, so the highest-ranked one always advances.

A step may be planned before the previous one is settled: its tokens are counted, though not yet known.
"""

import bisect
from operator import attrgetter

from tokenbus.stages.executor.arrivals import Arrivals
from tokenbus.stages.executor.blocks import BlockPool
from tokenbus.stages.executor.lora.places import Places
from tokenbus.stages.executor.plan import Chunk, StepPlan
from tokenbus.stages.executor.sequence import NO_SLOT, Sequence
from tokenbus.stages.executor.speculation import Proposer
from tokenbus.stages.executor.tiles import TileAllowance

_rank = attrgetter("rank")
_HEAD_START = 1 << 48
"""A stream that has lost its executor goes before those that have not begun."""


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        slots: int,
        step_tokens: int,
        proposer: Proposer | None = None,
        places: Places | None = None,
        tiles: TileAllowance | None = None,
    ) -> None:
        self.pool = pool
        self.proposer = proposer
        self.running: list[Sequence] = []  # both in order of rank
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self._places = places
        self._tiles = tiles
        self._step_tokens = step_tokens
        self._free_slots = list(reversed(range(slots)))
        self._arrivals = Arrivals()

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    def add(self, sequence: Sequence) -> None:
        head_start = _HEAD_START if sequence.taken_over else 0
        sequence.rank = (-sequence.job.priority, self._arrivals.place(sequence.job.routing_key) - head_start)
        bisect.insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot == NO_SLOT:
            del self.waiting[bisect.bisect_left(self.waiting, sequence.rank, key=_rank)]
        else:
            self._vacate(sequence)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt_last()

    def plan(self) -> StepPlan:
        plan = StepPlan([], [], [], [])
        self._make_way_for_priority()
        before = self.preemptions
        decoding, prefilling = self._grow(plan)
        short_of_blocks = self.preemptions > before

        budget = self._step_tokens - len(decoding)
        for sequence in decoding:
            drafts = self._draft(plan, sequence, budget) if self.proposer else ()
            budget -= len(drafts)
            rows = 1 + len(drafts)
            chunk = Chunk(sequence, sequence.tenancy, sequence.slot, sequence.computed, rows, rows, drafts)
            plan.decodes.append(chunk)
            sequence.computed += 1
            sequence.in_flight += 1
        for sequence in prefilling:
            budget -= self._prefill(plan, sequence, budget)
        while budget > 0 and self.waiting and not short_of_blocks and self._admit(plan):
            budget -= self._prefill(plan, plan.admitted[-1], budget)
        return plan

    def settle(self, sequence: Sequence, tokens: list[int]) -> None:
        """Take a live chunk's result: its accepted drafts, then one more token."""
        sequence.output += tokens
        sequence.in_flight -= 1
        sequence.computed += len(tokens) - 1
        if sequence.length >= (sequence.shared_blocks + 1) * self.pool.block_size:
            self.pool.share(sequence)

    def _grow(self, plan: StepPlan) -> tuple[list[Sequence], list[Sequence]]:
        """Sort the running into decoding and prefilling, and find each decoding one room for a token."""
        decoding, prefilling, block_size = [], [], self.pool.block_size
        for sequence in self.running:  # preemption only shortens it from the end
            length = sequence.prompt_len + len(sequence.output) + sequence.in_flight
            if length >= sequence.max_len:
                continue
            if length - sequence.computed > 1:
                prefilling.append(sequence)
                continue
            if length > len(sequence.blocks) * block_size:
                while not self.pool.free and sequence.slot != NO_SLOT:
                    self._preempt_last()
                if sequence.slot == NO_SLOT:
                    break
                self._extend(plan, sequence, length)
            decoding.append(sequence)
        return decoding, prefilling

    def _draft(self, plan: StepPlan, sequence: Sequence, budget: int) -> tuple[int, ...]:
        """Drafts use what is to spare: they never cause a preemption."""
        assert self.proposer is not None
        room = (len(sequence.blocks) + self.pool.free) * self.pool.block_size
        most = min(budget, min(room, sequence.max_len - 1) - sequence.length)
        drafts = self.proposer.propose(sequence, most) if most > 0 else ()
        self._extend(plan, sequence, sequence.length + len(drafts))
        return drafts

    def _prefill(self, plan: StepPlan, sequence: Sequence, budget: int) -> int:
        owed = sequence.length - sequence.computed
        rows = taken = min(owed, budget)
        if (
            self._tiles
            and (rows := self._tiles.fit(plan, sequence.job.tiles, sequence.computed, rows)) < taken
        ):
            taken = budget  # Those behind it wait, as for any long prompt, and may then share its blocks.
        if rows > 0:
            samples = int(rows == owed)
            plan.prefills.append(
                Chunk(sequence, sequence.tenancy, sequence.slot, sequence.computed, rows, samples)
            )
            sequence.computed += rows
            sequence.in_flight += samples
            # Each layer writes the whole step's KV before it attends, so this very step can use them.
            self.pool.share(sequence)
        return taken

    def _cached_prefix_if_fits(self, sequence: Sequence) -> list[int] | None:
        if not self._free_slots:
            return None
        # Logits are needed before the next token, and before each prompt token that is to be reported.
        reports = sequence.next_prompt_logprob < sequence.prompt_len
        needs_logits_for = sequence.next_prompt_logprob if reports else sequence.length
        cached = self.pool.cached_prefix(sequence, max(needs_logits_for - 1, 0))
        missing = self.pool.blocks_for(sequence.length) - len(cached)
        return cached if missing <= self.pool.free_besides(cached) else None

    def _next_in_line(self) -> int | None:
        return self._places.next_in_line(self.waiting) if self._places else 0

    def _admit(self, plan: StepPlan) -> bool:
        turn = self._next_in_line()
        if turn is None or (cached := self._cached_prefix_if_fits(self.waiting[turn])) is None:
            return False
        sequence = self.waiting.pop(turn)
        if self._places:
            self._places.hold(sequence)
        self.pool.hold(cached)
        sequence.slot, sequence.blocks, sequence.shared_blocks = self._free_slots.pop(), cached, len(cached)
        sequence.computed = len(cached) * self.pool.block_size
        if sequence.preemptions == 0:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_len)
        plan.new_blocks.extend((sequence.slot, index, block) for index, block in enumerate(cached))
        self._extend(plan, sequence, sequence.length)
        bisect.insort(self.running, sequence, key=_rank)
        plan.admitted.append(sequence)
        return True

    def _extend(self, plan: StepPlan, sequence: Sequence, length: int) -> None:
        for index in range(len(sequence.blocks), self.pool.blocks_for(length)):
            sequence.blocks.append(self.pool.take())
            plan.new_blocks.append((sequence.slot, index, sequence.blocks[index]))

    def _make_way_for_priority(self) -> None:
        for sequence in self._places.in_the_way(self.waiting[0]) if self._places and self.waiting else ():
            self._preempt(sequence)
        while (
            self.waiting
            and self.running
            and (turn := self._next_in_line()) is not None
            and self.waiting[turn].job.priority > self.running[-1].job.priority
            and self._cached_prefix_if_fits(self.waiting[turn]) is None
        ):
            self._preempt_last()

    def _preempt_last(self) -> None:
        self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        sequence.preemptions += 1
        self.preemptions += 1
        bisect.insort(self.waiting, sequence, key=_rank)

    def _vacate(self, sequence: Sequence) -> None:
        del self.running[bisect.bisect_left(self.running, sequence.rank, key=_rank)]
        self.pool.release(sequence.blocks)
        if self._places:
            self._places.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.blocks, sequence.computed, sequence.in_flight = NO_SLOT, [], 0, 0
        sequence.tenancy += 1
