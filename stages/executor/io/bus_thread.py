"""The executor's second thread: it pulls the jobs that the engine has room for, and sends the heartbeat.

Room is both slots and KV cache. A job's size is unknown until it is here, so each pull is sized for jobs like
the latest. A full executor still keeps a few jobs of every subqueue waiting, so that the scheduler has each
API key's next job to choose from.

Jobs are renewed while steps advance or are paused. An engine that has stalled takes none, and loses the jobs
that it has. A prefill executor takes none while another executor does.
"""

import asyncio
import logging
import time
from contextlib import aclosing, suppress
from functools import partial
from queue import SimpleQueue

from tokenbus.infra.bus import JOBS, PRIORITY_JOBS, Bus, Cursor, Delivery
from tokenbus.infra.bus.queue import RENEW_INTERVAL, Leftovers
from tokenbus.infra.bus.streams import Queue
from tokenbus.infra.bus.subqueues import consumers_of, subqueues_of
from tokenbus.infra.process.lifecycle import RELOAD_EXIT_CODE
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import TaskGroup, cancel
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.pooling import AnyJob
from tokenbus.schemas.requests import BATCH_SUBQUEUE
from tokenbus.schemas.status import SettingValues
from tokenbus.stages.executor.io.adapters import AdapterSync
from tokenbus.stages.executor.io.adverts import Advertiser
from tokenbus.stages.executor.io.commands import Command, Report, Source, expected_tokens, source_of
from tokenbus.stages.executor.io.decode_pool import DecodePool
from tokenbus.stages.executor.io.leases import HeldJobs
from tokenbus.stages.executor.io.pause import OrderHandler
from tokenbus.stages.executor.io.prefill_pool import PrefillPool
from tokenbus.stages.executor.io.routing import JobRouting, Load
from tokenbus.stages.executor.io.served_weights import ServedWeights
from tokenbus.stages.executor.io.updates import WeightSync

logger = logging.getLogger(__name__)

MAX_PULL = 16
LOOK_AHEAD = 8
"""How many samples may wait here for a slot. No more wait for the cache than are running either.
The rest of the backlog stays on the bus.
"""
PRIORITY_LOOK_AHEAD = 64
"""How many samples may wait for a slot if they have a positive priority, so that the highest is found."""
POLL_INTERVAL = 0.05
"""How long an executor without room leaves the queue to others, after finding it empty."""
MAX_POLL_RATE = 200
"""Polls a second, over all subqueues."""
SHED_INTERVAL = 1.0
DRAIN_TIMEOUT = 3.0


class BusThread:
    def __init__(
        self,
        bus: Bus,
        card: ModelCard,
        name: str,
        commands: SimpleQueue[Command],
        settings: Settings,
        served: ServedWeights | None = None,
    ) -> None:
        self._bus = bus
        self._card = card
        self._name = name
        self._orders = OrderHandler(bus, name, commands)
        self.adapters = AdapterSync(bus, name)
        self._room_changed = asyncio.Event()
        self.weights = WeightSync(bus, name, settings, served)
        claimed = self.weights.version, served.digest if served else ""
        self._held = HeldJobs(
            bus, card, name, commands, self._orders, self.adapters, self._room_changed, claimed
        )
        self.pool: PrefillPool | DecodePool | None = None
        if settings.disaggregation_mode == "prefill":
            self.pool = PrefillPool(bus, settings, card, name, commands, self.adapters, self._is_working)
        elif settings.disaggregation_mode == "decode":
            self.pool = self._held.decode_pool = DecodePool(bus, settings)
        self.advertiser = Advertiser(bus, name)
        self._routing = JobRouting(bus, name, self._load)
        self._report: Report | None = None
        self._loaded, self._draining = asyncio.Event(), asyncio.Event()
        self._look_ahead_from = 0.0
        self._pullers: list[asyncio.Task[None]] = []
        self.settings: SettingValues = {}
        self.exit_code = 0

    async def run(self, control: Cursor) -> None:
        """Returns once it has drained."""
        await self._orders.join()
        await self.adapters.join()
        await self.weights.join()
        await self._bus.link.retry(self._reserve_look_ahead)
        async with self._held.abandoned.listening(self._held.stop_abandoned), TaskGroup() as tasks:
            work = [
                tasks.create_task(self._take_jobs(tasks)),  # first, to hear offers before others hear of it
                tasks.create_task(beat(self._bus, "executor", self._name, self._card, self._vitals)),
                tasks.create_task(self._call_roll_once_loaded()),
                tasks.create_task(self._held.obey(control)),
                tasks.create_task(self._orders.run(self._held.let_go)),
                tasks.create_task(self.adapters.run()),
                tasks.create_task(self.weights.run()),
                tasks.create_task(self._leave_when_outdated()),
                tasks.create_task(self.advertiser.run()),
                tasks.create_task(self._held.history_reader.run()),
                tasks.create_task(self._keep_leases(control)),
                tasks.create_task(self._shed_waiting()),
            ]
            if self.pool:
                work.append(tasks.create_task(self.pool.run()))
            await self._draining.wait()
            for task in (*work, *self._pullers):
                cancel(task)
            self._held.halt()
        with suppress(TimeoutError):  # without a broker, the leases run out instead
            async with asyncio.timeout(DRAIN_TIMEOUT):
                await self._held.give_all_back()
                await self._bus.link.flush()

    def drain(self) -> None:
        self._draining.set()

    def update(self, report: Report) -> None:
        self._report, self._orders.loading = report, False
        self._loaded.set()
        self._room_changed.set()
        self.advertiser.note_step()
        if report.ended:
            self._held.note_ended(report.ended)

    async def _call_roll_once_loaded(self) -> None:
        """Gateways would otherwise take it for starting until its next heartbeat."""
        await self._loaded.wait()
        await self._bus.link.retry(partial(self._bus.link.tell, self._bus.streams.roll_call))

    async def _reserve_look_ahead(self) -> None:
        """Jobs may be leased to an executor that has just died. Keep the look-ahead for their return."""
        for info in await consumers_of(self._bus.link, JOBS):
            if info.num_ack_pending and (lease := info.config.ack_wait):
                self._look_ahead_from = time.monotonic() + lease + RENEW_INTERVAL

    async def _take_jobs(self, tasks: TaskGroup) -> None:
        async def pull_subqueues(queue: Queue) -> None:
            async for number in subqueues_of(self._bus.link, queue):
                self._pullers.append(tasks.create_task(self._pull(queue, number, tasks)))

        async def take_routed(delivery: Delivery) -> None:
            job = delivery.message
            assert isinstance(job, AnyJob)
            self._routing.note_arrival(job.rid)
            if self._draining.is_set():
                await delivery.give_back()
            else:
                load = self._load(source_of(job), expected_tokens(job))
                await self._held.take(delivery, tasks, has_room=load.room > 0)

        async with self._routing.handover.receiving(self._routing.accepts, take_routed):
            if await self._bus.link.retry(self._bus.unfinished):
                await self._held.abandoned.recall()
            await asyncio.gather(pull_subqueues(JOBS), pull_subqueues(PRIORITY_JOBS))

    async def _pull(self, queue: Queue, subqueue: int, tasks: TaskGroup) -> None:
        source = Source(queue is PRIORITY_JOBS, subqueue)
        unfilled, ahead, redelivered = 0, False, False

        async def wanted() -> int:
            nonlocal unfilled, ahead
            interval = max(POLL_INTERVAL, len(self._pullers) / MAX_POLL_RATE)
            next_poll = time.monotonic() + interval if unfilled else 0.0
            while True:
                room, reach = self._room(source, self._held.tokens_per_sample, redelivered=redelivered)
                if room > 0 or (reach > 0 and time.monotonic() >= next_poll):
                    break
                self._room_changed.clear()
                await self._room_changed.wait()
            ahead = room <= 0
            samples = reach if ahead else room
            unfilled = min(max(samples // self._held.samples_per_job, 1), MAX_PULL)
            return Leftovers(unfilled) if ahead else unfilled

        async with aclosing(self._bus.puller(queue, subqueue).deliveries(wanted)) as deliveries:
            async for delivery in deliveries:
                unfilled, redelivered = unfilled - 1, delivery.count > 1
                if self.pool and not self.pool.takes_jobs:  # The decode pool has come since the pull.
                    self._routing.note_overbooked()
                if not await self._routing.pass_on(delivery, expected_room=not ahead):
                    await self._held.take(delivery, tasks, has_room=not ahead)

    async def _leave_when_outdated(self) -> None:
        """Live jobs end on the weights that they began with, unless a pause keeps them from ending.

        New requests wait meanwhile, so batch work is not waited for. Its lines run again.
        """
        has_told = False
        while await self.weights.outdated.wait():
            await self._held.give_batch_work_back()
            if not self._held or self._orders.paused:
                break
            if not has_told:
                logger.info("other weights are in force; finishing %d jobs first", len(self._held))
                has_told = True
            await asyncio.sleep(POLL_INTERVAL)
        self.exit_code = RELOAD_EXIT_CODE
        self.drain()

    async def _shed_waiting(self) -> None:
        """A slot may be hours away. So a job that waits for one goes back if another executor has room."""
        rid: str | None = None
        while True:
            await asyncio.sleep(SHED_INTERVAL)
            report = self._working_report()
            before, rid = rid, report.last_waiting if report else None
            job = self._held.job_with_only(rid) if rid and rid == before else None
            if job and await self._routing.has_room_elsewhere(job):
                await self._held.give_back(job)

    def _load(self, source: Source, tokens: int) -> Load:
        """Routed jobs have a look-ahead of their own, or a backlog would leave them no place to wait."""
        if (report := self._working_report()) is None or self._draining.is_set():
            return Load(self._held.samples, 0, 0)
        room, reach = self._room(source, max(tokens, 1), redelivered=False)
        if report.stats.waiting > LOOK_AHEAD:  # Even with slots for all, they wait for each other's prefill.
            room = min(room, 0)
        return Load(self._held.samples, room, reach + min(report.stats.running, LOOK_AHEAD))

    def _working_report(self) -> Report | None:
        """None while the executor takes no jobs."""
        is_held_up = self._stalled or self._orders.paused or self.weights.outdated.is_set()
        if is_held_up or (self.pool and not self.pool.takes_jobs):
            return None
        return self._report

    def _is_working(self) -> bool:
        return self._report is not None and not self._stalled

    def _room(self, source: Source, tokens: int, *, redelivered: bool) -> tuple[int, int]:
        """How many more samples of this size could run now, and how many may be taken with the look-ahead."""
        report, held = self._working_report(), self._held
        if report is None:
            return 0, 0
        taken, taken_tokens = held.taken.total(), held.taken_tokens
        if source.subqueue != BATCH_SUBQUEUE:  # The scheduler will make batch work give way.
            taken, taken_tokens = taken - held.batch_samples, taken_tokens - held.batch_tokens
        slots = report.limit - taken
        free_tokens = report.token_limit - taken_tokens - taken * report.state_tokens
        cache = free_tokens // (tokens + report.state_tokens)
        if not held:
            cache = max(cache, 1)  # an empty cache holds any one sample
        room = min(slots, cache)
        few = min(report.stats.running, LOOK_AHEAD)
        own = max(few, 1) - (held.taken[source] - report.served.get(source, 0))
        if source.has_priority:
            return room, max(min(slots + PRIORITY_LOOK_AHEAD, cache + few), own)
        if redelivered:  # more may follow, and any of them may be an interrupted stream
            return room, min(max(room + LOOK_AHEAD, own), 1)
        if time.monotonic() < self._look_ahead_from:
            return room, room
        return room, max(min(slots + LOOK_AHEAD, cache + few), own)

    async def _keep_leases(self, control: Cursor) -> None:
        while True:
            await asyncio.sleep(RENEW_INTERVAL)
            self._room_changed.set()  # a slow step must not put off the next poll
            if self._stalled:
                await self._held.give_all_back(blameless=False)
            elif control.truncated:
                control.truncated = False
                await self._held.give_all_back()
            else:
                await self._held.renew()

    @property
    def _stalled(self) -> bool:
        return self._report is not None and Vitals(busy_since=self._report.busy_since).activity == "stalled"

    def _vitals(self) -> Vitals:
        if self._report is None:
            return Vitals(ready=False, paused=self._orders.paused)
        return Vitals(
            busy_since=self._report.busy_since,
            tables=self._held.tables() | (self.pool.tables() if self.pool else {}),
            engine=self._report.stats,
            paused=self._orders.paused,
            settings=self.settings | self.weights.reported,
            pool=self.pool.status(self._report.stats) if self.pool else None,
        )
