"""A decode executor's part in disaggregation: it has long prompts prefilled elsewhere. On the bus thread.

The job is claimed here, and reaches the engine only once its cache is in main memory. Whatever goes wrong
before that, the job reaches the engine without one, and is prefilled like any other.
"""

import asyncio
import logging
import math
import random
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tokenbus.infra.bus import Bus, BusError, Membership
from tokenbus.infra.bus.prefills import send_order, withdraw_order
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import cancellable
from tokenbus.schemas.outputs import TransferStats
from tokenbus.schemas.pools import CacheTicket, PoolStatus, PrefillReq, PrefillStatus
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.schemas.status import EngineStatus, WorkerStatus
from tokenbus.stages.executor.io.commands import ReceivedCache, ends_with_prompt
from tokenbus.stages.executor.io.prefill_pool import ANSWER_INTERVAL
from tokenbus.stages.executor.kv_cache.transfer import fetch
from tokenbus.stages.executor.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from tokenbus.stages.executor.engine import Engine
    from tokenbus.stages.executor.worker.staging import HostBlocks

logger = logging.getLogger(__name__)

MIN_BLOCKS = 4
"""The default of --disaggregation-min-tokens, in blocks."""
ANSWER_TIMEOUT = ANSWER_INTERVAL + 0.25
SILENCE = 3.0
"""Seconds without an answer, after which a prefill executor counts as frozen."""
SKIP_SECONDS = 10.0
"""How long a prefill executor gets no orders, after it left the bus or its cache could not be fetched."""
FETCH_THREADS = 4
ADMISSION_WAIT = 1.0
"""How long a job waits for the engine to take in another job's cache, with which it shares a prefix."""
ADMISSION_POLL = 0.005


class _Refused(Exception):
    """This order gives no cache, though others to the same executor may."""


class _Unreachable(Exception):
    """The prefill executor's port does not give the cache."""


class DecodePool:
    takes_jobs = True

    def __init__(self, bus: Bus, settings: Settings) -> None:
        self._bus, self._min_tokens = bus, settings.disaggregation_min_tokens or 0
        self._membership: Membership | None = None
        self._threads = ThreadPoolExecutor(FETCH_THREADS, "fetch")
        self._status = PoolStatus(name="decode")
        self._ordered: dict[Sequence, asyncio.Event] = {}
        """The prompts whose caches are on order. Each event is set when that order ends."""
        self._unreported: Counter[str] = Counter()
        """The tokens ordered from each prefill executor since its last heartbeat."""
        self._skipped_until: dict[str, float] = {}
        self._incompatible: deque[str] = deque(maxlen=1024)
        """The prefill executors of which the log has said so."""

    def open(self, engine: "Engine") -> None:
        """This thread only looks prefixes up in the engine's cache."""
        assert engine.worker.staging is not None
        self._kv, self._staging = engine.prefix_cache, engine.worker.staging
        self._min_tokens = max(self._min_tokens or MIN_BLOCKS * self._kv.block_size, 2)
        self._status = replace(self._status, cache_format=self._staging.cache_format)

    async def run(self) -> None:
        self._membership = await self._bus.membership()
        self._membership.on_status.add(self._hear_status)

    def tables(self) -> dict[str, int]:
        return {"prefill_orders": len(self._ordered), "staged_caches": len(self._staging)}

    def status(self, _: EngineStatus) -> PoolStatus:
        return self._status

    async def prefill(
        self, job: TokenizedGenerateReqInput, attempt: int, job_position: int
    ) -> ReceivedCache | None:
        """The cache of the job's prompt, or None if the engine is to prefill it."""
        if len(job.input_ids) < self._min_tokens:
            return None
        claimed_time, prompt = time.time(), Sequence(job.rid, job, seed=0)
        await self._wait_for_shared_prefix(prompt)
        if not (self._is_worth_ordering(prompt) and (executor := self._choose(job))):
            return None
        order = PrefillReq(
            rid=job.rid,
            attempt=attempt,
            job_position=job_position,
            has_priority=job.priority > 0,
            first_block=self._kv.first_lacking(prompt),
            cache_format=self._status.cache_format,
        )
        self._unreported[executor] += prompt.prompt_len
        self._ordered[prompt] = asyncio.Event()
        try:
            return await self._obtain(executor, order, prompt, claimed_time)
        except (_Refused, _Unreachable, BusError) as error:
            logger.warning("prefilling job %s here, as %s gave no cache: %s", job.rid, executor, error)
            self._count(transfer_failures=1)
            if not isinstance(error, _Refused):
                self._skip(executor)
            return None
        finally:
            self._ordered.pop(prompt).set()
            await withdraw_order(self._bus.link, executor, order)

    def _is_worth_ordering(self, prompt: Sequence) -> bool:
        kv = self._kv
        cached = kv.match_prefix(prompt, prompt.reusable_tokens)[0].end * kv.block_size
        if prompt.prompt_len - cached < self._min_tokens:
            return False
        size = kv.transfer_size(prompt, kv.first_lacking(prompt))
        return ends_with_prompt(prompt.job) or self._staging.could_hold(size)

    async def _wait_for_shared_prefix(self, prompt: Sequence) -> None:
        """If a cache that is on order has half of what this prompt lacks, that half need not come twice."""
        if not self._ordered or ends_with_prompt(prompt.job) or not self._is_worth_ordering(prompt):
            return
        others = [one for one in self._ordered if one.job.priority >= prompt.job.priority]
        if found := self._kv.find_sharer(prompt, (one for one in others if not ends_with_prompt(one.job))):
            other, key = found
            await self._ordered[other].wait()
            deadline = time.monotonic() + ADMISSION_WAIT
            while self._kv.pool.find(key) is None and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(ADMISSION_POLL)

    def _choose(self, job: TokenizedGenerateReqInput) -> str | None:
        """The prefill executor that would be done first."""
        savings = job.destination.prefill_savings if job.destination else {}
        waits = {
            one.worker: one.pool.queued_tokens + self._unreported[one.worker] - savings.get(one.worker, 0)
            for one in (self._membership.executors() if self._membership else ())
            if one.pool and self._can_prefill(one, one.pool)
        }
        return min(waits, key=lambda name: (waits[name], random.random()), default=None)

    def _can_prefill(self, executor: WorkerStatus, pool: PoolStatus) -> bool:
        if not (executor.in_prefill_pool and executor.is_working):
            return False
        if pool.cache_format != self._status.cache_format:
            if executor.worker not in self._incompatible:
                self._incompatible.append(executor.worker)
                differing = set(pool.cache_format.split("; ")) - set(self._status.cache_format.split("; "))
                logger.warning(
                    "cannot use %s, which has %s", executor.worker, " and ".join(sorted(differing))
                )
            return False
        return self._skipped_until.get(executor.worker, 0.0) <= time.monotonic()

    async def _obtain(
        self, executor: str, order: PrefillReq, prompt: Sequence, claimed_time: float
    ) -> ReceivedCache:
        ordered_time = time.time()
        while (status := await self._repeat(executor, order)).state == "working":
            pass
        began = time.monotonic()
        size = self._kv.transfer_size(prompt, order.first_block) if status.ticket else 0
        # Pinning new memory would hold up this thread's rows.
        if (blocks := await asyncio.to_thread(self._staging.allocate, size)) is None:
            raise _Refused("there is no room for it in main memory")
        if status.ticket:
            await self._fetch(executor, order, status.ticket, blocks)
            self._count(transfers=1, transfer_bytes=blocks.nbytes, transfer_seconds=time.monotonic() - began)
        elif not ends_with_prompt(prompt.job):
            raise _Refused("it sent no ticket")
        scheduled_time = ordered_time + status.queue_seconds
        stats = TransferStats(
            executor=executor,
            prefilled_time=scheduled_time + status.prefill_seconds,
            bytes=blocks.nbytes,
            seconds=time.monotonic() - began,
        )
        return ReceivedCache(
            order.first_block, blocks, status.cached_tokens, claimed_time, scheduled_time, stats
        )

    async def _repeat(self, executor: str, order: PrefillReq) -> PrefillStatus:
        """Renew the order. Short waits notice soonest that the executor has left the bus."""
        for _ in range(math.ceil(SILENCE / ANSWER_TIMEOUT)):
            if status := await cancellable(send_order(self._bus.link, executor, order, ANSWER_TIMEOUT)):
                if status.state == "refused":
                    raise _Refused("it refused")
                return status
        raise _Refused("it does not answer")  # If it is frozen, its heartbeat has stopped too.

    async def _fetch(self, executor: str, order: PrefillReq, ticket: CacheTicket, into: "HostBlocks") -> None:
        cancelled = threading.Event()
        fetched = asyncio.wrap_future(self._threads.submit(fetch, ticket, into, cancelled))
        try:
            while not (await asyncio.wait([fetched], timeout=ANSWER_TIMEOUT))[0]:
                await self._repeat(executor, order)
            if problem := fetched.result():
                raise _Unreachable(problem)
        except BaseException:
            cancelled.set()
            fetched.cancel()
            into.discard()
            raise

    def _count(self, **gains: float) -> None:
        totals = {name: getattr(self._status, name) + gain for name, gain in gains.items()}
        self._status = replace(self._status, **totals)

    def _skip(self, executor: str) -> None:
        now = time.monotonic()
        self._skipped_until = {name: until for name, until in self._skipped_until.items() if until > now}
        self._skipped_until[executor] = now + SKIP_SECONDS

    def _hear_status(self, status: WorkerStatus) -> None:
        self._unreported.pop(status.worker, None)
