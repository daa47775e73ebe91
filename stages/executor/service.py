"""Connects an engine to the bus: the engine on the main thread, and all I/O on another.

The two share nothing but two queues: commands in, and rows and reports out. The engine never waits for
the bus, unless MAX_UNSTORED_STEPS of its steps have yet to be stored.
"""

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NoReturn, Protocol

import uvloop

from tokenbus.infra.bus import CONTROL, Bus
from tokenbus.infra.runtime.heartbeat import new_worker_id
from tokenbus.infra.settings import Settings
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import StopReq
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.outputs import BatchSampledOutput, Extras
from tokenbus.schemas.requests import TokenizedGenerateReqInput as Job
from tokenbus.stages.executor.intake import Command, Intake, Report, Start

logger = logging.getLogger(__name__)

MAX_UNSTORED_STEPS = 64
SWITCH_INTERVAL = 0.0005
"""How long the I/O thread may wait for the GIL. Python's 5 ms would be paid on every hop."""


class Engine(Protocol):
    @property
    def busy(self) -> bool: ...
    @property
    def room(self) -> int: ...
    def add(self, job: Job, attempt: int, /) -> None: ...
    def stop(self, rid: str, /) -> None: ...
    def end_thinking(self, rid: str, /) -> None: ...
    def step(self) -> BatchSampledOutput: ...
    def stats(self) -> object: ...


class ExecutorService:
    def __init__(self, settings: Settings, card: ModelCard) -> None:
        """Join the bus, as an executor that is still loading. Raises StartupError."""
        self.name = new_worker_id("executor")
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._unstored = threading.Semaphore(MAX_UNSTORED_STEPS)
        self._given = 0
        joined: Future[tuple[asyncio.AbstractEventLoop, Bus, Intake]] = Future()
        io = self._run_io(settings, card, joined)
        threading.Thread(target=uvloop.run, args=(io,), name="bus", daemon=True).start()
        self._loop, self._bus, self._intake = joined.result()

    def run(self, engine: Engine, on_ready: Callable[[], None]) -> NoReturn:
        sys.setswitchinterval(SWITCH_INTERVAL)
        self._hand_over(engine, None)
        on_ready()
        while True:
            if not (engine.busy and self._commands.empty()):
                self._apply(engine, self._commands.get())
                while not self._commands.empty():
                    self._apply(engine, self._commands.get())
                self._hand_over(engine, None)
            if engine.busy:
                self._hand_over(engine, engine.step())

    def _apply(self, engine: Engine, command: Command) -> None:
        if isinstance(command, Start):
            self._given += len(command.job.samples)
            try:
                engine.add(command.job, command.attempt)
            except Exception:
                logger.exception("cannot run job %s", command.job.rid)
                for sample in command.job.samples:
                    engine.stop(sample.rid)
                self._hand_over(engine, _refusal(command))
        else:
            act = engine.stop if isinstance(command, StopReq) else engine.end_thinking
            for rid in command.rids:
                act(rid)

    def _hand_over(self, engine: Engine, rows: BatchSampledOutput | None) -> None:
        if rows:
            self._unstored.acquire()
        report = Report(self._given + engine.room, time.monotonic() if engine.busy else None, engine.stats())
        self._loop.call_soon_threadsafe(self._receive, rows, report)

    # The rest runs on the I/O thread.

    def _receive(self, rows: BatchSampledOutput | None, report: Report) -> None:
        self._intake.update(report)
        if rows:
            stored = asyncio.gather(*self._bus.post(rows), return_exceptions=True)
            stored.add_done_callback(lambda _: self._unstored.release())

    async def _run_io(
        self,
        settings: Settings,
        card: ModelCard,
        joined: Future[tuple[asyncio.AbstractEventLoop, Bus, Intake]],
    ) -> None:
        try:
            bus = await Bus.connect(settings, self.name)
            control = await bus.follow(CONTROL)
        except Exception as error:
            joined.set_exception(error)
            return
        intake = Intake(bus, card, self.name, self._commands)
        joined.set_result((asyncio.get_running_loop(), bus, intake))
        try:
            await intake.run(control)
        except Exception:
            logger.exception("lost the bus")
            os._exit(1)  # the main thread may be inside a kernel, or waiting for this one


def _refusal(start: Start) -> BatchSampledOutput:
    count = len(start.job.samples)
    failure = Failure(message="The executor cannot run this request. See the server's log.", status=500)
    return BatchSampledOutput(
        rids=[sample.rid for sample in start.job.samples],
        routes=[start.job.route] * count,
        attempts=[start.attempt] * count,
        offsets=[0] * count,
        token_ids=[[]] * count,
        extras=[Extras(failure=failure)] * count,
    )
