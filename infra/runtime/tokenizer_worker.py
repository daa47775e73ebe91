"""Runs the tokenizer's logic on the queue of requests.

A request is acknowledged only once its outputs are stored. The logic runs on other threads, so that
heartbeats and lease renewals go on. One request of each `Cost` runs at a time, so a plain one waits only for
other plain ones.

A suspect (see `schemas.quarantine`) runs alone. Before it begins, the worker counts the attempt in the
broker, so that a crash is blamed on that request and not on those held with it.
"""

import asyncio
import hashlib
import logging
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

from msgspec.structs import replace
from nats.js.errors import KeyNotFoundError

from tokenbus.infra.bus import JOBS, REQUESTS, Bus, Delivery
from tokenbus.infra.bus.link import Link
from tokenbus.infra.bus.queue import RENEW_INTERVAL
from tokenbus.infra.bus.subqueues import delivered_up_to, subqueues_of
from tokenbus.infra.runtime.abandoned import Abandoned
from tokenbus.infra.runtime.heartbeat import Vitals, beat, new_worker_id
from tokenbus.infra.runtime.router import Router
from tokenbus.infra.runtime.turns import Turns
from tokenbus.infra.tasks import TaskGroup, cancel
from tokenbus.schemas import quarantine
from tokenbus.schemas.base import BaseReq, Failure, Message
from tokenbus.schemas.codec import ObjectRef, encode
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.pooling import AnyJob, AnyRequest
from tokenbus.schemas.records import PromptRecord
from tokenbus.schemas.requests import TokenizedGenerateReqInput, TokenizerVerdict

logger = logging.getLogger(__name__)

Handler = Callable[[Any], list[Message]]

MAX_HELD = 16
MAX_SLOW = 64
"""For each subqueue: how many plain requests may be held, and how many others."""
LARGE_BYTES = 2**16
SPILLED_BYTES = 2**23
"""The size that a request is taken to have while it lies in the Object Store."""
LARGE_BATCH, BATCH_SLICE = 256, 32
"""A request with more jobs than the first lets them into their queue that many at a time."""
MAX_HELD_TOKENS = 2**23
SLICE_POLL_INTERVAL = 0.02
DELAYED_AFTER = 1.0
SWITCH_INTERVAL = 0.0005
"""How long a thread may wait for the GIL. A plain request needs it dozens of times."""
DRAIN_TIMEOUT = 10.0

BROKEN = Failure(message="The tokenizer failed on this request. See the server's log.", status=500)


class Cost(Enum):
    PLAIN = auto()
    SLOW = auto()
    """Small, but with a grammar to compile or an image to cut."""
    LARGE = auto()


@dataclass(eq=False)
class _Held:
    delivery: Delivery
    subqueue: int
    cost: Cost
    since: float = field(default_factory=time.monotonic)
    busy_since: float | None = None
    tokens: int = 0
    """The tokens of a batch that is sent in slices."""


class CrashCounter:
    """Counts how often a request was begun and not finished. A crash cannot lose a count in the broker."""

    def __init__(self, link: Link, rid: str) -> None:
        self._link = link
        self._bucket = link.streams.state
        self._key = f"trials.{hashlib.sha256(rid.encode()).hexdigest()[:24]}"

    async def begin(self) -> int:
        """Count one more attempt, and return how many came before it."""

        async def get() -> int:
            bucket = await self._link.js.key_value(self._bucket)
            try:
                return int((await bucket.get(self._key)).value or 0)
            except KeyNotFoundError:
                return 0
            except ValueError as error:
                self._link.count_garbage(error)
                return 0

        async def put() -> None:
            await (await self._link.js.key_value(self._bucket)).put(self._key, b"%d" % (before + 1))

        before = await self._link.retry(get)
        await self._link.retry(put)
        return before

    async def clear(self) -> None:
        # Deleting a key would leave a marker behind for good.
        subject = f"$KV.{self._bucket}.{self._key}"
        await self._link.retry(lambda: self._link.js.purge_stream(f"KV_{self._bucket}", subject=subject))


class TokenizerWorker:
    def __init__(
        self, bus: Bus, card: ModelCard, handle: Handler, is_slow: Callable[[Message], bool] = lambda _: False
    ) -> None:
        self._bus = bus
        self._card = card
        self._handle, self._is_slow = handle, is_slow
        self._turns = {cost: Turns() for cost in Cost}
        self._threads = ThreadPoolExecutor(len(Cost), "tokenizer")
        self._abandoned = Abandoned(bus)
        self._router = Router(bus)
        self._held: dict[int, _Held] = {}
        self._pulling: list[asyncio.Task[None]] = []
        self._serving: set[asyncio.Task[None]] = set()
        self._freed = asyncio.Event()
        self._draining = asyncio.Event()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Returns once it has drained."""
        sys.setswitchinterval(SWITCH_INTERVAL)
        async with self._abandoned.listening(), TaskGroup() as tasks:
            worker = new_worker_id("tokenizer")
            heartbeat = tasks.create_task(beat(self._bus, "tokenizer", worker, self._card, self._vitals))
            renewing = tasks.create_task(self._renew())
            routing = tasks.create_task(self._router.run())
            self._pulling.append(tasks.create_task(self._pull_subqueues(tasks)))
            on_ready()
            await self._draining.wait()
            for task in self._pulling:
                cancel(task)
            with suppress(TimeoutError):  # what is left is delivered again
                async with asyncio.timeout(DRAIN_TIMEOUT):
                    while self._held:
                        await self._next_change()
                    await self._bus.link.flush()
            for task in (heartbeat, renewing, routing, *self._serving):
                cancel(task)

    def drain(self) -> None:
        self._draining.set()

    async def _pull_subqueues(self, tasks: TaskGroup) -> None:
        async for number in subqueues_of(self._bus.link, REQUESTS):
            self._pulling.append(tasks.create_task(self._pull(number, tasks)))

    async def _pull(self, subqueue: int, tasks: TaskGroup) -> None:
        puller = self._bus.puller(REQUESTS, subqueue, fetches=False)
        async with aclosing(puller.deliveries(partial(self._wanted, subqueue))) as deliveries:
            async for delivery in deliveries:
                if held := self._held.get(delivery.position):
                    held.delivery = delivery
                else:
                    held = self._held[delivery.position] = _Held(delivery, subqueue, self._cost_of(delivery))
                    self._serving.add(task := tasks.create_task(self._serve(held)))
                    task.add_done_callback(self._serving.discard)

    async def _wanted(self, subqueue: int) -> int:
        while True:
            costs = [held.cost for held in self._held.values() if held.subqueue == subqueue]
            plain = costs.count(Cost.PLAIN)
            room = min(MAX_HELD - plain, MAX_SLOW - (len(costs) - plain))
            if room > 0 and self._vitals().activity != "stalled":
                return room
            await self._next_change()

    async def _next_change(self) -> None:
        self._freed.clear()
        await self._freed.wait()

    def _cost_of(self, delivery: Delivery) -> Cost:
        if _size_of(delivery) > LARGE_BYTES:
            return Cost.LARGE
        try:
            return Cost.SLOW if self._is_slow(delivery.message) else Cost.PLAIN
        except Exception:  # The handler will meet the same fault, and refuse the request.
            return Cost.SLOW

    async def _serve(self, held: _Held) -> None:
        request: BaseReq | None = None
        is_suspect = quarantine.TOKENIZER.is_suspect(held.delivery.count - 1)
        size = 0 if held.cost is Cost.PLAIN else _size_of(held.delivery)
        try:
            async with AsyncExitStack() as turns:
                for cost in Cost if is_suspect else [held.cost]:
                    await turns.enter_async_context(self._turns[cost].take(held.subqueue, size))
                if request := await self._wanted_request(held.delivery):
                    outputs = await (self._try_alone if is_suspect else self._work)(request, held)
            if request:
                await self._send(request, outputs, held)
        except Exception:
            self._bus.counters["errors"] += 1
            logger.exception("failed on the request at position %d", held.delivery.position)
            if request:
                await self._bus.send(_refusal(request, BROKEN))
        await held.delivery.ack(overwrite=self._delayed() > 0)
        del self._held[held.delivery.position]
        self._freed.set()

    async def _wanted_request(self, delivery: Delivery) -> BaseReq | None:
        """None if it is garbage, or if its client has left."""
        message: Message | None = delivery.message
        if isinstance(message, ObjectRef):
            message = await self._bus.link.unpack(encode(message), REQUESTS.carries)
        return message if isinstance(message, BaseReq) and message.rid not in self._abandoned else None

    async def _work(self, request: BaseReq, held: _Held) -> list[Message]:
        held.busy_since, stored = time.monotonic(), held.delivery.stored_time
        try:
            outputs = await asyncio.get_running_loop().run_in_executor(self._threads, self._outputs, request)
        finally:
            held.busy_since = None
        return [
            replace(one, request_time=stored) if isinstance(one, TokenizerVerdict) else one for one in outputs
        ]

    def _outputs(self, request: BaseReq) -> list[Message]:
        return [*map(self._router.route, self._handle(request))]

    async def _try_alone(self, request: BaseReq, held: _Held) -> list[Message]:
        crashes = CrashCounter(self._bus.link, request.rid)
        try:
            if quarantine.TOKENIZER.is_guilty(await crashes.begin()):
                logger.error("request %s has crashed tokenizers, and is refused", request.rid)
                return [_refusal(request, quarantine.TOKENIZER.failure)]
            return await self._work(request, held)
        finally:
            await crashes.clear()

    async def _send(self, request: BaseReq, outputs: list[Message], held: _Held) -> None:
        jobs = [output for output in outputs if isinstance(output, AnyJob)]
        later = self._hold_back(jobs, held)
        kept = set(map(id, later))
        end = await self._store([output for output in outputs if id(output) not in kept])
        if jobs and isinstance(request, AnyRequest):  # only now, so that it does not delay the first token
            recorded = [_as_recorded(job) for job in jobs]
            record = PromptRecord(
                rid=request.rid, route=request.route, request=request, jobs=recorded, card=self._card
            )
            await asyncio.wait(self._bus.post(record))
        if later:
            held.cost = Cost.LARGE
            self._freed.set()
            await self._send_slices(later, end)

    def _hold_back(self, jobs: list[AnyJob], held: _Held) -> list[AnyJob]:
        """The jobs to send in slices, if there is memory for them to wait in."""
        if len(jobs) <= LARGE_BATCH or any(map(_has_tensors, jobs)):
            return []
        tokens = sum(
            len(job.input_ids) if isinstance(job, TokenizedGenerateReqInput) else job.num_tokens
            for job in jobs
        )
        if tokens + sum(one.tokens for one in self._held.values()) > MAX_HELD_TOKENS:
            return []
        held.tokens = tokens
        return [job for job in jobs[BATCH_SLICE:] if job.priority <= 0]

    async def _send_slices(self, jobs: list[AnyJob], first_end: int) -> None:
        """Keep two slices of a batch in the queue, so that later requests come between its jobs."""
        link, first, ends = self._bus.link, jobs[0], [0, first_end]
        for start in range(0, len(jobs), BATCH_SLICE):
            while not (self._draining.is_set() or first.rid in self._abandoned):
                if await link.retry(lambda: delivered_up_to(link, JOBS, first.subqueue)) >= ends[-2]:
                    break
                await asyncio.sleep(SLICE_POLL_INTERVAL)
            if first.rid in self._abandoned:
                return
            ends.append(await self._store(jobs[start : start + BATCH_SLICE]))

    async def _store(self, messages: Sequence[Message]) -> int:
        """Returns the position of the last."""
        positions = await asyncio.gather(*(stored for one in messages for stored in self._bus.post(one)))
        return positions[-1] if positions else 0

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(RENEW_INTERVAL)
            if self._vitals().activity != "stalled":
                for held in list(self._held.values()):
                    await held.delivery.renew()

    def _delayed(self) -> int:
        lately = time.monotonic() - DELAYED_AFTER
        return sum(one.since < lately for one in self._held.values())

    def _vitals(self) -> Vitals:
        held = self._held.values()
        return Vitals(
            busy_since=min((one.busy_since for one in held if one.busy_since), default=None),
            tables={"requests": len(held), "delayed": self._delayed()},
        )


def _size_of(delivery: Delivery) -> int:
    return SPILLED_BYTES if isinstance(delivery.message, ObjectRef) else len(delivery.payload)


def _has_tensors(job: AnyJob) -> bool:
    return isinstance(job, TokenizedGenerateReqInput) and bool(job.tiles or job.input_embeds)


def _as_recorded(job: AnyJob) -> AnyJob:
    if isinstance(job, TokenizedGenerateReqInput) and (job.tiles or job.destination):
        return replace(job, tiles=[replace(tile, pixels=b"") for tile in job.tiles], destination=None)
    return job


def _refusal(request: BaseReq, failure: Failure) -> TokenizerVerdict:
    return TokenizerVerdict(rid=request.rid, route=request.route, failure=failure)
