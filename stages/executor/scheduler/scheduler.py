"""Continuous batching, with chunked prefill and preemption. `policy` ranks the sequences.

One token budget a step goes first to decoding sequences, then to the prefill in progress, then to new
ones. Short prompts may take half of it from a prefill that has several steps to go. Where a full step takes
seconds, a long prefill is paced beside them and beside streams. Batch work gets a small part of the budget,
less while live requests are coming, and none while a live request waits for its first token.

A sequence is admitted with blocks for all that it has so far and grows a block at a time. When
none is left, the lowest-ranked sequence is preempted, and later recomputed. The pool holds any single
sequence, so the highest-ranked one always advances.

A step is planned before the previous one's result is known. That step's tokens are counted, and room is kept
for all of its drafts.

With two pools, a `PrefillSequence` ends in a save of its blocks. A sequence that has received those is
admitted with a load, and decodes in the same step.
"""

import bisect
import itertools

from tokenbus.stages.executor.kv_cache.manager import KVCacheManager, Run
from tokenbus.stages.executor.lora.slots import LoraSlots
from tokenbus.stages.executor.scheduler.drafts import DraftPolicy
from tokenbus.stages.executor.scheduler.plan import (
    Admission,
    BlockLoad,
    BlockSave,
    Chunk,
    Limits,
    StepPlan,
    StepResult,
)
from tokenbus.stages.executor.scheduler.policy import Policy, by_rank, displaces, has_priority_over
from tokenbus.stages.executor.scheduler.sequence import NO_OUTLOOK, NO_SLOT, PrefillSequence, Sequence
from tokenbus.stages.executor.vision.tiles import TileBudget

LIVE_STEPS = 1000
"""Live requests count as coming for this many steps after the latest, which is some seconds."""


class Scheduler:
    def __init__(
        self,
        kv: KVCacheManager,
        limits: Limits,
        loras: LoraSlots | None = None,
        tiles: TileBudget | None = None,
        drafts: DraftPolicy | None = None,
    ) -> None:
        self.kv = kv
        self.drafts = drafts
        self.running: list[Sequence] = []  # both in order of rank
        self.waiting: list[Sequence] = []
        self.waiting_tokens = 0
        """The expected tokens of all the waiting sequences."""
        self.preemptions = 0
        self.prefill_tokens = 0
        self.by_epoch: dict[int, Sequence] = {}
        """The running sequences. A chunk whose epoch is not here has lost its sequence."""
        self._limits = limits
        self._loras = loras
        self._tiles = tiles
        self._free_slots = list(reversed(range(limits.slots)))
        self._policy = Policy(limits.slots)
        self._epochs = itertools.count(1)
        self._batch_budget = 0
        """What batch work may still take of the step that is being planned."""
        self._live_steps = 0
        """What is left of LIVE_STEPS."""
        self._context = 0
        """What the plan's decodes have left of `Limits.decode_context`."""
        self._plan = StepPlan.empty()
        """The next one. Between steps it collects what the worker has yet to be told."""

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    @property
    def has_freed_slots(self) -> bool:
        """Whether the worker still holds sequences that have left."""
        return bool(self._plan.freed)

    def add(self, sequence: Sequence) -> None:
        self._policy.add(sequence)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot == NO_SLOT:
            self._dequeue(bisect.bisect_left(self.waiting, sequence.rank, key=by_rank))
        else:
            self._vacate(sequence)
        self._policy.remove(sequence)

    def preempt_all(self) -> None:
        while self.running:
            self.preempt(self.running[-1])

    def close_thinking(self, sequence: Sequence, position: int) -> None:
        sequence.close_thinking_at = position
        if sequence.slot != NO_SLOT:
            self._plan.close_thinking.append((sequence.slot, position))

    def plan(self) -> StepPlan:
        self._policy.sort(self.running, self.waiting)
        if self._policy.batch_work:
            self._preempt_batch_work()
        self._make_way()
        preemptions = self.preemptions
        decoding, prefilling = self._grow()
        short_of_blocks = self.preemptions > preemptions
        if self._tiles:
            self._tiles.reset()

        budget = self._decode(self._ration_batch_work(decoding) if self._policy.batch_work else decoding)
        if prefilling:
            has_streams = bool(decoding) and not decoding[0].is_batch_work
            pace = self._paced(first := prefilling[0], budget)
            if first.length - first.computed > (pace if has_streams else budget) and not short_of_blocks:
                budget -= self._overtake(first, budget)
            if has_streams or self._plan.prefills:
                budget = min(budget, pace)
        for sequence in prefilling:
            budget -= self._prefill(sequence, budget)
        while budget > 0 and self.waiting and not short_of_blocks and (admitted := self._admit()):
            budget -= self._begin(admitted, budget)
        self._plan.copies.extend(self.kv.take_copies())
        plan, self._plan = self._plan, StepPlan.empty()
        return plan

    def review_drafts(self, result: StepResult) -> None:
        """Take a step's outlooks, and measure acceptance on the drafts that were guessed."""
        if self.drafts is None:
            return
        checked = accepted = 0
        for chunk, tokens, outlook in zip(result.sampled, result.tokens, result.outlooks, strict=True):
            if tokens and (sequence := self.by_epoch.get(chunk.epoch)):
                if chunk.samples > 1 and not sequence.outlook.certain:
                    checked, accepted = (
                        checked + min(len(tokens), chunk.samples - 1),
                        accepted + len(tokens) - 1,
                    )
                sequence.outlook = outlook
        self.drafts.record(checked, accepted)

    def update(self, sequence: Sequence, chunk: Chunk, tokens: list[int]) -> None:
        """Take a sampled chunk's result: its accepted drafts, then one more token."""
        sequence.output += tokens
        sequence.in_flight -= 1
        if chunk.samples > 1:
            sequence.drafts_in_flight -= chunk.samples - 1
            sequence.computed += len(tokens) - 1
        if sequence.length >= (sequence.blocks.cached + 1) * self.kv.block_size:
            self.kv.cache_full_blocks(sequence)

    def _grow(self) -> tuple[list[Sequence], list[Sequence]]:
        """Sort the running into decoding and prefilling, and find each one blocks for this step."""
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in self.running:  # preemption only shortens it from the end
            if (through := sequence.longest) >= sequence.max_len:
                continue
            kind = decoding
            if not sequence.in_flight and through - sequence.computed > 1:
                kind, through = prefilling, self._prefill_end(sequence, sequence.computed)
            if sequence.computed >= sequence.blocks.next_slide:
                self.kv.slide(sequence)
            if sequence.computed == sequence.blocks.next_snapshot:
                self.kv.take_snapshot(sequence)
            if through > sequence.blocks.capacity:
                while sequence.slot != NO_SLOT and not self.kv.can_extend(sequence, through):
                    self.preempt(self.running[-1])
                if sequence.slot == NO_SLOT:
                    break
                self.kv.extend(sequence, through, self._plan.new_blocks)
            kind.append(sequence)
        return decoding, prefilling

    def _ration_batch_work(self, decoding: list[Sequence]) -> list[Sequence]:
        """Set the budget of batch work, and return the sequences that may decode. Live ones rank first."""
        live = sum(not sequence.is_batch_work for sequence in decoding)
        is_due, limits = self._is_first_token_due(), self._limits
        self._live_steps = LIVE_STEPS if live or is_due else max(self._live_steps - 1, 0)
        budget = 0 if is_due else limits.batch_tokens_among_live if self._live_steps else limits.batch_tokens
        self._batch_budget = max(budget - (len(decoding) - live), 0)
        return decoding[: live + budget]

    def _is_first_token_due(self) -> bool:
        """Of a live request. One that cannot be admitted does not count: it may be waiting for batch work."""
        if any(not (one.output or one.is_batch_work) for one in self.running):
            return True
        if not self.waiting or (turn := self._next_in_line()) is None or self.waiting[turn].is_batch_work:
            return False
        prefix = self._prefix_if_admissible(self.waiting[turn])
        return prefix is not None and not self.kv.expects_longer(self.waiting[turn], prefix)

    def _decode(self, sequences: list[Sequence]) -> int:
        """Returns what is left of the token budget."""
        sequences = sequences[: self._limits.step_tokens]
        budget, context = self._limits.step_tokens - len(sequences), self._limits.decode_context
        spare = min(budget, self._limits.draft_rows)
        guesses, decodes = self._choose_guesses(sequences, spare), self._plan.decodes
        for sequence in sequences:
            if (context := context - sequence.longest) < 0:
                return 0
            drafts = self._reserve_drafts(sequence, guesses, spare, context) if self.drafts else 0
            decodes.append(Chunk(sequence.slot, sequence.computed, 1 + drafts, 1 + drafts, sequence.epoch))
            sequence.computed += 1
            sequence.in_flight += 1
            if drafts:
                sequence.drafts_in_flight += drafts
                budget, spare, context = budget - drafts, spare - drafts, context - drafts * sequence.longest
        self._context = context
        return budget

    def _choose_guesses(self, sequences: list[Sequence], spare_rows: int) -> int:
        if self.drafts is None or not (drafting := sum(one.outlook.promising for one in sequences)):
            return 0
        self._plan = self._plan._replace(guesses=self.drafts.choose(len(sequences), drafting, spare_rows))
        return self._plan.guesses

    def _reserve_drafts(self, sequence: Sequence, guesses: int, spare_rows: int, context: int) -> int:
        """Drafts take only the rows, context and blocks that are to spare."""
        promising, certain = sequence.outlook
        # The step in flight has taken the first of the certain tokens.
        if not (wanted := max(guesses * promising, certain - sequence.in_flight - sequence.drafts_in_flight)):
            return 0
        length, most = sequence.longest, min(wanted, spare_rows, self._limits.most_drafts)
        drafts = min(most, sequence.max_len - 1 - length, context // (length + most + 1))
        if length + drafts > sequence.blocks.capacity:
            if not self.kv.can_extend(sequence, length + drafts):
                return sequence.blocks.capacity - length
            self.kv.extend(sequence, length + drafts, self._plan.new_blocks)
        return drafts

    def _begin(self, sequence: Sequence, budget: int) -> int:
        """Plan the first step of a sequence that was just admitted. Returns what it takes of the budget."""
        if sequence.received is None:
            return self._prefill(sequence, budget)
        self._batch_budget -= sequence.is_batch_work
        if sequence.length <= self._context:  # Otherwise it decodes from the next step on.
            self._context -= sequence.length
            self._plan.decodes.append(Chunk(sequence.slot, sequence.computed, 1, 1, sequence.epoch))
            sequence.computed += 1
            sequence.in_flight += 1
        return 1

    def _prefill(self, sequence: Sequence, budget: int) -> int:
        """Returns how much of the budget it takes."""
        owed = sequence.length - sequence.computed
        if sequence.is_batch_work:
            budget = min(budget, self._batch_budget)
            self._batch_budget -= min(owed, budget)
        rows = taken = min(owed, budget, sequence.blocks.next_snapshot - sequence.computed)
        if self._tiles and (rows := self._tiles.fit(sequence.job.tiles, sequence.computed, rows)) < taken:
            taken = budget  # Those behind it wait, as for any long prompt, and may then share its blocks.
        if rows > 0:
            samples = int(rows == owed)
            sequence.in_flight += samples
            if samples and isinstance(sequence, PrefillSequence):  # A save is in flight, and no token.
                samples, first = 0, sequence.first_block
                blocks = [] if first is None else self.kv.transfer_blocks(sequence, first)
                self._plan.saves.append(BlockSave(sequence.epoch, blocks))
            self._plan.prefills.append(Chunk(sequence.slot, sequence.computed, rows, samples, sequence.epoch))
            sequence.computed += rows
            self.prefill_tokens += rows
            # Each layer writes the whole step's KV before it attends, so this very step can use them.
            self.kv.cache_full_blocks(sequence)
        return taken

    def _paced(self, prefilling: Sequence, budget: int) -> int:
        """What it may take of a step that others share. An interrupted stream is not slowed."""
        is_long = prefilling.length > self._limits.step_tokens and not prefilling.output
        return min(budget, self._limits.paced_tokens or budget) if is_long else budget

    def _overtake(self, prefilling: Sequence, budget: int) -> int:
        """Prefill the short prompts that are next in line, beside a long one. Returns what they take."""
        taken = 0
        while self.waiting and (turn := self._next_in_line()) is not None:
            sequence, spare = self.waiting[turn], budget // 2 - taken
            if sequence.job.tiles or has_priority_over(prefilling, sequence) or not self._admit(spare):
                break
            taken += self._begin(sequence, spare)
        return taken

    def _prefill_end(self, sequence: Sequence, start: int) -> int:
        return min(sequence.length, start + self._limits.step_tokens)

    def _prefix_if_admissible(self, sequence: Sequence) -> list[Run] | None:
        if not self._free_slots:
            return None
        if sequence.received:
            prefix = self.kv.match_received(sequence)
            if min(run.end for run in prefix) >= sequence.received.first_block:
                return prefix if self.kv.can_admit(sequence, prefix, sequence.length) else None
            sequence.received = None  # What it was to go on from has been evicted since.
        prefix = self.kv.match_prefix(sequence, sequence.reusable_tokens)
        through = self._prefill_end(sequence, prefix[0].end * self.kv.block_size)
        return prefix if self.kv.can_admit(sequence, prefix, through) else None

    def _next_in_line(self) -> int | None:
        return self._loras.next_in_line(self.waiting) if self._loras else 0

    def _admit(self, max_prefill: int | None = None) -> Sequence | None:
        """Admit the next in line, if it fits, and has no more than `max_prefill` tokens to compute."""
        turn = self._next_in_line()
        if turn is None or (self.waiting[turn].is_batch_work and not self._batch_budget):
            return None
        if (prefix := self._prefix_if_admissible(self.waiting[turn])) is None:
            return None
        received = self.waiting[turn].received
        cached = self.waiting[turn].length - 1 if received else prefix[0].end * self.kv.block_size
        if max_prefill is not None and self.waiting[turn].length - cached > max_prefill:
            return None
        if not received and self.kv.expects_longer(self.waiting[turn], prefix):
            return None
        sequence = self._dequeue(turn)
        if self._loras:
            self._loras.hold(sequence)
        sequence.slot, sequence.epoch = self._free_slots.pop(), next(self._epochs)
        sequence.computed = cached
        if sequence.preemptions == 0:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_len)
        if received:
            self._admit_received(sequence, prefix, received.first_block)
        else:
            self.kv.admit(sequence, prefix, self._prefill_end(sequence, cached), self._plan.new_blocks)
        bisect.insort(self.running, sequence, key=by_rank)
        self.by_epoch[sequence.epoch] = sequence
        self._plan.admitted.append(
            Admission(
                slot=sequence.slot,
                epoch=sequence.epoch,
                rid=sequence.rid,
                job=sequence.job,
                seed=sequence.seed,
                output=list(sequence.output),
                close_thinking_at=sequence.close_thinking_at,
                next_prompt_logprob=sequence.next_prompt_logprob,
                lora_slot=sequence.lora_slot,
                state_blocks=sequence.blocks.state,
            )
        )
        return sequence

    def _admit_received(self, sequence: Sequence, prefix: list[Run], first_block: int) -> None:
        kv, lacking = self.kv, min(run.end for run in prefix)
        kv.admit(sequence, prefix, sequence.length, self._plan.new_blocks)
        blocks = kv.transfer_blocks(sequence, lacking)
        skipped = kv.transfer_size(sequence, first_block) - len(blocks)
        self._plan.loads.append(BlockLoad(sequence.slot, sequence.epoch, sequence.computed, skipped, blocks))
        kv.cache_full_blocks(sequence)  # for the job's other samples

    def _preempt_batch_work(self) -> None:
        """Free slots and blocks for all the live requests that this step could admit."""
        kv, tokens = self.kv, 0
        for slots, sequence in enumerate(self.waiting, 1):
            if sequence.is_batch_work or tokens >= self._limits.step_tokens:
                return
            tokens += -(-sequence.length // kv.block_size) * kv.block_size
            blocks = (tokens + slots * kv.state_tokens) // kv.block_size * len(kv.windows)
            while self.running and self.running[-1].is_batch_work:
                if self.free_slots >= slots and kv.pool.free >= blocks:
                    break
                self.preempt(self.running[-1])

    def _make_way(self) -> None:
        for sequence in self._loras.in_the_way(self.waiting[0]) if self._loras and self.waiting else ():
            self.preempt(sequence)
        while (
            self.waiting
            and self.running
            and (turn := self._next_in_line()) is not None
            and displaces(self.waiting[turn], self.running[-1])
            and self._prefix_if_admissible(self.waiting[turn]) is None
        ):
            self.preempt(self.running[-1])

    def preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        sequence.preemptions += 1
        self.preemptions += 1
        self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=by_rank)
        self.waiting_tokens += sequence.expected_tokens

    def _dequeue(self, index: int) -> Sequence:
        sequence = self.waiting.pop(index)
        self.waiting_tokens -= sequence.expected_tokens
        return sequence

    def _vacate(self, sequence: Sequence) -> None:
        del self.running[bisect.bisect_left(self.running, sequence.rank, key=by_rank)]
        del self.by_epoch[sequence.epoch]
        self.kv.free(sequence)
        if self._loras:
            self._loras.release(sequence)
        plan = self._plan
        plan.freed.append(sequence.slot)
        plan.close_thinking[:] = [(slot, at) for slot, at in plan.close_thinking if slot != sequence.slot]
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.outlook = NO_SLOT, NO_OUTLOOK
        sequence.computed = sequence.in_flight = sequence.drafts_in_flight = 0
