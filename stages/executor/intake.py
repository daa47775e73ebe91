"""Takes the jobs that the engine has room for, and holds them. It runs on the I/O thread.

A job is claimed in its partition before the engine sees it, renewed while steps advance, and
acknowledged only when the output processor has stopped every one of its samples.
"""

import asyncio
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

import msgspec

from tokenbus.infra.bus import JOBS, PRIORITY_JOBS, Bus, Cursor, Delivery
from tokenbus.infra.bus.layout import Queue
from tokenbus.infra.bus.queue import RENEW_INTERVAL
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.schemas.control import Claim, EndThinkingReq, StopReq
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import TokenizedGenerateReqInput as Job
from tokenbus.schemas.status import EngineStatus
from tokenbus.stages.text.spec import output_spec

MAX_PULL = 16
PRIORITY_OVERDRAFT = 64
"""How many samples of positive priority are taken beyond the engine's room, so that they can go first."""


class Start(NamedTuple):
    job: Job
    attempt: int


Command = Start | StopReq | EndThinkingReq


class Report(NamedTuple):
    """The engine's state after a step or a command."""

    limit: int
    """The number of samples that it has been given so far, plus its room."""
    busy_since: float | None
    stats: object


@dataclass
class HeldJob:
    live: set[str]
    """The samples that have not been stopped."""
    deliveries: dict[int, Delivery]
    """By position: a tokenizer that repeats its work queues the same job twice."""
    started: bool = False
    end_thinking: set[str] = field(default_factory=set)
    """Asked for before the engine had the job."""


class Intake:
    def __init__(self, bus: Bus, card: ModelCard, name: str, commands: SimpleQueue[Command]) -> None:
        self._bus = bus
        self._card = card
        self._name = name
        self._commands = commands
        self._jobs: dict[str, HeldJob] = {}
        self._job_of: dict[str, str] = {}
        self._taken = 0
        self._samples_per_job = 1
        self._report: Report | None = None
        self._room_changed = asyncio.Event()

    async def run(self, control: Cursor) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(beat(self._bus, "executor", self._name, self._card, self._vitals))
            tasks.create_task(self._obey(control))
            tasks.create_task(self._pull(JOBS, 0, tasks))
            tasks.create_task(self._pull(PRIORITY_JOBS, PRIORITY_OVERDRAFT, tasks))
            tasks.create_task(self._renew())

    def update(self, report: Report) -> None:
        self._report = report
        self._room_changed.set()

    async def _pull(self, queue: Queue, overdraft: int, tasks: asyncio.TaskGroup) -> None:
        async def wanted() -> int:
            while self._report is None or (room := self._report.limit + overdraft - self._taken) <= 0:
                self._room_changed.clear()
                await self._room_changed.wait()
            return min(max(room // self._samples_per_job, 1), MAX_PULL)

        async for delivery in self._bus.puller(queue).deliveries(wanted):
            job = delivery.message
            assert isinstance(job, Job)
            if held := self._jobs.get(job.rid):
                held.deliveries[delivery.position] = delivery
            elif (claim := self._claim_for(job)) is None:
                await delivery.ack()
            else:
                # Held before it is claimed, since a StopReq can overtake the claim's acknowledgement.
                held = self._jobs[job.rid] = HeldJob(set(claim.rids), {delivery.position: delivery})
                self._job_of.update(dict.fromkeys(claim.rids, job.rid))
                self._samples_per_job = len(job.samples)
                self._taken += len(job.samples)
                tasks.create_task(self._start(job, held, claim))

    def _claim_for(self, job: Job) -> Claim | None:
        rids = [sample.rid for sample in job.samples]
        if rids[:1] != [job.rid] or any(rid in self._job_of for rid in rids):
            self._bus.counters["garbage"] += 1
            return None
        spec = output_spec(job, self._card)
        return Claim(rid=job.rid, route=job.route, rids=rids, executor=self._name, spec=spec)

    async def _start(self, job: Job, held: HeldJob, claim: Claim) -> None:
        attempt = await self._bus.send(claim)
        held.started = True
        samples = [sample for sample in job.samples if sample.rid in held.live]
        if len(samples) < len(job.samples):
            self._taken -= len(job.samples) - len(samples)
            self._room_changed.set()
            job = msgspec.structs.replace(job, samples=samples)
        if samples:
            self._commands.put(Start(job, attempt))
            if held.end_thinking:
                self._commands.put(EndThinkingReq(rid=job.rid, route=job.route, rids=list(held.end_thinking)))

    async def _obey(self, control: Cursor) -> None:
        async for _, order in control:
            assert isinstance(order, StopReq | EndThinkingReq)
            mine = [rid for rid in dict.fromkeys(order.rids) if rid in self._job_of]
            if running := [rid for rid in mine if self._jobs[self._job_of[rid]].started]:
                self._commands.put(msgspec.structs.replace(order, rids=running))
            done: list[Delivery] = []
            for rid in mine:
                key = self._job_of[rid]
                held = self._jobs[key]
                if isinstance(order, EndThinkingReq):
                    held.end_thinking.add(rid)
                    continue
                del self._job_of[rid]
                held.live.remove(rid)
                if not held.live:
                    done += self._jobs.pop(key).deliveries.values()
            for delivery in done:
                await delivery.ack()

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(RENEW_INTERVAL)
            if self._vitals().activity != "stalled":
                for delivery in [one for held in self._jobs.values() for one in held.deliveries.values()]:
                    await delivery.renew()

    def _vitals(self) -> Vitals:
        if self._report is None:
            return Vitals(ready=False)
        return Vitals(
            busy_since=self._report.busy_since,
            tables={"jobs": len(self._jobs), "samples": len(self._job_of)},
            engine=msgspec.convert(self._report.stats, EngineStatus, from_attributes=True),
        )
