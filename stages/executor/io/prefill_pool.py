"""A prefill executor's part in disaggregation: it computes prompts' caches to order. On the bus thread.

It claims none of those jobs, and logs nothing of them but prompt logprobs. An order lasts for as long as its
decode executor repeats it. Jobs are taken from the queues only while no other executor takes any.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING

from tokenbus.infra.bus import Bus, Membership
from tokenbus.infra.bus.prefills import Answer, read_job, receiving_orders
from tokenbus.infra.runtime.leases import ROLL_CALL
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import TaskGroup, cancel, cancellable
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import StopReq
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.pools import PoolStatus, PrefillReq, PrefillStatus
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.schemas.status import EngineStatus
from tokenbus.schemas.validation import suits
from tokenbus.stages.executor.io.adapters import AdapterSync
from tokenbus.stages.executor.io.commands import Command, Prefill, Prefilled, ends_with_prompt
from tokenbus.stages.executor.kv_cache.transfer import TransferServer

if TYPE_CHECKING:
    from tokenbus.stages.executor.engine import Engine

ANSWER_INTERVAL = 0.75
"""The longest that the answer to an order is held back, in the hope that it can say "done"."""
ORDER_LEASE = 3.0
"""Seconds after which an order that has not been repeated is dropped."""
STANDBY_WAIT = 1.5
"""After an executor's exit, how long its standby has to come before the prefill pool takes its jobs."""

REFUSED = PrefillStatus(state="refused")


@dataclass(eq=False)
class _Order:
    received: float = field(default_factory=time.monotonic)
    repeated: float = field(default_factory=time.monotonic)
    status: PrefillStatus = field(default=PrefillStatus(state="working"))
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)
    job: TokenizedGenerateReqInput | None = None
    """Set while the engine has it."""

    def end(self, status: PrefillStatus) -> None:
        self.status, self.job = status, None
        self.ended.set()


class PrefillPool:
    def __init__(
        self,
        bus: Bus,
        settings: Settings,
        card: ModelCard,
        name: str,
        commands: SimpleQueue[Command],
        adapters: AdapterSync,
        is_working: Callable[[], bool],
    ) -> None:
        """`is_working` is false while the engine loads or has stalled. In a pause, orders wait."""
        self._bus, self._card, self._name, self._commands = bus, card, name, commands
        self._adapters, self._is_working = adapters, is_working
        self._address = settings.transfer_host, settings.transfer_port or 0
        self._membership: Membership | None = None
        self._last_exit = -math.inf
        self._orders: dict[str, _Order] = {}
        self._done = 0

    def open(self, engine: "Engine") -> None:
        """Raises StartupError."""
        assert engine.worker.staging is not None
        self._server, self._staging = TransferServer(*self._address), engine.worker.staging

    async def run(self) -> None:
        async with TaskGroup() as tasks:

            def receive(request: PrefillReq, answer: Answer) -> None:
                key = f"{request.rid}-{request.attempt}"
                if request.withdrawn:
                    self._drop(key)
                else:
                    tasks.create_task(self._answer(self._take(key, request, tasks), answer))

            async with receiving_orders(self._bus.link, self._name, receive):
                membership = await self._bus.membership()
                membership.on_exit.add(self._hear_exit)
                await asyncio.sleep(ROLL_CALL)
                self._membership = membership
                while True:
                    await asyncio.sleep(ANSWER_INTERVAL)
                    horizon = time.monotonic() - ORDER_LEASE
                    for key in [key for key, order in self._orders.items() if order.repeated < horizon]:
                        self._drop(key)

    @property
    def takes_jobs(self) -> bool:
        if self._membership is None or time.monotonic() - self._last_exit < STANDBY_WAIT:
            return False
        return not any(one.is_working and not one.in_prefill_pool for one in self._membership.executors())

    def tables(self) -> dict[str, int]:
        return {"prefill_orders": len(self._orders), "staged_caches": len(self._staging)}

    def status(self, engine: EngineStatus) -> PoolStatus:
        """Slots go in order, so the engine's waiting sequences are taken to be the latest orders."""
        unfinished = [order for order in self._orders.values() if order.job]
        unscheduled = unfinished[max(len(unfinished) - engine.waiting, 0) :]
        return PoolStatus(
            name="prefill",
            cache_format=self._staging.cache_format,
            queued_tokens=sum(len(order.job.input_ids) for order in unfinished if order.job),
            waiting_orders=len(unscheduled),
            longest_wait=time.monotonic() - unscheduled[0].received if unscheduled else 0.0,
            orders_done=self._done,
        )

    def finish(self, results: Sequence[Prefilled]) -> None:
        """Call it once the prompt logprobs are stored, since no token may overtake them."""
        for result in results:
            if (order := self._orders.get(result.key)) is None or order.job is None:
                continue
            if result.blocks is None:
                order.end(REFUSED)
                continue
            self._done += 1
            status = PrefillStatus(
                state="done",
                ticket=None if ends_with_prompt(order.job) else self._server.offer(result.blocks),
                cached_tokens=result.cached_tokens,
                queue_seconds=max(time.monotonic() - order.received - result.seconds, 0.0),
                prefill_seconds=result.seconds,
            )
            order.end(status)

    def _hear_exit(self, worker: str) -> None:
        executors = self._membership.executors() if self._membership else []
        if any(one.worker == worker and one.ready and not one.in_prefill_pool for one in executors):
            self._last_exit = time.monotonic()

    def _take(self, key: str, request: PrefillReq, tasks: TaskGroup) -> _Order | None:
        """The order, new or repeated. None if it is refused."""
        if not self._is_working() or request.cache_format != self._staging.cache_format:
            self._drop(key)
            return None
        if (order := self._orders.get(key)) is None:
            order = self._orders[key] = _Order()
            order.task = tasks.create_task(self._start(key, order, request))
        order.repeated = time.monotonic()
        return order

    async def _start(self, key: str, order: _Order, request: PrefillReq) -> None:
        job = await cancellable(read_job(self._bus.link, request))
        if not (
            isinstance(job, TokenizedGenerateReqInput)
            and job.rid == request.rid
            and len(job.input_ids) > 1
            and suits(job, self._card)
        ) or isinstance(adapter := job.adapter and await self._adapters.fetch(job.adapter), Failure):
            order.end(REFUSED)
        else:
            order.job = job
            self._commands.put(Prefill(key, job, request.attempt, request.first_block, adapter))

    async def _answer(self, order: _Order | None, answer: Answer) -> None:
        if order:
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_INTERVAL):
                    await order.ended.wait()
        await answer(order.status if order else REFUSED)

    def _drop(self, key: str) -> None:
        if order := self._orders.pop(key, None):
            cancel(order.task)
            if order.job:
                self._commands.put(StopReq(rids=[key]))
            if order.status.ticket:
                self._server.withdraw(order.status.ticket)
            order.end(REFUSED)
