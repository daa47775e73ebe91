"""Ends the requests that no gateway wants any more. It runs beside the output processor.

Gateways name the requests that they hold in a lease, every second. A time-out is an `AbortReq` in the
request's partition, so stage logic reads no clock and a second reaper is harmless. Silence is counted
in rounds in which the broker answered, so neither its absence nor this process's own pause counts.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from tokenbus.infra.bus import Bus, BusError, notices
from tokenbus.infra.bus.reads import find_record, stream_info
from tokenbus.infra.bus.streams import RECORDS
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.ids import request_id_of
from tokenbus.schemas.records import TIMED_OUT, ClaimsNotice, Notice, Outcome, RequestRecord, RouteLease

logger = logging.getLogger(__name__)

LEASE = 15
"""Rounds for which a gateway may be silent and lose nothing."""
DOUBT = 3
"""Rounds after which a lease is overdue."""

ABANDONED = Failure(
    message="The request was ended, since no client was reading it.", status=408, code="abandoned"
)

Live = Callable[[], Iterable[tuple[str, str, bool]]]
"""The live samples of the partitions that this process owns: id, route, and whether it has a token."""


@dataclass(slots=True)
class _Watch:
    """The numbers are rounds."""

    route: str
    holder: str
    held: int
    held_at_home: int
    record: RequestRecord | None = None


class Reaper:
    def __init__(self, bus: Bus, live: Live, interval: float = notices.INTERVAL) -> None:
        self._bus, self._live, self._interval = bus, live, interval
        self._round = 0
        self._watched: dict[str, _Watch] = {}
        self._heard: dict[str, int] = {}

    async def run(self) -> None:
        async with notices.listening(self._bus, self._hear):
            while True:
                await asyncio.sleep(self._interval)
                with suppress(BusError):
                    if any(self._live()):
                        await stream_info(self._bus, RECORDS)  # or this is no round
                    await self._inspect()

    def _hear(self, lease: Notice) -> None:
        if not isinstance(lease, RouteLease):
            return
        self._heard[lease.route] = self._round
        for request_id in lease.rids:
            if (watch := self._watched.get(request_id)) is not None:
                watch.holder, watch.held = lease.route, self._round
                if lease.route == watch.route:
                    watch.held_at_home = self._round

    async def _inspect(self) -> None:
        now = self._round = self._round + 1
        self._heard = {route: heard for route, heard in self._heard.items() if now - heard < DOUBT}
        known, self._watched = self._watched, {}
        samples: defaultdict[str, list[str]] = defaultdict(list)
        starting = []
        for rid, route, has_token in self._live():
            request_id = request_id_of(rid)
            if request_id not in self._watched:
                self._watched[request_id] = known.get(request_id) or _Watch(route, route, now, now)
            samples[request_id].append(rid)
            if not has_token:
                starting.append(rid)

        strays = {key: watch for key, watch in self._watched.items() if now - watch.held_at_home >= DOUBT}
        oldest = notices.least(watch.record.log_ends for watch in strays.values() if watch.record)
        if starting or oldest:
            await notices.announce(self._bus, ClaimsNotice(rids=starting, oldest=oldest))
        for request_id, watch in strays.items():
            watch.record = watch.record or await find_record(self._bus, request_id)
            if (failure := self._time_out(watch)) is not None:
                self._end(
                    AbortReq(rid=request_id, route=watch.route, rids=samples[request_id], failure=failure)
                )

    def _time_out(self, watch: _Watch) -> Failure | None:
        record, allowed = watch.record, float(LEASE)
        if record is not None:
            if time.time() > record.deadline:
                return TIMED_OUT
            if record.lifetime == "background":
                return None
            if record.lifetime == "resumable":
                # A gateway that is heard has let go of it. One that is silent may only be frozen.
                allowed = max(record.grace / self._interval, DOUBT if watch.holder in self._heard else LEASE)
        return ABANDONED if self._round - watch.held > allowed else None

    def _end(self, abort: AbortReq) -> None:
        assert abort.failure is not None
        logger.info("ending request %s: %s", abort.rid, abort.failure.code)
        record = self._watched.pop(abort.rid).record
        if record is None:
            self._bus.post(abort)
            return
        self._bus.post(record.abort(abort.failure))  # Its prompts that still wait in the queue go too.
        if record.outcome is None:
            outcome = Outcome(kind="failed", failure=abort.failure, finished_time=time.time())
            self._bus.post(replace(record, outcome=outcome))
