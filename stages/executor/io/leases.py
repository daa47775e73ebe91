"""The jobs that an executor holds, each from its claim until it is done or goes back. On the bus thread.

A job is claimed in its partition before the engine sees it, and acknowledged only when the output
processor has stopped every one of its samples. One that was abandoned while it waited is acknowledged unrun.

A first delivery is claimed optimistically, and starts at once. Should it be a second copy of work that
was begun, the output processor refuses the claim, and the job goes back to the queue. A redelivery
waits for the verdict on its claim, and reads back its tokens. The same verdict makes earlier holders
drop the job. Whenever an answer may have been missed, the job goes back, and its next claim asks again.
A job without tokens lets interrupted streams reach the engine first, unless it is new and there is room.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from msgspec.structs import replace

from tokenbus.infra.bus import Bus, Cursor, Delivery
from tokenbus.infra.bus.queue import RENEW_INTERVAL
from tokenbus.infra.runtime.abandoned import Abandoned
from tokenbus.infra.tasks import TaskGroup, cancel
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import Claim, ClaimVerdict, EndThinkingReq, StopReq, output_spec
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import BATCH_PRIORITY
from tokenbus.schemas.pooling import AnyJob as Job
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.schemas.validation import suits
from tokenbus.stages.executor.io.adapters import AdapterSync
from tokenbus.stages.executor.io.commands import (
    Command,
    Past,
    Source,
    Start,
    ends_with_prompt,
    expected_tokens,
    source_of,
)
from tokenbus.stages.executor.io.decode_pool import DecodePool
from tokenbus.stages.executor.io.pause import OrderHandler
from tokenbus.stages.executor.io.takeover import HistoryReader

logger = logging.getLogger(__name__)

ANSWER_TIMEOUT = 15.0
YIELD_TIMEOUT = 1.0
"""How long a job without tokens waits for the streams that are being taken over beside it."""

TRUNCATED = Failure(
    message="This request lost its executor, and the log no longer holds its earlier tokens.",
    status=500,
    code="history_lost",
)


@dataclass(eq=False)
class HeldJob:
    job: Job
    live: set[str]
    """The samples that have not been stopped."""
    deliveries: dict[int, Delivery]
    """By position in the queue, since a job may have been queued twice."""
    task: asyncio.Task[None] = field(init=False)
    attempt: int | None = None
    verdicts: asyncio.Queue[ClaimVerdict] = field(default_factory=asyncio.Queue)
    started: bool = False
    ended: set[str] = field(default_factory=set)
    """The samples that the engine is done with."""
    waiting_since: float | None = None
    """Since when nothing but the output processor's answer has been missing."""
    end_thinking: set[str] = field(default_factory=set)
    """The samples whose thinking was told to end before the engine had the job."""


class HeldJobs:
    def __init__(
        self,
        bus: Bus,
        card: ModelCard,
        name: str,
        commands: SimpleQueue[Command],
        orders: OrderHandler,
        adapters: AdapterSync,
        room_changed: asyncio.Event,
        weights: tuple[str, str],
    ) -> None:
        """`weights` are the version and the digest for its claims."""
        self._weight_version, self._weights = weights
        self._bus, self._card, self._name, self._commands = bus, card, name, commands
        self._orders, self._adapters, self._room_changed = orders, adapters, room_changed
        self.history_reader = HistoryReader(bus)
        self.decode_pool: DecodePool | None = None
        self._jobs: dict[str, HeldJob] = {}
        self._job_of: dict[str, HeldJob] = {}
        self.abandoned = Abandoned(bus)
        self.taken: Counter[Source] = Counter()
        """The samples that the engine has been given so far, and those that are on their way to it."""
        self.taken_tokens = 0
        """The expected tokens of those samples."""
        self.batch_samples = self.batch_tokens = 0
        """The held samples that are batch work, and their expected tokens."""
        self.samples_per_job = 1
        """How many samples the latest job had."""
        self.tokens_per_sample = card.max_model_len
        """The expected tokens of each of them. Before the first job, the most that there can be."""
        self._recovering: set[HeldJob] = set()
        """The redeliveries whose verdict or tokens have yet to come."""

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def samples(self) -> int:
        return len(self._job_of)

    def tables(self) -> dict[str, int]:
        return {"jobs": len(self._jobs), "samples": self.samples}

    async def take(self, delivery: Delivery, tasks: TaskGroup, *, has_room: bool) -> None:
        job = delivery.message
        assert isinstance(job, Job)
        if held := self._jobs.get(job.rid):
            held.deliveries[delivery.position] = delivery
        elif self._is_abandoned(job) or (claim := self._claim_for(job, delivery)) is None:
            await _finish(delivery)
        else:
            # The job is held before it is claimed, since answers can overtake the claim's ack.
            held = self._jobs[job.rid] = HeldJob(job, set(claim.rids), {delivery.position: delivery})
            self._job_of.update(dict.fromkeys(claim.rids, held))
            self.samples_per_job, self.tokens_per_sample = len(job.samples), max(expected_tokens(job), 1)
            self._count(job, len(job.samples))
            self._count_batch_work(job, len(job.samples))
            if not claim.optimistic:
                self._recovering.add(held)
            held.task = tasks.create_task(self._hold(held, claim, has_room=has_room))

    def note_ended(self, rids: Sequence[str]) -> None:
        """The engine is done with these samples."""
        for rid in rids:
            if (held := self._job_of.get(rid)) and held.started:  # else the report is of a job that went back
                held.ended.add(rid)

    def stop_abandoned(self) -> None:
        """Stop them ahead of their aborts, or those that wait would get the slots of the first to end."""
        started = (held for held in self._jobs.values() if held.started and held.job.rid in self.abandoned)
        if rids := [rid for held in started for rid in held.live if rid in self.abandoned]:
            self._commands.put(StopReq(rids=rids))

    async def let_go(self, rids: Sequence[str]) -> None:
        for rid in rids:
            while rid in self._job_of:
                self._room_changed.clear()
                await self._room_changed.wait()

    async def renew(self) -> None:
        """Renew every lease, and give back the jobs for which the output processor's answer is overdue."""
        for delivery in [one for held in self._jobs.values() for one in held.deliveries.values()]:
            await delivery.renew()
        await self._give_back([held for held in self._jobs.values() if _unanswered(held)])

    async def give_all_back(self, *, blameless: bool = True) -> None:
        await self._give_back(list(self._jobs.values()), blameless=blameless)

    async def give_batch_work_back(self) -> None:
        await self._give_back([held for held in self._jobs.values() if held.job.priority == BATCH_PRIORITY])

    def job_with_only(self, rid: str) -> Job | None:
        """The job of which this is the last live sample."""
        held = self._job_of.get(rid)
        return held.job if held and len(held.live) == 1 else None

    async def give_back(self, job: Job) -> None:
        if held := self._jobs.get(job.rid):
            await self._give_back([held])

    def halt(self) -> None:
        """Claim and start no more. The jobs are still held."""
        for held in self._jobs.values():
            cancel(held.task)

    def _is_abandoned(self, job: Job) -> bool:
        return all(sample.rid in self.abandoned for sample in job.samples)

    def _claim_for(self, job: Job, delivery: Delivery) -> Claim | None:
        rids = [sample.rid for sample in job.samples]
        if not suits(job, self._card) or any(rid in self._job_of for rid in rids):
            self._bus.link.count_garbage(f"job {job.rid} does not suit the model, or has another's samples")
            return None
        return Claim(
            rid=job.rid,
            route=job.route,
            rids=rids,
            executor=self._name,
            spec=output_spec(job, self._card),
            optimistic=delivery.count == 1,
            job_position=delivery.position,
            announces=delivery.count > 1,  # a first delivery does not wait for a note
            weight_version=self._weight_version,
            weights=self._weights,
        )

    async def _hold(self, held: HeldJob, claim: Claim, *, has_room: bool) -> None:
        """A job's life here, from its claim until it is dropped."""
        attempt = held.attempt = await self._bus.send(claim)
        if claim.optimistic:
            if not has_room:
                await self._yield_to_streams(held.job)
            await self._start(held, Start(held.job, attempt))
        else:
            held.waiting_since = time.monotonic()
        while True:
            verdict = await held.verdicts.get()
            if verdict.attempt == attempt and not verdict.granted:
                self._drop(held)
                for delivery in held.deliveries.values():
                    await delivery.give_back()
            elif verdict.attempt == attempt and not (held.started or held.ended):
                held.waiting_since = None
                await self._resume(held, verdict)
            elif verdict.attempt > attempt and verdict.granted:
                logger.info("job %s has passed to another executor", claim.rid)
                self._drop(held)
                # Two copies would take the job from each other for ever, so the later one goes.
                for position, delivery in held.deliveries.items():
                    if position > verdict.job_position:
                        await _finish(delivery)
            if not held.live:
                return

    async def _resume(self, held: HeldJob, verdict: ClaimVerdict) -> None:
        start = Start(held.job, verdict.attempt)
        outputs = await self.history_reader.outputs(verdict)
        self._recovering.discard(held)
        self._room_changed.set()
        if outputs is None:
            logger.error("cannot take over job %s: the log has discarded its tokens", verdict.rid)
            self._bus.post(start.refusal(TRUNCATED))
            held.ended |= held.live
        else:
            if not any(outputs.values()):
                await self._yield_to_streams(held.job)
            while verdict.suspect and self._orders.paused:  # running it alone would take steps
                await self._orders.unpaused.wait()
            pasts = {sample.rid: Past(outputs[sample.rid], sample) for sample in verdict.samples}
            self._forget(held, held.live - pasts.keys())
            await self._start(held, start._replace(pasts=pasts, suspect=verdict.suspect))

    async def _yield_to_streams(self, job: Job) -> None:
        if not self._recovering or job.priority > 0:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(YIELD_TIMEOUT):
                while self._recovering:
                    self._room_changed.clear()
                    await self._room_changed.wait()

    async def _start(self, held: HeldJob, start: Start) -> None:
        job = held.job
        if isinstance(job, TokenizedGenerateReqInput) and job.adapter:
            start = start._replace(adapter=await self._adapters.fetch(job.adapter))
        if isinstance(start.adapter, Failure):
            self._bus.post(start.refusal(start.adapter))
            held.ended |= held.live
            return
        if self.decode_pool and isinstance(job, TokenizedGenerateReqInput) and start.may_prefill_elsewhere:
            cache = await self.decode_pool.prefill(job, start.attempt, next(iter(held.deliveries)))
            if cache and ends_with_prompt(job):
                held.ended |= held.live
                return
            start = start._replace(cache=cache)
        held.started = True
        if len(held.live) < len(job.samples):
            job = replace(job, samples=[sample for sample in job.samples if sample.rid in held.live])
        self._commands.put(start._replace(job=job))
        if self._is_abandoned(job):  # since it was claimed
            self._commands.put(StopReq(rids=sorted(held.live)))
        if held.end_thinking:
            self._commands.put(EndThinkingReq(rid=job.rid, route=job.route, rids=list(held.end_thinking)))

    async def obey(self, control: Cursor) -> None:
        async for _, order in control:
            if isinstance(order, ClaimVerdict):
                if held := self._jobs.get(order.rid):
                    held.verdicts.put_nowait(order)
                continue
            assert isinstance(order, StopReq | EndThinkingReq)
            if isinstance(order, StopReq):
                self.abandoned.add(rid for rid in order.rids if rid not in self._job_of)
            mine = [rid for rid in dict.fromkeys(order.rids) if rid in self._job_of]
            if running := [rid for rid in mine if self._job_of[rid].started]:
                self._commands.put(replace(order, rids=running))
            done: list[Delivery] = []
            for rid in mine:
                held = self._job_of[rid]
                if isinstance(order, EndThinkingReq):
                    held.end_thinking.add(rid)
                    continue
                self._forget(held, {rid})
                if not held.live:
                    done += held.deliveries.values()
            for delivery in done:
                await _finish(delivery)

    def _count(self, job: Job, samples: int) -> None:
        self.taken[source_of(job)] += samples
        self.taken_tokens += samples * expected_tokens(job)

    def _count_batch_work(self, job: Job, samples: int) -> None:
        if job.priority == BATCH_PRIORITY:
            self.batch_samples += samples
            self.batch_tokens += samples * expected_tokens(job)

    def _forget(self, held: HeldJob, rids: set[str]) -> None:
        self._count_batch_work(held.job, -len(rids))
        for rid in rids:
            del self._job_of[rid]
        if not held.started:
            self._count(held.job, -len(rids))
            self._room_changed.set()
        held.live -= rids
        if not held.live:
            del self._jobs[held.job.rid]
            self._recovering.discard(held)
            if held.task is not asyncio.current_task():
                cancel(held.task)

    def _drop(self, held: HeldJob) -> None:
        if held.started:
            self._commands.put(StopReq(rids=sorted(held.live)))
        self._forget(held, set(held.live))

    async def _give_back(self, jobs: list[HeldJob], *, blameless: bool = True) -> None:
        """Return jobs to the queue. The note that this was no crash must precede their next claims."""
        notes = []
        for held in jobs:
            self._drop(held)
            if blameless and held.attempt is not None:
                notes += self._bus.post(Start(held.job, held.attempt).note("released"))
        if notes:
            await asyncio.wait(notes, timeout=RENEW_INTERVAL)
        for held in jobs:
            for delivery in held.deliveries.values():
                await delivery.give_back()


async def _finish(delivery: Delivery) -> None:
    """A job that generates may share its file with one that takes hours."""
    await delivery.ack(overwrite=isinstance(delivery.message, TokenizedGenerateReqInput))


def _unanswered(held: HeldJob) -> bool:
    if held.waiting_since is None and held.live <= held.ended:
        held.waiting_since = time.monotonic()
    return held.waiting_since is not None and time.monotonic() - held.waiting_since > ANSWER_TIMEOUT
