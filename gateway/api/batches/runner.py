"""Every gateway looks for batches that no live gateway owns, and runs them to their end.

The stored results say which lines are done, and readers drop repeats. So a new owner just goes on, and a
wrong guess about ownership costs only work.
"""

import asyncio
import itertools
import logging
import time
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

import numpy as np
from msgspec.structs import replace
from starlette.types import ASGIApp

from tokenbus.gateway.api.batches.caller import Caller
from tokenbus.gateway.api.batches.housekeeping import STORE_FULL, Sweeper, check_room
from tokenbus.gateway.api.batches.lines import Line, read_lines, result_line
from tokenbus.gateway.api.batches.results import Results
from tokenbus.gateway.api.batches.window import OpenLine
from tokenbus.gateway.errors import ApiError, refusal
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus import BusError
from tokenbus.infra.bus.files import FileGoneError, FileStore, LineSet, StoreFullError, unfinished_batches
from tokenbus.infra.tasks import end
from tokenbus.schemas.base import Failure
from tokenbus.schemas.batches import MAX_BATCH_LINES, BatchOutcome, BatchRecord, FileRecord, TokenCounts

logger = logging.getLogger(__name__)

ROUND = 0.5
SWEEP_ROUNDS = 10
SILENT_ROUNDS = 3
"""An owner must be missing for this long. After an outage of the broker, everyone is for a moment."""
MAX_RUNNING = 4
"""How many of one key's batches a gateway runs at once."""
CHECKPOINT_SECONDS = 1.0

DUPLICATE = Failure(
    message="An earlier line has the same `custom_id`.", param="custom_id", code="duplicate_custom_id"
)
INPUT_GONE = Failure(message="The input file has been deleted.", code="file_not_found")
BROKEN = Failure(message="The gateway failed. Its log has the cause.", status=500, code="server_error")
_NOT_RUN: dict[BatchOutcome, Failure] = {
    "cancelled": Failure(message="The batch was cancelled first.", code="batch_cancelled"),
    "expired": Failure(message="The batch's `completion_window` ended first.", code="batch_expired"),
}


class _NotOursError(Exception):
    """Another gateway has taken the batch over, or it has been purged."""


class Runner:
    def __init__(self, app: ASGIApp, models: ModelRegistry) -> None:
        self._models, self._caller = models, Caller(app, models)
        self._runs: dict[str, tuple[str, asyncio.Task[None]]] = {}
        """By batch, with its tenant."""
        self._ownerless: Counter[str] = Counter()
        self._sweepers: dict[Pipeline, Sweeper] = {}

    async def run(self) -> None:
        """Until cancelled. The results so far are then stored, if the broker takes them soon."""
        try:
            for rounds in itertools.count(1):
                await asyncio.sleep(ROUND)
                with suppress(BusError, StoreFullError):
                    await self._look()
                    if rounds % SWEEP_ROUNDS == 0:
                        await self._sweep()
        finally:
            await end([task for _, task in self._runs.values()])

    async def _look(self) -> None:
        before, self._ownerless = self._ownerless, Counter()
        for pipeline in self._models:
            others = {one.worker for one in pipeline.membership.workers()} - {pipeline.route}
            for batch in sorted(unfinished_batches(await pipeline.files.records()), key=lambda one: one.id):
                if batch.id in self._runs or batch.owner in others:
                    continue
                self._ownerless[batch.id] = before[batch.id] + 1
                is_free = batch.owner in ("", pipeline.route) or self._ownerless[batch.id] >= SILENT_ROUNDS
                running = sum(tenant == batch.tenant for tenant, _ in self._runs.values())
                if is_free and (running < MAX_RUNNING or _ending(batch)):
                    await self._take(pipeline, batch)

    async def _take(self, pipeline: Pipeline, seen: BatchRecord) -> None:
        def claim(batch: BatchRecord) -> BatchRecord:
            return replace(batch, owner=pipeline.route) if batch.owner == seen.owner else batch

        if (batch := await pipeline.files.change(seen.id, claim)) and batch.owner == pipeline.route:
            task = asyncio.create_task(_Run(pipeline, self._caller, batch).run())
            task.add_done_callback(lambda _: self._runs.pop(seen.id))
            self._runs[batch.id] = batch.tenant, task

    async def _sweep(self) -> None:
        self._sweepers = {
            one: self._sweepers.get(one) or Sweeper(one.files, one.settings) for one in self._models
        }
        for sweeper in self._sweepers.values():
            await sweeper.sweep()


class _Run:
    """One gateway's work on one batch."""

    def __init__(self, pipeline: Pipeline, caller: Caller, batch: BatchRecord) -> None:
        self._pipeline, self._caller, self._batch = pipeline, caller, batch
        self._store = FileStore(pipeline.bus, patient=True)
        self._results = Results(self._store, batch)
        self._duplicates = LineSet()
        self._calls: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        with suppress(_NotOursError, BusError, StoreFullError):  # If it is still ours, it is taken up again.
            if self._batch.outcome is None:
                await self._finalize(*await self._outcome())
            for file in self._batch.files:
                await self._store.put(file)
            await self._change(
                lambda batch: replace(batch, ended_at=batch.ended_at or int(time.time()), size=0)
            )

    async def _outcome(self) -> tuple[BatchOutcome, Failure | None]:
        try:
            self._results = await Results.stored(self._store, self._batch)
            total, now = await self._survey(), int(time.time())
            await self._change(
                lambda batch: replace(batch, total=total, in_progress_at=batch.in_progress_at or now)
            )
            if (ending := await self._run_lines()) is not None:
                async for line in self._lines_left():
                    self._fail(line, _NOT_RUN[ending])
            await self._flush()
        except (_NotOursError, BusError):
            raise
        except ApiError as error:
            return "failed", error.failure
        except StoreFullError:
            return "failed", STORE_FULL
        except FileGoneError:
            return "failed", INPUT_GONE
        except Exception:  # or it would be taken up, and fail, for ever
            logger.exception("failed on the batch %s", self._batch.id)
            return "failed", BROKEN
        return ending or "completed", None

    async def _survey(self) -> int:
        """Count the lines, and find those that repeat a `custom_id`. That takes 16 bytes a line."""
        total, numbers, hashes = 0, array("q"), array("q")
        async for line in self._lines():
            if line.number > MAX_BATCH_LINES:
                raise refusal(f"The input file has over {MAX_BATCH_LINES:,} lines.", code="too_many_tasks")
            total += 1
            if (custom_id := line.custom_id()) is not None:
                numbers.append(line.number)
                hashes.append(hash(custom_id))
        if not total:
            raise refusal("The input file has no lines.", code="empty_file")
        for number in np.delete(numbers, np.unique(hashes, return_index=True)[1]):
            self._duplicates.add(int(number))
        return total

    async def _run_lines(self) -> BatchOutcome | None:
        """Returns why it has stopped before the last line, if it has."""
        opened = await self._caller.open_queues(set())
        feeding = asyncio.create_task(self._feed())
        try:
            while not feeding.done():
                if ending := _ending(self._batch):
                    return ending
                await asyncio.wait([feeding], timeout=CHECKPOINT_SECONDS)
                await self._flush()
                await self._change(self._results.counted)
                opened = await self._caller.open_queues(opened)
            feeding.result()
        except asyncio.CancelledError:
            await self._flush()
            raise
        finally:
            await end([feeding])
            await end(self._calls.copy())
        return None

    async def _feed(self) -> None:
        async for line in self._lines_left():
            room = await self._caller.window.enter(self._batch.tenant, len(line.text))
            self._calls.add(task := asyncio.create_task(self._answer(line, room)))
            task.add_done_callback(partial(self._end_call, room))
        if self._calls:
            await asyncio.wait(self._calls)

    def _end_call(self, room: OpenLine, task: asyncio.Task[None]) -> None:
        self._calls.remove(task)
        self._caller.window.leave(room)

    async def _answer(self, line: Line, room: OpenLine) -> None:
        try:
            call = line.call(self._batch)
            if line.number in self._duplicates:
                raise ApiError(DUPLICATE)
            reply, tokens, failure = await self._caller.answer(self._batch, call, room)
            text = result_line(self._batch, line, reply, failure)
        except ApiError as error:
            self._fail(line, error.failure)
        except Exception:
            logger.exception("failed on line %d of the batch %s", line.number, self._batch.id)
            self._fail(line, BROKEN)
        else:
            self._results.add(line.number, text, tokens, failed=failure is not None)

    def _fail(self, line: Line, failure: Failure) -> None:
        self._results.add(
            line.number, result_line(self._batch, line, None, failure), TokenCounts(), failed=True
        )

    async def _lines(self) -> AsyncIterator[Line]:
        if not isinstance(file := await self._store.get(self._batch.input_file), FileRecord):
            raise FileGoneError
        async for line in read_lines(self._store.read(file)):
            yield line

    async def _lines_left(self) -> AsyncIterator[Line]:
        """Those without a result. They come no faster than results are stored."""
        async for line in self._lines():
            if line.number not in self._results.done:
                if self._results.is_due:
                    await self._flush()
                yield line

    async def _flush(self) -> None:
        keys = len(self._pipeline.settings.api_keys)
        await self._results.flush(partial(check_room, self._store, self._batch.tenant, keys))

    async def _finalize(self, outcome: BatchOutcome, failure: Failure | None) -> None:
        """Fix what the files hold. They are read back, since an earlier owner may have gone on writing."""
        results, now = await Results.stored(self._store, self._batch), int(time.time())

        def finalized(batch: BatchRecord) -> BatchRecord:
            if batch.outcome is not None:
                return batch
            return replace(
                results.counted(batch),
                outcome="cancelled" if batch.cancelling_at and failure is None else outcome,
                failure=failure,
                files=results.files(batch),
                finalizing_at=now,
            )

        await self._change(finalized)

    async def _change(self, change: Callable[[BatchRecord], BatchRecord]) -> None:
        route = self._pipeline.route
        batch = await self._store.change(
            self._batch.id, lambda old: change(old) if old.owner == route else old
        )
        if batch is None or batch.owner != route:
            raise _NotOursError
        self._batch = batch


def _ending(batch: BatchRecord) -> BatchOutcome | None:
    return "cancelled" if batch.cancelling_at else "expired" if time.time() > batch.expires_at else None
