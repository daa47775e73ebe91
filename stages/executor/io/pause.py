"""Passes orders to pause, continue or flush to the engine, and confirms each once it has taken effect.

The pause is known before the first job is pulled, so an executor that joins during one runs nothing.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from tokenbus.infra.bus import Bus, Cursor
from tokenbus.infra.bus.state import pause_warning, read_pause
from tokenbus.infra.bus.streams import ORDERS, PAUSE, TO_EXECUTORS
from tokenbus.infra.tasks import TaskGroup
from tokenbus.schemas.orders import (
    CheckReqInput,
    ContinueGenerationReqInput,
    FlushCacheReqInput,
    Order,
    OrderConfirmation,
    PauseGenerationReqInput,
    PauseMode,
)
from tokenbus.stages.executor.io.commands import Command, PendingOrder

logger = logging.getLogger(__name__)

MAX_UNCONFIRMED = 4096
CONFIRM_TIMEOUT = 60.0
"""Longer than a gateway waits. An order that takes longer still holds, but is not confirmed."""

LetGo = Callable[[Sequence[str]], Awaitable[None]]
"""Returns once the executor holds none of these samples."""


class OrderHandler:
    def __init__(self, bus: Bus, name: str, commands: SimpleQueue[Command]) -> None:
        self._bus, self._name, self._commands = bus, name, commands
        self._cursors: list[Cursor] = []
        self._unconfirmed = asyncio.Semaphore(MAX_UNCONFIRMED)
        self.loading = True
        """An engine that is not there yet has nothing to stop or flush, so nobody waits for it."""
        self.paused: PauseMode | None = None
        self.unpaused = asyncio.Event()
        self.unpaused.set()

    async def join(self) -> None:
        self._cursors = [await self._bus.follow(PAUSE), await self._bus.follow(ORDERS, TO_EXECUTORS)]
        if (pause := await read_pause(self._bus)) is not None:
            self._give(pause)

    async def run(self, let_go: LetGo) -> None:
        async with TaskGroup() as tasks:
            for cursor in self._cursors:
                tasks.create_task(self._follow(cursor, let_go, tasks))

    async def _follow(self, cursor: Cursor, let_go: LetGo, tasks: TaskGroup) -> None:
        async for position, order in cursor:
            if isinstance(order, Order):
                await self._unconfirmed.acquire()
                task = tasks.create_task(self._carry_out(order, position, let_go))  # tasks start in order
                task.add_done_callback(lambda _: self._unconfirmed.release())

    async def _carry_out(self, order: Order, position: int, let_go: LetGo) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CONFIRM_TIMEOUT):
                if isinstance(order, CheckReqInput):
                    await let_go(order.rids)
                answers = self._give(order)
                obeyed = self.loading or await answers.get()
                if isinstance(order, PauseGenerationReqInput):
                    await self._bus.outbox.flush()  # so that no row follows the confirmation
                revision = 0 if isinstance(order, FlushCacheReqInput | CheckReqInput) else position
                self._bus.post(
                    OrderConfirmation(rid=order.rid, executor=self._name, obeyed=obeyed, revision=revision)
                )

    def _give(self, order: Order) -> asyncio.Queue[bool]:
        """The queue will hold the engine's answer."""
        answers: asyncio.Queue[bool] = asyncio.Queue()
        if isinstance(order, PauseGenerationReqInput):
            logger.warning("%s", pause_warning(order))
            self.paused = order.mode
            self.unpaused.clear()
        elif isinstance(order, ContinueGenerationReqInput):
            if self.paused:
                logger.warning("Generation continues.")
            self.paused = None
            self.unpaused.set()
        elif self.loading:
            return answers
        self._commands.put(PendingOrder(order, answers.put_nowait))
        return answers
