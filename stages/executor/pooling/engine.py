"""The pooling executor's loop: jobs in, and for each one its vectors and then a row that ends it.

It keeps nothing between passes but finished vectors, so a job that changes executor simply starts again.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import BatchSampledOutput, Extras, SampleStats
from tokenbus.schemas.pooling import BatchEmbeddingOutput
from tokenbus.schemas.pooling import TokenizedEmbeddingReqInput as Job
from tokenbus.schemas.status import EngineStatus, SettingValues
from tokenbus.stages.executor.io.commands import UNLIMITED, Past, Source, not_finite_failure, source_of
from tokenbus.stages.executor.pooling.batcher import Batcher, Item

logger = logging.getLogger(__name__)

STEPS_AHEAD = 8
"""How many steps' tokens the engine wants waiting. Among more inputs, more are alike in length."""

BROKEN = Failure(message="The model failed on this input. See the server's log.", status=500)


class Model(Protocol):
    def pool(self, items: list[Item], /) -> list[bytes]: ...
    def resolved(self) -> SettingValues: ...


@dataclass(eq=False)
class _Work:
    job: Job
    attempt: int
    queued_time: float
    scheduled_time: float = 0.0
    running: bool = False
    vectors: dict[int, bytes] = field(default_factory=dict)


class PoolingEngine:
    free_tokens = UNLIMITED
    state_tokens = 0
    prefix_cache = None
    """A pooling model has no cache to fill."""

    def __init__(
        self,
        name: str,
        model: Model,
        batcher: Batcher,
        slots: int,
        send_ahead: Callable[[BatchEmbeddingOutput], None],
    ) -> None:
        """What is given to `send_ahead` must be stored before the rows of the same step."""
        self._name, self._model, self._batcher, self._slots = name, model, batcher, slots
        self._send_ahead = send_ahead
        self.before_run: Callable[[list[str]], None] = lambda _: None
        """Called with the jobs of each pass, before the model sees them."""
        self._work: dict[str, _Work] = {}
        self._ended: list[str] = []
        self._job_tokens = batcher.step_tokens
        self._counts: Counter[str] = Counter()  # by field of EngineStatus

    @property
    def busy(self) -> bool:
        return bool(self._work)

    @property
    def room(self) -> int:
        """How many more jobs like the latest the engine wants. The rest is left to other executors."""
        wanted = STEPS_AHEAD * self._batcher.step_tokens - self._batcher.tokens
        return min(self._slots - len(self._work), -(-wanted // self._job_tokens))

    @property
    def waiting(self) -> Counter[Source]:
        return Counter(source_of(work.job) for work in self._work.values() if not work.running)

    @property
    def last_waiting(self) -> None:
        """No job here waits for long, since none generates."""

    def stats(self) -> EngineStatus:
        running = sum(work.running for work in self._work.values())
        return EngineStatus(**self._counts, running=running, waiting=len(self._work) - running)

    def resolved(self) -> SettingValues:
        limits = {"max_num_seqs": self._slots, "max_num_batched_tokens": self._batcher.step_tokens}
        return {**self._model.resolved(), **limits}

    def add(self, job: Job, attempt: int, pasts: Mapping[str, Past] | None = None) -> None:
        if not job.inputs or not all(job.inputs):
            raise ValueError("a job needs inputs, and an input needs tokens")
        self.stop(job.rid)
        self._work[job.rid] = _Work(job, attempt, time.time())
        self._batcher.add(job)
        self._job_tokens = job.num_tokens

    def stop(self, rid: str) -> None:
        self._work.pop(rid, None)
        self._batcher.remove(rid)

    def end_thinking(self, rid: str) -> None:
        """A pooling model does not think."""

    def flush_cache(self) -> None:
        """A pooling model has no cache."""

    def halt(self, retract: bool) -> BatchSampledOutput:
        """Nothing is in flight between steps. A job that is retracted waits again, with what it has."""
        if retract:
            for work in self._work.values():
                work.running = False
        return BatchSampledOutput()

    def take_ended(self) -> list[str]:
        ended, self._ended = self._ended, []
        return ended

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Set every job aside for the block. They start again afterwards."""
        aside = list(self._work.values())
        for work in aside:
            self.stop(work.job.rid)
        yield
        for work in aside:
            self.add(work.job, work.attempt)

    def step(self) -> BatchSampledOutput:
        rows, vectors = BatchSampledOutput(), BatchEmbeddingOutput()
        items = self._batcher.take()
        works = [self._work[rid] for rid in dict.fromkeys(item.job.rid for item in items)]
        for work in works:
            work.running = True
            if not work.scheduled_time:
                work.scheduled_time = time.time()
                self._counts["prompt_tokens"] += work.job.num_tokens
        self.before_run([work.job.rid for work in works])
        failed = self._run(items)
        for work in works:
            job = work.job
            if job.rid in failed:
                self._end(rows, work, failed[job.rid])
            elif len(work.vectors) == len(job.inputs):
                vectors.rids.append(job.rid)
                vectors.routes.append(job.route)
                vectors.vectors.append(b"".join(vector for _, vector in sorted(work.vectors.items())))
                vectors.prompt_tokens.append([len(ids) for ids in job.inputs])
                self._end(rows, work)
        if vectors:
            self._send_ahead(vectors)
        return rows

    def _run(self, items: list[Item]) -> dict[str, Failure]:
        """Return the jobs that failed. A pass that fails is halved, until the input to blame is alone."""
        self._counts["steps"] += 1
        try:
            vectors = self._model.pool(items)
        except Exception as error:
            if len(items) == 1:
                logger.exception("the model failed on input %d of job %s", items[0].row, items[0].job.rid)
                if isinstance(error, FloatingPointError):
                    return {items[0].job.rid: not_finite_failure(self.resolved()["dtype"])}
                return {items[0].job.rid: BROKEN}
        else:
            for item, vector in zip(items, vectors, strict=True):
                self._work[item.job.rid].vectors[item.row] = vector
            return {}
        # Outside the handler, whose traceback would keep the failed pass's memory.
        half = len(items) // 2
        return self._run(items[:half]) | self._run(items[half:])

    def _end(self, rows: BatchSampledOutput, work: _Work, failure: Failure | None = None) -> None:
        stats = SampleStats(
            executor=self._name,
            cached_tokens=0,
            preemptions=0,
            queued_time=work.queued_time,
            scheduled_time=work.scheduled_time,
        )
        rows.append(work.job.rid, work.job.route, work.attempt, 0, [], Extras(stats=stats, failure=failure))
        self._ended.append(work.job.rid)
        self.stop(work.job.rid)
