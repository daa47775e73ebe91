"""The executor's loop: jobs in, sampled rows out. It knows neither the bus nor the device.

Each step hands the worker a plan, and gets back the result of the step before. The engine frees a sequence
on a stop id or at its length. Any other finish comes as `stop`.

In the prefill pool it also runs prompts of other executors' jobs, which end in a cache and not in tokens.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from tokenbus.schemas.base import Failure
from tokenbus.schemas.model import Markers
from tokenbus.schemas.outputs import BatchSampledOutput, Extras, SampleStats
from tokenbus.schemas.requests import Sample, TokenizedGenerateReqInput
from tokenbus.schemas.status import EngineStatus, SettingValues
from tokenbus.stages.executor.io.commands import (
    Past,
    Prefill,
    Prefilled,
    ReceivedCache,
    Source,
    ends_with_prompt,
    not_finite_failure,
    source_of,
)
from tokenbus.stages.executor.kv_cache.manager import KVCacheManager
from tokenbus.stages.executor.sampling.grammar import grammar_failure
from tokenbus.stages.executor.scheduler.plan import Chunk, StepPlan, StepResult
from tokenbus.stages.executor.scheduler.scheduler import Scheduler
from tokenbus.stages.executor.scheduler.sequence import NO_SLOT, PrefillSequence, Sequence
from tokenbus.stages.executor.worker.worker import Worker

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, name: str, scheduler: Scheduler, worker: Worker, markers: Markers | None) -> None:
        self.scheduler = scheduler
        self.worker = worker
        self.before_run: Callable[[list[str]], None] = lambda _: None
        """Called with the samples that a step admits, before the worker sees them."""
        self._name = name
        self._forcible = markers.forcible if markers else frozenset[int]()
        self._sequences: dict[str, Sequence] = {}
        self._compiling: dict[Sequence, futures.Future[Any]] = {}
        self._extras: dict[Sequence, dict[str, Any]] = {}  # for each sequence's next row
        self._ended: list[str] = []
        self.prefilled: list[Prefilled] = []
        """The results of `add_prefill`, which the caller takes out."""
        self._counts: Counter[str] = Counter()  # by field of EngineStatus

    @property
    def busy(self) -> bool:
        return bool(self._sequences) or self.worker.busy or self.scheduler.has_freed_slots

    @property
    def room(self) -> int:
        """How many more samples would find a slot. Negative when some are waiting for one."""
        return self.scheduler.free_slots + len(self.scheduler.running) - len(self._sequences)

    @property
    def free_tokens(self) -> int:
        """How many tokens the KV cache has room for, beyond what the waiting samples are expected to need."""
        kv = self.scheduler.kv
        compiling = sum(sequence.expected_tokens for sequence in self._compiling)
        states = (len(self._sequences) - len(self.scheduler.running)) * kv.state_tokens
        wanted = self.scheduler.waiting_tokens + compiling + states
        return kv.pool.free // len(kv.windows) * kv.block_size - wanted

    @property
    def state_tokens(self) -> int:
        """What each sample takes of `free_tokens` for its recurrent state."""
        return self.scheduler.kv.state_tokens

    @property
    def waiting(self) -> Counter[Source]:
        """The samples that wait for their turn. Surplus ones hold back no other job, and do not count."""
        owed = [sequence for sequence in self.scheduler.waiting if not sequence.place.surplus]
        return Counter(source_of(sequence.job) for sequence in (*owed, *self._compiling))

    @property
    def last_waiting(self) -> str | None:
        waiting = self.scheduler.waiting
        return waiting[-1].rid if waiting else None

    @property
    def prefix_cache(self) -> KVCacheManager:
        return self.scheduler.kv

    def stats(self) -> EngineStatus:
        scheduler = self.scheduler
        # A block is reported as one that holds every layer.
        pool, groups = scheduler.kv.pool, len(scheduler.kv.windows)
        return EngineStatus(
            **self._counts,
            running=len(scheduler.running),
            waiting=len(self._sequences) - len(scheduler.running),
            kv_blocks_used=(pool.count - pool.free) // groups,
            kv_blocks=pool.count // groups,
            preemptions=scheduler.preemptions,
            prefill_tokens=scheduler.prefill_tokens,
        )

    def resolved(self) -> SettingValues:
        """The settings that were left to the executor to choose."""
        return self.worker.settings()

    def add(
        self, job: TokenizedGenerateReqInput, attempt: int, pasts: Mapping[str, Past] | None = None
    ) -> None:
        prepared = self.worker.prepare(job)
        for sample in job.samples:
            self.stop(sample.rid)
            sequence = Sequence(
                sample.rid, job, sample.seed, attempt, queued_time=time.time(), prepared=prepared
            )
            if pasts:
                sequence.resume(pasts[sample.rid])
            self._sequences[sample.rid] = sequence
            if prepared.grammar is None:
                self.scheduler.add(sequence)
            else:
                self._compiling[sequence] = prepared.grammar

    def add_cache(self, rids: list[str], cache: ReceivedCache) -> None:
        """Spare the samples that were just added their prefill."""
        for rid in rids:
            self._sequences[rid].receive(cache)

    def add_prefill(self, order: Prefill) -> None:
        """Run the prompt once, whatever its samples. Nothing is sampled, so no grammar is compiled."""
        self.stop(order.key)
        sampling = replace(order.job.sampling, grammar=None)
        job = replace(order.job, samples=[Sample(rid=order.key, seed=0)], sampling=sampling)
        sequence = self._sequences[order.key] = PrefillSequence(
            order.key,
            job,
            seed=0,
            attempt=order.attempt,
            queued_time=time.time(),
            prepared=self.worker.prepare(job),
            samples=[sample.rid for sample in order.job.samples],
            first_block=None if ends_with_prompt(job) else order.first_block,
        )
        sequence.max_len = sequence.prompt_len + 1  # so that nothing is planned while its save is in flight
        self.scheduler.add(sequence)

    def stop(self, rid: str) -> None:
        if sequence := self._sequences.pop(rid, None):
            self._extras.pop(sequence, None)
            if self._compiling.pop(sequence, None) is None:
                self.scheduler.remove(sequence)

    def take_ended(self) -> list[str]:
        """The samples that have ended without a `stop`, since the last call."""
        ended, self._ended = self._ended, []
        return ended

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Set every sample aside for the block. Those that were running come back as if preempted."""
        sequences, compiling = self._sequences, self._compiling
        self._sequences, self._compiling = {}, {}
        scheduled = [*self.scheduler.running, *self.scheduler.waiting]
        for sequence in scheduled:
            sequence.preemptions += sequence.slot != NO_SLOT
            self.scheduler.remove(sequence)
        self.worker.wait()  # The result is void, but the step must be off the device.
        yield
        self._sequences |= sequences
        self._compiling |= compiling
        for sequence in scheduled:
            self.scheduler.add(sequence)

    def halt(self, retract: bool) -> BatchSampledOutput:
        """Read the step that is in flight. Samples that are retracted come back as if preempted."""
        out = BatchSampledOutput()
        self._take_result(out, self.worker.wait())
        if retract:
            self.scheduler.preempt_all()
        return out

    def flush_cache(self) -> None:
        self.scheduler.kv.pool.reset_prefix_cache()

    def end_thinking(self, rid: str) -> None:
        """It takes effect past every token whose sampling has been launched."""
        sequence = self._sequences.get(rid)
        if sequence and self._forcible and sequence.longest < sequence.close_thinking_at:
            self.scheduler.close_thinking(sequence, sequence.longest)
            self._attach(sequence, close_thinking_at=sequence.close_thinking_at)

    def step(self) -> BatchSampledOutput:
        out = BatchSampledOutput()
        self._start_compiled(out)
        plan = self.scheduler.plan()
        if plan.admitted:
            self.before_run([admission.rid for admission in plan.admitted])
            for admission in plan.admitted:
                self._note_admitted(self.scheduler.by_epoch[admission.epoch])
            self._report_long_prefills(out, plan)
        self._counts["steps"] += bool(plan.decodes or plan.prefills)
        self._take_result(out, self.worker.execute(plan))
        return out

    def _start_compiled(self, out: BatchSampledOutput) -> None:
        if self._compiling and len(self._compiling) == len(self._sequences) and not self.worker.busy:
            futures.wait(self._compiling.values(), 0.01, futures.FIRST_COMPLETED)
        for sequence, grammar in [item for item in self._compiling.items() if item[1].done()]:
            if error := grammar.exception():
                self._fail(out, sequence, grammar_failure(error))
            else:
                del self._compiling[sequence]
                self.scheduler.add(sequence)

    def _note_admitted(self, sequence: Sequence) -> None:
        if sequence.preemptions == 0:
            sequence.scheduled_time = time.time()
            if received := sequence.received:
                assert self.worker.staging is not None
                self.worker.staging.incoming[sequence.epoch], sequence.received = received.blocks, None
                sequence.cached_tokens, sequence.transfer = received.cached_tokens, received.stats
                sequence.scheduled_time = received.scheduled_time
            samples = 1
            if isinstance(sequence, PrefillSequence):  # The executor that finishes a prompt counts it.
                samples = len(sequence.samples) * ends_with_prompt(sequence.job)
            self._counts["prompt_tokens"] += samples * sequence.prompt_len
            self._counts["prefix_cache_queries"] += samples * sequence.prompt_len
            self._counts["prefix_cache_hits"] += samples * sequence.cached_tokens
        stats = SampleStats(
            executor=self._name,
            cached_tokens=sequence.cached_tokens,
            preemptions=sequence.preemptions,
            queued_time=sequence.queued_time,
            scheduled_time=sequence.scheduled_time,
            transfer=sequence.transfer,
        )
        self._attach(sequence, stats=stats)

    def _report_long_prefills(self, out: BatchSampledOutput, plan: StepPlan) -> None:
        """A row without tokens ends the wait in the timeline of a sample whose first token is steps away."""
        admitted = {admission.epoch for admission in plan.admitted}
        for chunk in plan.prefills:
            if chunk.epoch in admitted and not chunk.samples:
                sequence = self.scheduler.by_epoch[chunk.epoch]
                if isinstance(sequence, PrefillSequence):
                    continue
                # Such a row would finish a sample that asks for no tokens.
                if sequence.job.stop.max_tokens and not sequence.output:
                    extras = Extras(stats=self._extras[sequence]["stats"])
                    out.append(sequence.rid, sequence.job.route, sequence.attempt, 0, [], extras)

    def _take_result(self, out: BatchSampledOutput, result: StepResult | None) -> None:
        if result is None:
            return
        running = self.scheduler.by_epoch
        for chunk, offset, positions in result.prompt_logprobs:
            if sequence := running.get(chunk.epoch):
                sequence.next_prompt_logprob = offset + len(positions)
                self._attach(sequence, prompt_logprobs=positions, prompt_offset=offset)
                self._emit_extras(out, sequence)
        for chunk, failure in result.failures:
            if sequence := running.get(chunk.epoch):
                self._fail(out, sequence, failure)
        self.scheduler.review_drafts(result)
        self._take_tokens(out, result)
        for chunk in result.not_finite:
            if sequence := running.get(chunk.epoch):  # unless the tokens before have ended it
                self._handle_not_finite(out, sequence, chunk)
        for epoch, blocks in result.saved:
            if sequence := running.get(epoch):
                seconds = max(time.time() - sequence.scheduled_time, 0.0)
                self.prefilled.append(Prefilled(sequence.rid, blocks, sequence.cached_tokens, seconds))
                self.stop(sequence.rid)

    def _take_tokens(self, out: BatchSampledOutput, result: StepResult) -> None:
        """The host spends most of a large step in this loop, so its rows join `out` all at once."""
        running, update, scored, rows = self.scheduler.by_epoch, self.scheduler.update, result.logprobs, []
        forced = result.forced
        for chunk, tokens in zip(result.sampled, result.tokens, strict=True):
            if (sequence := running.get(chunk.epoch)) is None or not tokens:
                continue
            stop = None
            if (
                not sequence.stop_ids.isdisjoint(tokens)
                and (stop := sequence.first_stop(tokens, self._forcible)) is not None
            ):
                tokens = tokens[: stop + 1]
            if chunk.samples > 1:
                self._counts["drafts"] += 1
                self._counts["draft_tokens"] += chunk.samples - 1
                self._counts["accepted_tokens"] += len(tokens) - 1
            job = sequence.job
            sent = tokens if job.stop.max_tokens else []
            if scored and chunk.slot in scored:
                self._attach(sequence, logprobs=scored[chunk.slot][: len(sent)])
            if forced and chunk.slot in forced:
                positions = [len(sequence.output) + at for at in forced[chunk.slot] if at < len(sent)]
                self._attach(sequence, forced=positions)
            extras = self._take_extras(sequence) if self._extras else None
            rows.append((sequence.rid, job.route, sequence.attempt, len(sequence.output), sent, extras))
            update(sequence, chunk, tokens)
            if stop is not None or sequence.length >= sequence.max_len:
                self._end(sequence)
        first_row = len(out)
        out.extend(rows)
        self._counts["generation_tokens"] += sum(map(len, out.token_ids[first_row:]))

    def _handle_not_finite(self, out: BatchSampledOutput, sequence: Sequence, chunk: Chunk) -> None:
        self.scheduler.kv.uncache(sequence)
        if isinstance(sequence, PrefillSequence):  # The decode executor then runs the prompt, and fails it.
            self.prefilled.append(Prefilled(sequence.rid, None))
            self.stop(sequence.rid)
        elif chunk.samples > 1 and self.state_tokens:
            # In a recurrent layer, a draft's NaN spreads to the rows before it. A prefill has no drafts, so
            # it either gives the next token or fails for good.
            self.scheduler.preempt(sequence)
        else:
            failure = not_finite_failure(self.resolved()["dtype"])
            logger.error("sample %s has failed: %s", sequence.rid, failure.message)
            self._fail(out, sequence, failure)

    def _fail(self, out: BatchSampledOutput, sequence: Sequence, failure: Failure) -> None:
        self._attach(sequence, failure=failure)
        self._emit_extras(out, sequence)
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        self._ended.append(sequence.rid)
        self.stop(sequence.rid)

    def _attach(self, sequence: Sequence, **extras: object) -> None:
        self._extras.setdefault(sequence, {}).update(extras)

    def _take_extras(self, sequence: Sequence) -> Extras | None:
        attached = self._extras.pop(sequence, None)
        return Extras(**attached) if attached else None

    def _emit_extras(self, out: BatchSampledOutput, sequence: Sequence) -> None:
        """In a row without tokens."""
        extras = self._take_extras(sequence)
        for rid in sequence.samples if isinstance(sequence, PrefillSequence) else [sequence.rid]:
            out.append(rid, sequence.job.route, sequence.attempt, len(sequence.output), [], extras)
