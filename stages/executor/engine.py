"""The executor's loop: jobs in, sampled rows out. It knows no bus.

The device always has work queued: a step's forward pass is launched before the previous step's tokens
are read. The engine frees a sequence on a stop id or at its length. Any other finish comes as `stop`.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import BatchSampledOutput, Extras, PositionLogprobs, SampleStats
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.schemas.status import EngineStatus, SettingValues
from tokenbus.stages.executor.commands import Past
from tokenbus.stages.executor.grammar import Constraint, Grammars
from tokenbus.stages.executor.plan import Chunk
from tokenbus.stages.executor.runner import Runner
from tokenbus.stages.executor.sampling.mask import grammar_failure
from tokenbus.stages.executor.sampling.sampler import Sampled, Sampler
from tokenbus.stages.executor.scheduler import Scheduler
from tokenbus.stages.executor.sequence import NO_SLOT, Sequence
from tokenbus.stages.executor.speculation import accepted


class Engine:
    def __init__(
        self, name: str, scheduler: Scheduler, runner: Runner, sampler: Sampler, grammars: Grammars
    ) -> None:
        self.library = runner.stack.library if runner.stack else None
        self._name = name
        self._scheduler = scheduler
        self._runner = runner
        self._sampler = sampler
        self._grammars = grammars
        self._forcible = sampler.budget.markers.forcible if sampler.budget else frozenset[int]()
        self._sequences: dict[str, Sequence] = {}
        self._compiling: dict[Sequence, futures.Future[Constraint]] = {}
        self._news: dict[Sequence, dict[str, Any]] = {}  # fields of Extras, for the sequence's next row
        self._in_flight: Sampled | None = None
        self._ended: list[str] = []
        self._counts: Counter[str] = Counter()  # by field of EngineStatus

    @property
    def busy(self) -> bool:
        return bool(self._sequences) or self._in_flight is not None

    @property
    def room(self) -> int:
        """How many more samples would find a slot. Negative when some are waiting for one."""
        return self._scheduler.free_slots + len(self._scheduler.running) - len(self._sequences)

    def stats(self) -> EngineStatus:
        scheduler = self._scheduler
        return EngineStatus(
            **self._counts,
            running=len(scheduler.running),
            waiting=len(self._sequences) - len(scheduler.running),
            kv_blocks_used=scheduler.pool.count - scheduler.pool.free,
            kv_blocks=scheduler.pool.count,
            preemptions=scheduler.preemptions,
        )

    def resolved(self) -> SettingValues:
        """The settings that were left to it to choose."""
        model, limits = self._runner.model, self._runner.limits
        return {
            "device": str(model.device),
            "dtype": str(model.dtype).removeprefix("torch."),
            "max_num_seqs": limits.slots,
            "max_num_batched_tokens": limits.step_tokens,
            "block_size": limits.block_size,
        }

    def add(
        self, job: TokenizedGenerateReqInput, attempt: int, pasts: Mapping[str, Past] | None = None
    ) -> None:
        grammar = self._grammars.compile(job) if job.sampling.grammar is not None else None
        adapter = self.library.held(job.adapter) if self.library and job.adapter else None
        if job.adapter and adapter is None:
            raise LookupError("its adapter has not been fetched")
        for sample in job.samples:
            self.stop(sample.rid)
            sequence = Sequence(
                sample.rid, job, sample.seed, attempt, queued_time=time.time(), adapter=adapter
            )
            if pasts:
                sequence.resume(pasts[sample.rid])
            self._sequences[sample.rid] = sequence
            if grammar is None:
                self._scheduler.add(sequence)
            else:
                self._compiling[sequence] = grammar

    def stop(self, rid: str) -> None:
        if sequence := self._sequences.pop(rid, None):
            self._news.pop(sequence, None)
            if self._compiling.pop(sequence, None) is None:
                self._scheduler.remove(sequence)

    def take_ended(self) -> list[str]:
        """The samples that have ended without a `stop`, since the last call."""
        ended, self._ended = self._ended, []
        return ended

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Set every sample aside for the block. Those that were running come back as if preempted."""
        sequences, compiling = self._sequences, self._compiling
        self._sequences, self._compiling = {}, {}
        scheduled = [*self._scheduler.running, *self._scheduler.waiting]
        for sequence in scheduled:
            sequence.preemptions += sequence.slot != NO_SLOT
            self._scheduler.remove(sequence)
        self._settle(BatchSampledOutput())  # its rows are void, but it must be off the device
        yield
        self._sequences |= sequences
        self._compiling |= compiling
        for sequence in scheduled:
            self._scheduler.add(sequence)

    def halt(self, retract: bool) -> BatchSampledOutput:
        """Read the step that is in flight. Samples that are retracted come back as if preempted."""
        out = BatchSampledOutput()
        self._settle(out)
        if retract:
            self._scheduler.preempt_all()
        return out

    def flush_cache(self) -> None:
        self._scheduler.pool.forget()

    def end_thinking(self, rid: str) -> None:
        """It takes effect at the first token whose sampling has not been launched."""
        sequence, budget = self._sequences.get(rid), self._sampler.budget
        if sequence is None or budget is None:
            return
        if (position := sequence.length + sequence.in_flight) < sequence.close_thinking_at:
            sequence.close_thinking_at = position
            self._tell(sequence, close_thinking_at=sequence.close_thinking_at)
            if sequence.slot != NO_SLOT:
                budget.admit([sequence])

    def step(self) -> BatchSampledOutput:
        out = BatchSampledOutput()
        self._start_compiled(out)
        plan = self._scheduler.plan()
        forward = self._runner.forward(plan) if plan.decodes or plan.prefills else None
        self._sampler.admit(plan.admitted)
        self._note_admitted(plan.admitted)
        self._settle(out)
        if forward:
            self._in_flight = self._sampler.sample(forward)
            self._counts["steps"] += 1
        if self._scheduler.proposer:  # drafts continue the latest token, so steps cannot overlap
            self._settle(out)
        return out

    def _start_compiled(self, out: BatchSampledOutput) -> None:
        if self._compiling and len(self._compiling) == len(self._sequences) and not self._in_flight:
            futures.wait(self._compiling.values(), 0.01, futures.FIRST_COMPLETED)
        for sequence, grammar in [item for item in self._compiling.items() if item[1].done()]:
            if error := grammar.exception():
                self._fail(out, sequence, grammar_failure(error))
            else:
                del self._compiling[sequence]
                self._sampler.mask.constraints[sequence] = grammar.result().copy()
                self._scheduler.add(sequence)

    def _note_admitted(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.preemptions == 0:
                sequence.scheduled_time = time.time()
                self._counts["prompt_tokens"] += sequence.prompt_len
                self._counts["prefix_cache_queries"] += sequence.prompt_len
                self._counts["prefix_cache_hits"] += sequence.cached_tokens
            stats = SampleStats(
                executor=self._name,
                cached_tokens=sequence.cached_tokens,
                preemptions=sequence.preemptions,
                queued_time=sequence.queued_time,
                scheduled_time=sequence.scheduled_time,
            )
            self._tell(sequence, stats=stats)

    def _settle(self, out: BatchSampledOutput) -> None:
        step, self._in_flight = self._in_flight, None
        if step is None:
            return
        tokens, logprobs = step.read()
        for sequence, scores in step.prompt_scores.items():
            if self._sequences.get(sequence.rid) is sequence:
                positions = scores.read()
                sequence.next_prompt_logprob = scores.offset + len(positions)
                self._tell(sequence, prompt_logprobs=positions, prompt_offset=scores.offset)
                self._emit(out, sequence, [])
        for sequence, failure in step.failures.items():
            if self._sequences.get(sequence.rid) is sequence:
                self._fail(out, sequence, failure)
        for row, chunk in zip(step.rows.first_samples.tolist(), step.rows.sampled, strict=True):
            if chunk.live:
                self._commit(out, chunk, row, tokens, logprobs)

    def _commit(
        self,
        out: BatchSampledOutput,
        chunk: Chunk,
        row: int,
        tokens: list[int],
        logprobs: dict[int, PositionLogprobs],
    ) -> None:
        sequence, new = chunk.sequence, tokens[row : row + chunk.samples]
        if chunk.drafts:
            new = accepted(chunk.drafts, new, sequence.stop_ids)
            self._counts["draft_tokens"] += len(chunk.drafts)
            self._counts["accepted_tokens"] += len(new) - 1
        sent = new if sequence.job.stop.max_tokens else []
        if row in logprobs:
            self._tell(sequence, logprobs=[logprobs[row + index] for index in range(len(sent))])
        self._emit(out, sequence, sent)
        self._counts["generation_tokens"] += len(sent)
        self._scheduler.settle(sequence, new)
        stops = new[-1] in sequence.stop_ids and sequence.surely_stops(self._forcible)
        if stops or sequence.length >= sequence.max_len:
            self._end(sequence)

    def _fail(self, out: BatchSampledOutput, sequence: Sequence, failure: Failure) -> None:
        self._tell(sequence, failure=failure)
        self._emit(out, sequence, [])
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        self._ended.append(sequence.rid)
        self.stop(sequence.rid)

    def _tell(self, sequence: Sequence, **extras: object) -> None:
        self._news.setdefault(sequence, {}).update(extras)

    def _emit(self, out: BatchSampledOutput, sequence: Sequence, tokens: list[int]) -> None:
        news = self._news.pop(sequence, None)
        out.rids.append(sequence.rid)
        out.routes.append(sequence.job.route)
        out.attempts.append(sequence.attempt)
        out.offsets.append(len(sequence.output))
        out.token_ids.append(tokens)
        out.extras.append(Extras(**news) if news else None)
