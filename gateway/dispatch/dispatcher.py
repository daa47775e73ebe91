"""The gateway's end of the bus: its table of open requests, and how each one enters and leaves it.

A request that this gateway sent is in the table until it ends, with or without a client, and whatever
is unfinished then is aborted. A reader of a response that is being resumed only reads: its leaving
ends nothing.
"""

import asyncio
import logging
import math
import time
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from tokenbus.gateway.dispatch import records
from tokenbus.gateway.dispatch.admission import BROKER_AWAY, Admission
from tokenbus.gateway.dispatch.feeds import Feeds
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.dispatch.tombstones import Tombstones
from tokenbus.gateway.dispatch.watchdog import Watchdog
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.images.room import ImageRoom
from tokenbus.gateway.limits import MAX_OPEN_SAMPLES
from tokenbus.gateway.metrics import RequestMetrics
from tokenbus.infra.bus import TEXT, Bus, Cursor, notices
from tokenbus.infra.settings import Settings
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.records import TIMED_OUT, RequestRecord, RouteLease
from tokenbus.schemas.requests import TokenizerVerdict

logger = logging.getLogger(__name__)

MAX_RESUBMITS = 3
CATCH_UP_SECONDS = 3.0

BUSY = Failure(message="The server has too many open requests. Try again.", status=429, code="overloaded")
LOST = Failure(message="The server has lost this request. Try again.", status=500, code="request_lost")
SHUTTING_DOWN = Failure(message="The server is shutting down. Try again.", status=503, code="shutting_down")


@dataclass(slots=True)
class _Ticket:
    state: ReqState
    stored: asyncio.Future[int]
    recorded: asyncio.Future[int] | None = None
    resubmits: int = 0


class Dispatcher:
    def __init__(
        self,
        bus: Bus,
        settings: Settings,
        route: str,
        replies: Cursor,
        metrics: RequestMetrics,
        room: ImageRoom,
    ) -> None:
        self.route, self.settings = route, settings
        self.admission, self.watchdog = Admission(bus), Watchdog()
        self.feeds = Feeds(bus, route, replies, self._on_verdict, metrics.on_tokens)
        self.tombstones = Tombstones(bus, lambda: (ticket.state for ticket in self._tickets.values()))
        self._bus, self._metrics, self._room = bus, metrics, room
        self._tickets: dict[str, _Ticket] = {}
        self._readers: set[ReqState] = set()
        self._read_lately: set[str] = set()
        """So that a resume renews its request's grace, however briefly it lasts."""
        self._unstored: dict[str, RequestRecord] = {}
        self._samples = 0
        self._closing = False
        self._swept, self._woke = time.monotonic(), -math.inf

    @property
    def timeout(self) -> float:
        """A request must end before the logs forget its beginning."""
        return min(self.settings.request_timeout, self.admission.longest_life)

    @property
    def idle(self) -> bool:
        return not self._tickets and not self._readers

    def tables(self) -> dict[str, int]:
        return {"requests": len(self._tickets), "readers": len(self._readers), **self.feeds.tables()}

    def state_of(self, request_id: str) -> ReqState | None:
        """Of a request that this gateway sent, and has not closed."""
        ticket = self._tickets.get(request_id)
        return ticket.state if ticket else None

    def record_of(self, request_id: str) -> RequestRecord | None:
        """None unless this gateway may know better than the bus."""
        ticket = self._tickets.get(request_id)
        return ticket.state.record if ticket else self._unstored.get(request_id)

    async def open(self, state: ReqState) -> None:
        """Return once a request is accepted, or a reader is being fed. Always `release` it afterwards."""
        if len(self._tickets) + self._room.waiting < self.settings.max_concurrent_requests:
            await self._room.enter(state)
        elif not state.reads_back:
            raise ApiError(BUSY)
        await self.admission.sit_out_restart()
        aborts = await self.tombstones.aborts_for(state.labels) if state.labels else ()
        if self._closing:
            raise ApiError(SHUTTING_DOWN)
        # Readers are counted apart, so that new work cannot keep a client from resuming.
        count = len(self._readers if state.reads_back else self._tickets)
        crowded = not state.reads_back and self._samples + len(state.samples) > MAX_OPEN_SAMPLES
        if crowded or count >= self.settings.max_concurrent_requests:
            raise ApiError(BUSY)
        if state.reads_back:
            self._readers.add(state)
            self._read_lately.add(state.request.rid)
            if not state.ended:
                self.feeds.join(state)
            return
        ticket = self._submit(state)
        for abort in aborts:
            self._bus.post(abort)
        await state.accepted()
        if state.lasts and ticket.recorded is not None:  # Its client may resume as soon as it has the id.
            await state.until(ticket.recorded)

    def release(self, state: ReqState) -> None:
        """Its client has had the whole reply, or has left."""
        if state.reads_back:
            self._close_reader(state)
        elif state.lasts and state.announced and not state.ended:
            state.detach()
            if state.parked:
                self.feeds.join(state)
        else:
            self._close(state)

    def lease(self) -> RouteLease:
        own = [ticket.state for ticket in self._tickets.values()]
        held, self._read_lately = self._read_lately, set()
        held.update(s.request.rid for s in (*own, *self._readers) if s.attended or s.lifetime == "background")
        # A parked request is left out, or one slow client could close the server to all others.
        oldest = notices.least(state.record.log_ends for state in own if state.record and not state.parked)
        return RouteLease(route=self.route, rids=list(held), oldest=oldest)

    def sweep(self) -> None:
        """End what is overdue, and close what has ended while nobody was reading."""
        now = time.monotonic()
        if now - self._swept > CATCH_UP_SECONDS:
            self._woke = now
        self._swept = now
        # After a freeze, the log may hold the end of what looks overdue, so it is read first.
        horizon = now - self.timeout if now - self._woke > CATCH_UP_SECONDS else -math.inf
        for ticket in list(self._tickets.values()):
            state = ticket.state
            if self.admission.stuck and state.verdict is None and not ticket.stored.done():
                state.fail(BROKER_AWAY)
            elif state.opened_time < horizon and not state.ended:
                state.fail(TIMED_OUT)
            if state.ended:
                self._close(state)
        for state in list(self._readers):
            if state.opened_time < horizon and not state.ended:
                state.fail(TIMED_OUT)
            if state.ended:
                self._close_reader(state)

    def resubmit(self, state: ReqState) -> None:
        ticket = self._tickets[state.request.rid]
        ticket.resubmits += 1
        if ticket.resubmits > MAX_RESUBMITS:
            state.fail(LOST)
        else:
            logger.warning("request %s is silent and not queued, so it is sent again", state.request.rid)
            self._bus.counters["resubmitted"] += 1
            self._bus.post(state.request)

    def shut(self) -> None:
        self._closing = True
        self.turn_away(SHUTTING_DOWN)

    def turn_away(self, failure: Failure) -> None:
        """Fail every request that no other gateway can carry on."""
        for ticket in list(self._tickets.values()):
            if not ticket.state.ended and not (ticket.state.lasts and ticket.state.announced):
                ticket.state.fail(failure)
        self.sweep()

    def _submit(self, state: ReqState) -> _Ticket:
        self.admission.check()
        (stored,) = self._bus.post(state.request)
        stored.add_done_callback(partial(_fail_unless_stored, state))
        self.admission.expect(stored)
        for label in state.labels:
            self.admission.excuse(*self._bus.post(label))
        if state.record is not None:
            state.record = replace(state.record, log_ends=self.admission.log_ends)
        state.position = max(self.feeds.position, self.admission.log_ends.get(TEXT.name, 0)) + 1
        ticket = self._tickets[state.request.rid] = _Ticket(state, stored)
        self._samples += len(state.samples)
        self.feeds.join(state)
        self.watchdog.add(state)
        return ticket

    def _on_verdict(self, verdict: TokenizerVerdict, position: int, stored: float) -> None:
        ticket = self._tickets.get(verdict.rid)
        if ticket is None or ticket.state.verdict is not None:
            return
        state = ticket.state
        prompts = state.record.num_prompts if state.record else 1
        if verdict.failure is None and len(verdict.prompts) != prompts:
            self._bus.link.count_garbage("a verdict for another number of prompts")
            return
        state.on_verdict(verdict)
        if state.record is not None:
            state.record = records.timed(state.record, verdict, stored)
        if state.record is not None and verdict.failure is None:
            state.record = records.accepted(state.record, state, position)
            (ticket.recorded,) = self._bus.post(state.record)  # It is stored while the prompt is prefilled.

    def _close(self, state: ReqState) -> None:
        self._room.leave(state)
        if self._tickets.pop(state.request.rid, None) is None:
            return
        self._samples -= len(state.samples)
        self.feeds.leave(state)
        self.watchdog.remove(state)
        self._settle(state)
        if state.record is not None and not state.refused:
            self._metrics.on_close(state)

    def _close_reader(self, state: ReqState) -> None:
        if state not in self._readers:
            return
        self._readers.remove(state)
        self.feeds.leave(state)
        assert state.record is not None
        # The gateway that sent it may be gone, so whoever finds its end in the log writes that down.
        found_end = state.last_position is not None and state.record.outcome is None
        if found_end and state.request.rid not in self._tickets:
            self._settle(state)

    def _settle(self, state: ReqState) -> None:
        state.conclude()
        if not state.refused and (rids := state.running_rids()):
            request = state.request
            self._bus.post(AbortReq(rid=request.rid, route=request.route, rids=rids, failure=state.failure))
        if state.record is not None:
            record = self._unstored[state.record.rid] = records.ended(state.record, state)
            (stored,) = self._bus.post(record)
            stored.add_done_callback(lambda _: self._unstored.pop(record.rid, None))
            if state.on_settled is not None:
                state.on_settled(state, record)


def _fail_unless_stored(state: ReqState, stored: asyncio.Future[int]) -> None:
    if stored.cancelled() or stored.exception() is not None:
        state.fail(BROKER_AWAY)
