"""Connects an engine to the bus: the engine on the main thread, and all I/O on another.

The two share nothing but two queues: commands in, and rows and reports out. The engine never waits for
the bus, unless MAX_UNSTORED_STEPS of its steps have yet to be stored, or it is about to run a job that was
taken over. It stores a note first, so that a crash is not blamed on jobs that only waited. A suspect, which
earlier executors died with, runs alone for a few steps, between two notes, so that a crash can be blamed
on it. While paused, the engine takes commands and does not step. SIGTERM hands every job back and exits,
without waiting for the step.
"""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, cast

import uvloop
from msgspec.structs import replace

from tokenbus.infra.bus import CONTROL, Bus
from tokenbus.infra.process.lifecycle import SIGNALS, announce_drain
from tokenbus.infra.runtime.heartbeat import new_worker_id
from tokenbus.infra.settings import Settings
from tokenbus.schemas.base import Failure, Message
from tokenbus.schemas.control import HolderNote, StopReq
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.orders import (
    ContinueGenerationReqInput,
    FlushCacheReqInput,
    Order,
    PauseGenerationReqInput,
)
from tokenbus.schemas.outputs import BatchSampledOutput
from tokenbus.schemas.status import EngineStatus, SettingValues
from tokenbus.stages.executor.io.bus_thread import BusThread
from tokenbus.stages.executor.io.commands import (
    Command,
    Past,
    PendingOrder,
    Prefill,
    Prefilled,
    Report,
    Source,
    Start,
    expected_tokens,
    source_of,
)
from tokenbus.stages.executor.io.prefill_pool import PrefillPool
from tokenbus.stages.executor.io.served_weights import ServedWeights
from tokenbus.stages.executor.kv_cache.manager import KVCacheManager

if TYPE_CHECKING:
    from tokenbus.stages.executor.engine import Engine

logger = logging.getLogger(__name__)

MAX_UNSTORED_STEPS = 64
SWITCH_INTERVAL = 0.0005
"""How long the bus thread may wait for the GIL. Python's 5 ms would be paid on every hop."""
TRIAL_STEPS = 8
"""How many steps with tokens a suspect must survive."""
REPORTED_SETTINGS = (
    "revision",
    "load_format",
    "quantization",
    "gpu_memory_utilization",
    "num_gpu_blocks_override",
    "enable_prefix_caching",
    "enforce_eager",
    "speculative_ngram",
    "enable_lora",
    "max_loras",
    "max_lora_rank",
    "disaggregation_mode",
)
"""The heartbeat reports these settings, and the ones that the engine has resolved."""

REFUSED = Failure(message="The executor cannot run this request. See the server's log.", status=500)

Limits = tuple[int, int, dict[Source, int]]
"""A report's `limit`, `token_limit` and `served`."""


class AnyEngine(Protocol):
    before_run: Callable[[list[str]], None]

    @property
    def busy(self) -> bool: ...
    @property
    def room(self) -> int: ...
    @property
    def free_tokens(self) -> int: ...
    @property
    def state_tokens(self) -> int: ...
    @property
    def waiting(self) -> Counter[Source]: ...
    @property
    def last_waiting(self) -> str | None: ...
    @property
    def prefix_cache(self) -> KVCacheManager | None: ...
    def add(self, job: Any, attempt: int, pasts: Mapping[str, Past] | None, /) -> None: ...
    def emptied(self) -> AbstractContextManager[None]: ...
    def take_ended(self) -> list[str]: ...
    def stop(self, rid: str, /) -> None: ...
    def end_thinking(self, rid: str, /) -> None: ...
    def step(self) -> BatchSampledOutput: ...
    def halt(self, retract: bool) -> BatchSampledOutput: ...
    def flush_cache(self) -> None: ...
    def stats(self) -> EngineStatus: ...
    def resolved(self) -> SettingValues: ...


class ExecutorService:
    def __init__(self, settings: Settings, card: ModelCard, served: ServedWeights | None = None) -> None:
        """Join the bus, as an executor that is still loading. Raises StartupError."""
        self.name = new_worker_id("executor")
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._unstored = threading.Semaphore(MAX_UNSTORED_STEPS)
        self._ahead: list[asyncio.Future[int]] = []
        self._stored: asyncio.Future[Any] | None = None
        """Done once the latest rows are stored."""
        self._given: Counter[Source] = Counter()
        self._given_tokens = 0
        self._unannounced: dict[str, HolderNote] = {}
        """For each sample that was taken over and has yet to run here, its job's note."""
        self._paused = False
        self._prefilled: list[Prefilled] = []
        self._settings = {name: getattr(settings, name) for name in REPORTED_SETTINGS}
        joined: Future[tuple[asyncio.AbstractEventLoop, Bus, BusThread]] = Future()
        io = self._run_io(settings, card, served, joined)
        threading.Thread(target=uvloop.run, args=(io,), name="bus", daemon=True).start()
        self._loop, self._bus, self._bus_thread = joined.result()
        for number in SIGNALS:
            signal.signal(number, self._drain)

    def _drain(self, *_: object) -> None:
        announce_drain()
        self._loop.call_soon_threadsafe(self._bus_thread.drain)

    def run(self, engine: AnyEngine, on_ready: Callable[[], None]) -> NoReturn:
        sys.setswitchinterval(SWITCH_INTERVAL)
        self._bus_thread.settings = self._settings | engine.resolved()
        self._bus_thread.weights.resolve_dtype(str(self._bus_thread.settings.get("dtype", "auto")))
        self._bus_thread.advertiser.cache = engine.prefix_cache
        if self._bus_thread.pool:
            self._bus_thread.pool.open(cast("Engine", engine))
            self._prefilled = cast("Engine", engine).prefilled
        engine.before_run = self._announce
        self._hand_over(engine, None)
        on_ready()
        while True:
            if self._paused or not (engine.busy and self._commands.empty()):
                self._apply(engine, self._commands.get())
                while not self._commands.empty():
                    self._apply(engine, self._commands.get())
                self._hand_over(engine, None)
            if engine.busy and not self._paused:
                self._hand_over(engine, engine.step())

    def open_adapters(self, cache: Any) -> None:
        """Call it before `run`. Returns once the adapter cache, if any, holds the loaded adapters."""
        asyncio.run_coroutine_threadsafe(self._bus_thread.adapters.open(cache), self._loop).result()

    def send_ahead(self, message: Message) -> None:
        """For an engine, during a step: the step's rows are sent only once this is stored."""
        self._loop.call_soon_threadsafe(lambda: self._ahead.extend(self._bus.post(message)))

    def _apply(self, engine: AnyEngine, command: Command) -> None:
        if isinstance(command, Start):
            (self._try_alone if command.suspect else self._add)(engine, command)
        elif isinstance(command, Prefill):
            self._add_prefill(cast("Engine", engine), command)
        elif isinstance(command, PendingOrder):
            obeyed = self._obey(engine, command.order)
            self._hand_over(engine, None)
            self._loop.call_soon_threadsafe(command.answer, obeyed)
        elif isinstance(command, StopReq):
            for rid in command.rids:
                engine.stop(rid)
                self._unannounced.pop(rid, None)
        else:
            for rid in command.rids:
                engine.end_thinking(rid)

    def _obey(self, engine: AnyEngine, order: Order) -> bool:
        match order:
            case PauseGenerationReqInput():
                self._paused = True
                self._hand_over(engine, engine.halt(retract=order.mode != "in_place"))
            case ContinueGenerationReqInput():
                self._paused = False
            case FlushCacheReqInput():
                load = engine.stats()
                if load.running or (load.waiting and not self._paused):
                    return False
                engine.flush_cache()
        return True

    def _add(self, engine: AnyEngine, start: Start) -> None:
        self._given[source_of(start.job)] += len(start.job.samples)
        self._given_tokens += len(start.job.samples) * expected_tokens(start.job)
        if start.pasts is not None and not start.suspect:
            self._unannounced |= dict.fromkeys(start.rids, start.note("running"))
        try:
            engine.add(start.job, start.attempt, start.pasts)
            if start.cache:
                cast("Engine", engine).add_cache(start.rids, start.cache)
        except Exception:
            logger.exception("cannot run job %s", start.job.rid)
            for rid in start.rids:
                engine.stop(rid)
            self._hand_over(engine, start.refusal(REFUSED))

    def _add_prefill(self, engine: "Engine", order: Prefill) -> None:
        try:
            engine.add_prefill(order)
        except Exception:
            logger.exception("cannot prefill job %s", order.job.rid)
            self._prefilled.append(Prefilled(order.key, None))

    def _try_alone(self, engine: AnyEngine, start: Start) -> None:
        logger.warning("running job %s alone, as its last executors died with it", start.job.rid)
        limits = self._limits(engine)  # while the other jobs still count
        with engine.emptied():
            self._store(start.note("alone"))
            self._add(engine, start)
            self._hand_over(engine, None, limits)
            steps = 0
            while engine.busy and steps < TRIAL_STEPS:
                rows = engine.step()
                steps += any(rows.token_ids)
                self._hand_over(engine, rows, limits)
            self._store(start.note("survived"))

    def _announce(self, rids: list[str]) -> None:
        notes: dict[str, HolderNote] = {}
        for rid in rids:
            if note := self._unannounced.pop(rid, None):
                notes.setdefault(note.rid, replace(note, rids=[])).rids.append(rid)
        self._store(*notes.values())

    def _store(self, *notes: HolderNote) -> None:
        for stored in [asyncio.run_coroutine_threadsafe(self._bus.send(note), self._loop) for note in notes]:
            stored.result()

    def _limits(self, engine: AnyEngine) -> Limits:
        waiting = engine.waiting
        served = {source: given - waiting[source] for source, given in self._given.items()}
        given_tokens = self._given_tokens + self._given.total() * engine.state_tokens
        return self._given.total() + engine.room, given_tokens + engine.free_tokens, served

    def _hand_over(
        self, engine: AnyEngine, rows: BatchSampledOutput | None, limits: Limits | None = None
    ) -> None:
        if rows:
            self._unstored.acquire()
        limit, token_limit, served = limits or self._limits(engine)
        busy_since = time.monotonic() if engine.busy and not self._paused else None
        stats, ended = engine.stats(), engine.take_ended()
        report = Report(
            limit, busy_since, stats, ended, token_limit, served, engine.state_tokens, engine.last_waiting
        )
        self._loop.call_soon_threadsafe(self._receive, rows, report)
        if self._prefilled:
            self._loop.call_soon_threadsafe(self._receive_prefilled, self._prefilled.copy())
            self._prefilled.clear()

    # The rest runs on the bus thread.

    def _receive(self, rows: BatchSampledOutput | None, report: Report) -> None:
        self._bus_thread.update(report)
        if rows:
            ahead, self._ahead = self._ahead, []
            self._stored = asyncio.gather(*self._bus.post(rows, ahead), return_exceptions=True)
            self._stored.add_done_callback(lambda _: self._unstored.release())

    def _receive_prefilled(self, results: list[Prefilled]) -> None:
        """The rows just before have their last prompt logprobs, which no token may overtake."""
        pool = cast(PrefillPool, self._bus_thread.pool)
        if self._stored is None:
            pool.finish(results)
        else:
            self._stored.add_done_callback(lambda _: pool.finish(results))

    async def _run_io(
        self,
        settings: Settings,
        card: ModelCard,
        served: ServedWeights | None,
        joined: Future[tuple[asyncio.AbstractEventLoop, Bus, BusThread]],
    ) -> None:
        try:
            bus = await Bus.connect(settings, self.name)
            control = await bus.follow(CONTROL)
        except Exception as error:
            joined.set_exception(error)
            return
        bus_thread = BusThread(bus, card, self.name, self._commands, settings, served)
        joined.set_result((asyncio.get_running_loop(), bus, bus_thread))
        try:
            await bus_thread.run(control)
        except Exception:
            logger.exception("lost the bus")
            os._exit(1)  # the main thread may be inside a kernel, or waiting for this one
        os._exit(bus_thread.exit_code)
