"""The gateway's end of the bus: its table of open requests, and how each one enters and leaves that table.

A request that this gateway submitted is in the table until it ends, with or without a client, and whatever
is unfinished then is aborted. A reader that is attached to an earlier request only reads: its leaving ends
nothing.

A request that may outlive its client is archived as it is accepted. Any other is archived only if it lasts
until the logs have moved on.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from tokenbus.gateway.dispatch import records
from tokenbus.gateway.dispatch.admission import ARCHIVE_FULL, Admission, ImageBackpressure
from tokenbus.gateway.dispatch.early_aborts import EarlyAborts
from tokenbus.gateway.dispatch.key_shares import KeyShares
from tokenbus.gateway.dispatch.output_reader import OutputReader
from tokenbus.gateway.dispatch.private_ids import PrivateIds
from tokenbus.gateway.dispatch.state import ReqState, Sample
from tokenbus.gateway.dispatch.watchdog import Watchdog
from tokenbus.gateway.errors import BROKER_AWAY, ApiError
from tokenbus.gateway.limits import MAX_OPEN_SAMPLES
from tokenbus.infra.bus import TEXT, Bus, Cursor, notices
from tokenbus.infra.bus.archive import shelve
from tokenbus.infra.bus.outbox import ShelfFullError
from tokenbus.infra.bus.streams import CHECKPOINTS, ONGOING, Shelf
from tokenbus.infra.settings import Settings
from tokenbus.schemas.archive import ArchiveEntry
from tokenbus.schemas.base import BaseReq, Failure
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.conversations import ResponseInput
from tokenbus.schemas.pooling import AnyRequest
from tokenbus.schemas.records import (
    LOST,
    TIMED_OUT,
    LabelRecord,
    Lifetime,
    RequestRecord,
    RouteLease,
    Withdrawal,
)
from tokenbus.schemas.requests import BATCH_SUBQUEUE, GenerateReqInput, TokenizeReqInput, TokenizerVerdict

logger = logging.getLogger(__name__)

MAX_RESUBMITS = 3
CATCH_UP_SECONDS = 3.0

BUSY = Failure(message="The server has too many open requests. Try again.", status=429, code="overloaded")
SHUTTING_DOWN = Failure(message="The server is shutting down. Try again.", status=503, code="shutting_down")

OnSettled = Callable[[ReqState, RequestRecord], None]
"""Is called with a request's last record, which has the outcome."""


@dataclass(slots=True)
class _Submission:
    request: AnyRequest | TokenizeReqInput | None
    """Kept to be sent again. A large one is not, once it is accepted and has left the room for bodies."""
    kind: type[AnyRequest | TokenizeReqInput]
    subqueue: int
    state: ReqState
    labels: Sequence[LabelRecord]
    on_settled: OnSettled | None
    stored: asyncio.Future[int]
    """Resolves when the broker has the request."""
    recorded: list[asyncio.Future[int]] = field(default_factory=list)
    """They resolve when the broker has all that another gateway would need to carry the request on."""
    entered: asyncio.Future[int] | None = None
    """Resolves when the archive has the request's entry. None until the request is archived."""
    given: ResponseInput | None = None
    """A stored response's input, until it is archived."""
    resubmits: int = 0
    tokens: int = 0
    running: float = 0.0
    """The seconds in which a background request has gained tokens."""

    @property
    def has_record(self) -> bool:
        return self.kind is not TokenizeReqInput

    def time_used(self, now: float, elapsed: float) -> float:
        """Call it at each sweep. Background and batch work is charged only for running, never for waiting."""
        if self.state.record.lifetime != "background" and self.subqueue != BATCH_SUBQUEUE:
            return now - self.state.opened_time
        if (tokens := sum(sample.tokens for sample in self.state.samples)) > self.tokens:
            self.tokens, self.running = tokens, self.running + elapsed
        return self.running


class _Withdrawals:
    """Tells the workers at once which requests have lost their clients, so that none is prefilled.

    A request's abort does the same, but only after it has passed through two logs.
    """

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._rids: list[str] = []
        self._announcing: asyncio.Task[None] | None = None

    def add(self, request_id: str, stored: asyncio.Future[int]) -> None:
        """`stored` is the request's future in the outbox."""
        self._bus.outbox.withdraw(stored)
        self._rids.append(request_id)
        if self._announcing is None or self._announcing.done():
            self._announcing = asyncio.create_task(self._announce())

    async def _announce(self) -> None:
        while self._rids:
            rids, self._rids = self._rids, []
            await notices.announce(self._bus, Withdrawal(rids=rids))


class Dispatcher:
    def __init__(
        self,
        bus: Bus,
        settings: Settings,
        route: str,
        replies: Cursor,
        images: ImageBackpressure,
        on_tokens: Callable[[ReqState, Sample, float], None],
        on_close: Callable[[ReqState], None],
    ) -> None:
        self.route, self.settings = route, settings
        self.shares, self._withdrawals = KeyShares(settings), _Withdrawals(bus)
        self.admission, self.watchdog = Admission(bus, self.shares.subqueues), Watchdog()
        self.output_reader = OutputReader(bus, route, replies, self._on_verdict, on_tokens)
        self.early_aborts = EarlyAborts(
            bus, lambda: (label for one in self._submissions.values() for label in one.labels)
        )
        self.private_ids = PrivateIds(bus)
        self._bus, self._images, self._on_close = bus, images, on_close
        self._submissions: dict[str, _Submission] = {}
        self._readers: dict[ReqState, OnSettled | None] = {}
        self._read_lately: set[str] = set()
        """Requests read since the last lease, so that even the briefest resume renews a request's grace."""
        self._unstored: dict[str, RequestRecord] = {}
        self._closing = False
        self._swept, self._woke = time.monotonic(), -math.inf

    @property
    def idle(self) -> bool:
        return not self._submissions and not self._readers

    def tables(self) -> dict[str, int]:
        return {
            "requests": len(self._submissions),
            "readers": len(self._readers),
            **self.output_reader.tables(),
        }

    def state_of(self, request_id: str) -> ReqState | None:
        """The state of a request that this gateway submitted and has not closed."""
        submission = self._submissions.get(request_id)
        return submission.state if submission else None

    def record_of(self, request_id: str) -> RequestRecord | None:
        """The record of a request that is open here, or whose last record is not stored yet. Else None."""
        submission = self._submissions.get(request_id)
        return submission.state.record if submission else self._unstored.get(request_id)

    async def new_private_id(self, subqueue: int, *, outlives_client: bool = False) -> str:
        """Raises BusError."""
        await self.admission.wait_for_broker()
        return await self.private_ids.new(subqueue, outlives_client=outlives_client)

    def new_state(
        self,
        request: AnyRequest | TokenizeReqInput,
        id_prefix: str = "",
        lifetime: Lifetime = "plain",
        view: Struct | None = None,
    ) -> ReqState:
        """For a request that is about to be submitted. `view` has the options that shape its reply."""
        if isinstance(request, TokenizeReqInput):
            return ReqState(records.for_tokenizing(request))
        kept = {} if view is None or lifetime == "plain" else to_builtins(view)
        grace, timeout = self.settings.resume_grace, self.settings.request_timeout
        partition = self._bus.streams.partition_of(request.rid)
        return ReqState(
            records.opened(
                request, lifetime, id_prefix, kept, partition=partition, grace=grace, timeout=timeout
            )
        )

    async def submit(
        self,
        request: AnyRequest | TokenizeReqInput,
        state: ReqState,
        labels: Sequence[LabelRecord] = (),
        on_settled: OnSettled | None = None,
        *,
        is_large: bool = False,
    ) -> None:
        """Returns once the tokenizer has accepted the request. `release` the state even if this raises."""
        self._check_room(request.subqueue, len(state.samples), self._images.waiting)
        await self._images.enter(state, request)
        await self.admission.wait_for_broker()
        aborts = await self.early_aborts.aborts_for(labels) if labels else ()
        self._check_room(request.subqueue, len(state.samples))
        submission = self._publish(request, state, labels, on_settled, is_large)
        for abort in aborts:
            self._bus.post(abort)
        await state.accepted()
        if is_large:
            submission.request = None
        # The client may resume as soon as it has the id, and resuming starts from the record.
        if state.outlives_client:
            await _all_stored(state, submission.recorded)

    async def keep_input(self, state: ReqState, given: ResponseInput) -> None:
        """Have a stored response's input archived with its request, now or when that is."""
        if (submission := self._submissions.get(state.rid)) is None:
            return
        submission.given = given
        if submission.entered is not None or submission.request is None:  # A large one may not wait here.
            stored = self._archive(submission)
            if state.outlives_client:
                await _all_stored(state, stored)

    def archive_aging(self) -> None:
        for submission in self._submissions.values():
            state = submission.state
            if submission.entered is None and submission.kind is GenerateReqInput:
                if not self.admission.is_aging(state):
                    return  # nor is any later one
                if state.verdict is not None and not state.ended:
                    self._archive(submission)

    async def attach(self, state: ReqState, on_settled: OnSettled | None = None) -> None:
        """Start reading an earlier request's rows into `state`. `release` the state even if this raises."""
        await self.admission.wait_for_broker()
        # Readers are counted apart, so that new work cannot keep a client from resuming.
        self._check_capacity(len(self._readers))
        self._readers[state] = on_settled
        self._read_lately.add(state.rid)
        if not state.ended:
            self.output_reader.join(state)

    def release(self, state: ReqState) -> None:
        """The request's client has had the whole reply, or has left."""
        if state.reads_back:
            self._close_reader(state)
        elif state.outlives_client and state.announced and not state.ended:
            state.detach()
            if state.parked:
                self.output_reader.join(state)
        else:
            self._close(state)

    def lease(self) -> RouteLease:
        own = [submission.state for submission in self._submissions.values()]
        held, self._read_lately = self._read_lately, set()
        held.update(
            state.rid
            for state in (*own, *self._readers)
            if state.client_connected or state.record.lifetime == "background"
        )
        held.update(self._images.waiting_ids())  # A private request has its key already, and must keep it.
        return RouteLease(route=self.route, rids=list(held), oldest={TEXT.name: self.output_reader.oldest})

    def sweep(self) -> None:
        """End what is overdue, and close what has ended while nobody was reading."""
        now = time.monotonic()
        if now - self._swept > CATCH_UP_SECONDS:
            self._woke = now
        elapsed, self._swept = min(now - self._swept, CATCH_UP_SECONDS), now
        # After a freeze, the log may hold the end of what looks overdue, so it is read first.
        timeout = self.settings.request_timeout if now - self._woke > CATCH_UP_SECONDS else math.inf
        for submission in list(self._submissions.values()):
            state = submission.state
            if self.admission.stuck and state.verdict is None and not submission.stored.done():
                state.fail(BROKER_AWAY)
            elif submission.time_used(now, elapsed) > timeout and not state.ended:
                state.fail(TIMED_OUT)
            if state.ended:
                self._close(state)
        for state in list(self._readers):
            if (
                state.record.lifetime != "background"
                and now - state.opened_time > timeout
                and not state.ended
            ):
                state.fail(TIMED_OUT)
            if state.ended:
                self._close_reader(state)

    async def recheck(self) -> None:
        """A request's last rows leave no gap when they are erased or discarded before they are read."""
        for state in [state for state in (*self._readers, *self.watchdog.stalled()) if not state.ended]:
            await self.output_reader.recheck(state)

    async def resubmit(self, state: ReqState) -> None:
        """Raises BusError."""
        if (
            await self.output_reader.recheck(state)
            or (submission := self._submissions.get(state.rid)) is None
        ):
            return
        submission.resubmits += 1
        if submission.resubmits > MAX_RESUBMITS:
            state.fail(LOST)
        elif submission.request is not None:
            logger.warning("request %s is silent and not queued, so it is sent again", state.rid)
            self._bus.counters["resubmitted"] += 1
            self._bus.post(submission.request)

    def shut(self) -> None:
        self._closing = True
        self.fail_all(SHUTTING_DOWN)

    def fail_all(self, failure: Failure) -> None:
        """Fail every request that no other gateway can carry on."""
        for submission in list(self._submissions.values()):
            if not submission.state.ended and not (
                submission.state.outlives_client and submission.state.announced
            ):
                submission.state.fail(failure)
        self.sweep()

    def _check_capacity(self, count: int) -> None:
        if self._closing:
            raise ApiError(SHUTTING_DOWN)
        if count >= self.settings.max_concurrent_requests:
            raise ApiError(BUSY)

    def _check_room(self, subqueue: int, samples: int, waiting: int = 0) -> None:
        is_owed = self.shares.is_owed(subqueue, samples)
        requests, open_samples = self.shares.open_beside(subqueue)
        self._check_capacity(0 if is_owed else requests + waiting)
        if open_samples + samples > MAX_OPEN_SAMPLES and not is_owed:
            raise ApiError(BUSY)

    def _publish(
        self,
        request: AnyRequest | TokenizeReqInput,
        state: ReqState,
        labels: Sequence[LabelRecord],
        on_settled: OnSettled | None,
        is_large: bool,
    ) -> _Submission:
        self.admission.check(state.record.lifetime, request.subqueue, request.tenant)
        (stored,) = self._bus.post(request, aside=is_large)
        stored.add_done_callback(partial(_fail_unless_stored, state))
        self.admission.expect(stored)
        self.admission.exempt(stored)
        for label in labels:
            self.admission.exempt(*self._bus.post(label))
        submission = _Submission(request, type(request), request.subqueue, state, labels, on_settled, stored)
        self._submissions[state.rid] = submission
        if submission.has_record:
            state.record = replace(state.record, log_ends=self.admission.log_ends)
        state.position = max(self.output_reader.position, self.admission.log_ends.get(TEXT.name, 0)) + 1
        self.shares.add(request.subqueue, len(state.samples))
        self.output_reader.add(state)
        self.watchdog.add(state, request)
        return submission

    def _on_verdict(self, verdict: TokenizerVerdict, position: int, stored: float) -> None:
        submission = self._submissions.get(verdict.rid)
        if submission is None or submission.state.verdict is not None:
            return
        state = submission.state
        if verdict.failure is None and len(verdict.prompts) != state.record.num_prompts:
            self._bus.link.count_garbage("a verdict for another number of prompts")
            return
        state.on_verdict(verdict)
        if not submission.has_record:
            return
        state.record = records.timed(state.record, verdict, stored)
        if verdict.failure is None:
            state.record = records.accepted(state.record, state, position)
            submission.recorded = self._bus.post(state.record)  # It is stored while the prompt is prefilled.
            if state.outlives_client:
                submission.recorded += self._archive(submission)

    def _archive(self, submission: _Submission) -> list[asyncio.Future[int]]:
        """Shelve whatever the archive does not have yet."""
        state, contents = submission.state, list[BaseReq]()
        if submission.entered is None:
            entry = ArchiveEntry(
                rid=state.rid,
                route=self.route,
                record=state.record,
                verdict=state.verdict,
                labels=list(submission.labels),
            )
            submission.entered = self._shelve(ONGOING, entry)
            if state.outlives_client and submission.request is not None:  # for whoever must send it again
                contents.append(submission.request)
        if submission.given is not None:
            contents.append(submission.given)
            submission.given = None
        entered = [submission.entered]
        return entered + [self._shelve(CHECKPOINTS, message, entered) for message in contents]

    def _shelve(
        self, shelf: Shelf, message: BaseReq, after: Sequence[asyncio.Future[int]] = ()
    ) -> asyncio.Future[int]:
        stored = shelve(self._bus, shelf, message, after)
        stored.add_done_callback(self._bus.log_failure)
        self.admission.exempt(stored)
        return stored

    def _close(self, state: ReqState) -> None:
        self._images.leave(state)
        if (submission := self._submissions.pop(state.rid, None)) is None:
            return
        self.shares.remove(submission.subqueue, len(state.samples))
        self.output_reader.leave(state)
        self.watchdog.remove(state)
        if not (state.outlives_client or state.refused) and (state.verdict is None or state.unfinished):
            self._withdrawals.add(state.rid, submission.stored)
        if submission.has_record:
            self._settle(state, submission.on_settled)
            if not state.refused:
                self._on_close(state)

    def _close_reader(self, state: ReqState) -> None:
        if state not in self._readers:
            return
        on_settled = self._readers.pop(state)
        self.output_reader.leave(state)
        # The gateway that sent it may be gone, so whoever finds its end in the log writes that down.
        found_end = state.last_position is not None and state.record.outcome is None
        if found_end and state.rid not in self._submissions:
            self._settle(state, on_settled)

    def _settle(self, state: ReqState, on_settled: OnSettled | None) -> None:
        """Abort the samples that still run, and store the record with the outcome."""
        state.stop_clock()
        if not state.refused and (rids := state.running_rids()):
            abort = AbortReq(rid=state.rid, route=state.record.route, rids=rids, failure=state.failure)
            self.admission.exempt(*self._bus.post(abort))
        record = self._unstored[state.rid] = records.ended(state.record, state)
        (stored,) = self._bus.post(record)
        self.admission.exempt(stored)
        stored.add_done_callback(lambda _: self._unstored.pop(record.rid, None))
        if on_settled is not None:
            on_settled(state, record)


async def _all_stored(state: ReqState, messages: Sequence[asyncio.Future[int]]) -> None:
    for stored in messages:
        await state.until(stored)
        if not stored.cancelled() and isinstance(stored.exception(), ShelfFullError):
            state.fail(ARCHIVE_FULL)
            raise ApiError(ARCHIVE_FULL)


def _fail_unless_stored(state: ReqState, stored: asyncio.Future[int]) -> None:
    if stored.cancelled() or stored.exception() is not None:
        state.fail(BROKER_AWAY)
