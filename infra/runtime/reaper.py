"""Ends the requests that no gateway wants any more. It runs beside the output processor.

Gateways name the requests that they hold in a lease, every second. A time-out is an `AbortReq` in the
request's partition, so stage logic reads no clock and a second reaper is harmless. Silence is counted
in rounds in which the broker answered, so neither its absence nor this process's own pause counts.
So is a request's time, which no host's clock can then cut short.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from tokenbus.infra.bus import Bus, BusError, notices
from tokenbus.infra.bus.archive import enter, find_record
from tokenbus.infra.bus.membership import listen_for_exits
from tokenbus.infra.bus.outbox import ShelfFullError
from tokenbus.infra.bus.reads import stream_info
from tokenbus.infra.bus.streams import RECORDS
from tokenbus.infra.bus.unfinished import aborts_of_all
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.ids import request_id_of
from tokenbus.schemas.records import TIMED_OUT, ClaimsNotice, Notice, Outcome, RequestRecord, RouteLease

logger = logging.getLogger(__name__)

LEASE = 15
"""Rounds for which a gateway may be silent and lose nothing."""
OVERDUE = 3
"""Rounds after which a lease is overdue."""
REMEMBERED_EXITS = 1024

ABANDONED = Failure(
    message="The request was ended, since no client was reading it.", status=408, code="abandoned"
)

Live = Callable[[], Iterable[tuple[str, str, int]]]
"""The live samples of the partitions that this process owns: id, route, and number of tokens."""


async def end_plain_requests(bus: Bus, before: float) -> None:
    """End those queued `before` a time at which every gateway was gone, without waiting for their leases.

    A request that has no record goes too, since its client was never given its id.
    """
    with suppress(BusError):  # The leases then run out.
        for abort in await aborts_of_all(bus, before):
            record = await find_record(bus, abort.rid)
            if record is None or record.lifetime == "plain":
                await bus.send(replace(abort, failure=ABANDONED))


@dataclass(slots=True)
class _Tracked:
    route: str
    """The gateway that accepted the request."""
    holder: str
    """The gateway whose lease named it last."""
    held: int
    """The last round in which any gateway's lease named it."""
    held_by_origin: int
    """The last round in which the lease of `route` did."""
    since: int
    record: RequestRecord | None = None
    tokens: int = 0
    running: int = 0
    """The rounds in which it has gained tokens."""


class Reaper:
    def __init__(self, bus: Bus, live: Live, interval: float = notices.INTERVAL) -> None:
        self._bus, self._live, self._interval = bus, live, interval
        self._round = 0
        self._tracked: dict[str, _Tracked] = {}
        self._heard: dict[str, int] = {}
        self._exited: deque[str] = deque(maxlen=REMEMBERED_EXITS)
        """Workers that a supervisor has seen exit. A gateway's name is its route."""

    async def run(self) -> None:
        await listen_for_exits(self._bus.link, self._exited.append)
        async with notices.listening(self._bus, self._hear):
            while True:
                await asyncio.sleep(self._interval)
                with suppress(BusError):
                    if any(self._live()):
                        await stream_info(self._bus, RECORDS)  # a round counts only if the broker answers
                    await self._inspect()

    def _hear(self, lease: Notice) -> None:
        if not isinstance(lease, RouteLease):
            return
        self._heard[lease.route] = self._round
        for request_id in lease.rids:
            if (tracked := self._tracked.get(request_id)) is not None:
                tracked.holder, tracked.held = lease.route, self._round
                if lease.route == tracked.route:
                    tracked.held_by_origin = self._round

    async def _inspect(self) -> None:
        now = self._round = self._round + 1
        self._heard = {route: heard for route, heard in self._heard.items() if now - heard < OVERDUE}
        known, self._tracked = self._tracked, {}
        samples: defaultdict[str, list[str]] = defaultdict(list)
        tokens: Counter[str] = Counter()
        starting = []
        for rid, route, count in self._live():
            request_id = request_id_of(rid)
            if request_id not in self._tracked:
                self._tracked[request_id] = known.get(request_id) or _Tracked(route, route, now, now, now)
            samples[request_id].append(rid)
            tokens[request_id] += count
            if not count:
                starting.append(rid)
        for request_id, tracked in self._tracked.items():
            tracked.running += tokens[request_id] > tracked.tokens
            tracked.tokens = tokens[request_id]

        exited = set(self._exited)
        orphans = {
            key: tracked
            for key, tracked in self._tracked.items()
            if now - tracked.held_by_origin >= OVERDUE or tracked.route in exited
        }
        if starting:
            await notices.announce(self._bus, ClaimsNotice(rids=starting))
        ended = 0
        for request_id, tracked in orphans.items():
            tracked.record = tracked.record or await self._adopt(request_id)
            if (failure := self._time_out(tracked)) is not None:
                self._end(
                    AbortReq(rid=request_id, route=tracked.route, rids=samples[request_id], failure=failure)
                )
                ended += failure is ABANDONED
        if ended:
            logger.info("dropping requests whose client or gateway has gone: %d", ended)

    async def _adopt(self, request_id: str) -> RequestRecord | None:
        """An orphan's record. Its gateway may have gone without archiving it."""
        record = await find_record(self._bus, request_id)
        if record is not None and record.lifetime != "plain" and record.outcome is None:
            with suppress(ShelfFullError):
                await enter(self._bus, record)
        return record

    def _time_out(self, tracked: _Tracked) -> Failure | None:
        record, allowed = tracked.record, float(LEASE)
        if record is not None:
            rounds = tracked.running if record.lifetime == "background" else self._round - tracked.since
            if rounds * self._interval > record.timeout:
                return TIMED_OUT
            if record.lifetime == "background":
                return None
            if record.lifetime == "plain" and tracked.holder in self._exited:
                return ABANDONED  # Its client's connection has ended with that process.
            if record.lifetime == "resumable":
                # A gateway that is heard has let go of it. One that is silent may only be frozen.
                allowed = max(
                    record.grace / self._interval, OVERDUE if tracked.holder in self._heard else LEASE
                )
        return ABANDONED if self._round - tracked.held > allowed else None

    def _end(self, abort: AbortReq) -> None:
        assert abort.failure is not None
        if abort.failure is not ABANDONED:  # Those come by the hundred, and are logged together.
            logger.info("ending request %s: %s", abort.rid, abort.failure.code)
        record = self._tracked.pop(abort.rid).record
        if record is None:
            self._bus.post(abort)
            return
        self._bus.post(record.abort(abort.failure))  # Its prompts that still wait in the queue go too.
        if record.outcome is None:
            outcome = Outcome(kind="failed", failure=abort.failure, finished_time=time.time())
            self._bus.post(replace(record, outcome=outcome))
