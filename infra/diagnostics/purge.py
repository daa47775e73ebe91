"""Erases a model's stored traffic, without pulling the logs from under a request that needs them.

It notes where each stream ends, waits for the requests that were unfinished then, and erases up to
there. So it works on a server that is never idle. The broker deletes a stream's files only if nothing
is left in them, so if the bus is idle afterwards, what came meanwhile is erased too.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

from nats.js import api
from nats.js.errors import NotFoundError

from tokenbus.infra.bus import JOBS, PRIORITY_JOBS, REQUESTS, Bus, BusError, Membership, notices
from tokenbus.infra.bus.archive import SUFFIXES, erase_from, find_record
from tokenbus.infra.bus.files import count_unfinished_batches
from tokenbus.infra.bus.link import TRANSIENT
from tokenbus.infra.bus.membership import HEARTBEAT_INTERVAL
from tokenbus.infra.bus.reads import Stored, fail_fast, first_after, stream_info
from tokenbus.infra.bus.streams import ONGOING, PAUSE, RESULTS, SNAPSHOTS, TRANSCRIPTS, Stream
from tokenbus.infra.diagnostics.backlog import Meter
from tokenbus.schemas.archive import ErasureNote
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import request_id_of
from tokenbus.schemas.records import Notice, RouteLease

POLL = 0.1
ROUND = 1.5 * notices.INTERVAL
"""Every gateway names its requests within this."""
ABORT_TIMEOUT = 5.0

PURGED = Failure(message="The server's operator has erased all requests.", status=503, code="purged")

Ends = dict[str, int]


class Contents(NamedTuple):
    messages: int
    bytes: int
    unfinished: int
    """Requests and jobs in the queues, and batches."""


class UnfinishedError(Exception):
    """Nothing was erased."""


async def contents(bus: Bus) -> Contents:
    states = await _states(bus)
    del states[bus.streams.stream(SNAPSHOTS)]  # an idle stage has one too
    return Contents(
        messages=sum(state.messages for state in states.values()),
        bytes=sum(state.bytes for state in states.values()),
        unfinished=await fail_fast(bus, bus.unfinished) + await _unfinished_batches(bus),
    )


async def purge_stopped(bus: Bus, *, force: bool) -> int:
    """Returns how many messages it erased. Raises UnfinishedError or BusError."""
    if (await contents(bus)).unfinished and not force:
        raise UnfinishedError
    return await _erase(bus, await _ends(bus))


async def purge_running(bus: Bus, max_wait: float, *, force: bool) -> int:
    """`purge_stopped` for a running server. With `force`, it aborts unfinished requests and does not wait."""
    deadline = time.monotonic() + max_wait
    while not force and await _unfinished_batches(bus):
        if time.monotonic() > deadline:
            raise UnfinishedError
        await asyncio.sleep(ROUND)
    membership = await bus.membership()
    await asyncio.sleep(HEARTBEAT_INTERVAL)
    archiving, ends = await _being_archived(bus), await _ends(bus)
    if await _is_idle(bus, membership):
        await _unshelve(bus, archiving)
        return await _erase(bus, ends)

    named: dict[str, float] = {}

    def hear(notice: Notice) -> None:
        if isinstance(notice, RouteLease):
            named.update(dict.fromkeys(notice.rids, time.monotonic()))

    async with notices.listening(bus, hear):
        await asyncio.sleep(ROUND)
        unfinished = list(named)
        if force:
            await _abort(bus, unfinished)
        try:
            async with asyncio.timeout(ABORT_TIMEOUT if force else max_wait):
                await _drained(bus, membership, ends)
                while any(named[rid] > time.monotonic() - ROUND for rid in unfinished):  # noqa: ASYNC110
                    await asyncio.sleep(POLL)
        except TimeoutError:
            if not force:
                raise UnfinishedError from None
    await _unshelve(bus, archiving)
    erased = await _erase(bus, ends)
    ends = await _ends(bus)
    return erased + (await _erase(bus, ends) if await _is_idle(bus, membership) else 0)


async def _unfinished_batches(bus: Bus) -> int:
    try:
        return await count_unfinished_batches(bus)
    except TRANSIENT as error:
        raise BusError(f"the broker does not answer ({error!r})") from error


async def _is_idle(bus: Bus, membership: Membership) -> bool:
    await membership.refresh()
    busy = any(any(worker.tables.values()) for worker in membership.workers())
    archiving = await _first_unfinished(bus, ONGOING)
    return not busy and not archiving and not (await contents(bus)).unfinished


async def _being_archived(bus: Bus) -> set[str]:
    request_ids, after = set(), 0
    while stored := await first_after(bus, ONGOING, after):
        request_ids.add(request_id_of(stored.subject.rpartition(".")[2]))
        after = stored.position
    return request_ids


async def _unshelve(bus: Bus, request_ids: set[str]) -> None:
    """The archiver shelves a request after it has ended, which may be beyond the ends that were noted."""
    for request_id, shelf in product(request_ids, (RESULTS, TRANSCRIPTS)):
        await fail_fast(bus, partial(erase_from, bus, shelf, request_id, shelf.carries))


async def _first_unfinished(bus: Bus, stream: Stream) -> Stored | None:
    """The notes of erasures that are done are not worth waiting for."""
    after = 0
    while (stored := await first_after(bus, stream, after)) and stored.subject.endswith(
        SUFFIXES[ErasureNote]
    ):
        after = stored.position
    return stored


async def _abort(bus: Bus, request_ids: list[str]) -> None:
    """A request that has no record yet is sent again by its gateway, once its message is gone."""
    for request_id in request_ids:
        if (record := await find_record(bus, request_id)) is not None and record.outcome is None:
            await fail_fast(bus, partial(bus.send, record.abort(PURGED)))


async def _drained(bus: Bus, membership: Membership, ends: Ends) -> None:
    """Follows the work down the pipeline, since a request without a client is named by no gateway."""

    async def has_passed(queue: Stream, end: int) -> bool:
        return (first := await _first_unfinished(bus, queue)) is None or first.position > end

    await _until(partial(has_passed, REQUESTS, ends[bus.streams.stream(REQUESTS)]))
    job_ends = {queue: (await stream_info(bus, queue)).state.last_seq for queue in (JOBS, PRIORITY_JOBS)}
    for queue, end in job_ends.items():
        await _until(partial(has_passed, queue, end))
    meter, processed = Meter(bus, membership), time.monotonic()

    async def is_decoded() -> bool:
        elapsed, report = time.monotonic() - processed, await meter.measure()
        return all(load.oldest <= elapsed for load in report.stages if load.stage == "detokenizer")

    await _until(is_decoded)
    await _until(partial(has_passed, ONGOING, ends[bus.streams.stream(ONGOING)]))


async def _until(condition: Callable[[], Awaitable[bool]]) -> None:
    while not await condition():  # noqa: ASYNC110 (the broker has no event for these)
        await asyncio.sleep(POLL)


async def _states(bus: Bus) -> dict[str, api.StreamState]:
    """The state of every stream but the bucket, which holds nothing of any request."""

    async def ask(name: str) -> None:
        with suppress(NotFoundError):
            states[name] = (await bus.link.js.stream_info(name)).state

    states: dict[str, api.StreamState] = {}
    for config in bus.streams.stream_configs():
        if config.name and config.name != bus.streams.stream(PAUSE):
            await fail_fast(bus, partial(ask, config.name))
    return states


async def _ends(bus: Bus) -> Ends:
    return {name: state.last_seq for name, state in (await _states(bus)).items()}


async def _erase(bus: Bus, ends: Ends) -> int:
    before, snapshots = await _states(bus), bus.streams.stream(SNAPSHOTS)
    erased = 0
    for name, end in ends.items():
        if name == snapshots:  # all of them: a new owner reads what is left of its log instead
            await fail_fast(bus, partial(bus.link.js.purge_stream, name))
        elif end:
            await fail_fast(bus, partial(bus.link.js.purge_stream, name, end + 1))
    for name, after in (await _states(bus)).items():
        if name != snapshots:
            arrived = after.last_seq - before[name].last_seq
            erased += max(before[name].messages + arrived - after.messages, 0)
    return erased
