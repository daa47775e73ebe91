"""Follows each HTTP call, to name its response in `x-request-id` and to account for it when it has ended.

A request that reached the bus is accounted for when the dispatcher settles it, which may be long after its
call. Any other POST that gets an error is accounted for as refused.
"""

import asyncio
import re
import time
from collections.abc import Awaitable
from contextvars import ContextVar
from copy import copy
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.evidence.account import MAX_NAME, Account, add_work, error_of, new_account
from tokenbus.gateway.evidence.excerpt import Excerpt
from tokenbus.gateway.evidence.witness import Witness
from tokenbus.gateway.metrics import RequestMetrics
from tokenbus.infra.bus import Membership
from tokenbus.infra.bus.membership import SILENT_AFTER
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.timeline import Timeline

CALL: "ContextVar[Call | None]" = ContextVar("call", default=None)
"""The one that this task is serving."""
_ECHOABLE = re.compile(rf"[ -~]{{1,{MAX_NAME}}}")


class Call:
    def __init__(self, scope: Scope, witness: Witness, metrics: RequestMetrics) -> None:
        self._witness, self._metrics = witness, metrics
        self._path, self._headers = scope["path"], Headers(scope=scope)
        self._posted = scope["method"] == "POST"
        self._began = time.time(), time.monotonic()
        self._id: str | None = None
        self._model: str | None = None
        self._failure: Failure | None = None
        self._accounted = False

    def name(self) -> str | None:
        """The caller's own, if a header can hold it."""
        given = self._headers.get("x-request-id", "")
        return given if _ECHOABLE.fullmatch(given) else self._id

    def track(self, state: ReqState, metrics: RequestMetrics) -> None:
        assert state.record is not None
        self._id = self._id or state.record.response_id
        self._metrics, self._model = metrics, metrics.model
        state.on_settled = self._settled

    def adopt(self, state: ReqState, metrics: RequestMetrics, roster: Membership) -> None:
        """For a reader that may find the end of another gateway's request. That one may be dead."""
        finder = copy(self) if self._posted else self  # A POST has a request of its own to account for.
        finder.track(state, metrics)
        state.on_settled = partial(finder._settled_if_orphan, roster, patient=True)

    def refuse(self, failure: Failure) -> None:
        if self._posted and not self._accounted:
            self._id, self._failure = self._id or f"req-{new_request_id()}", failure
            self._metrics.on_refusal(failure)

    def end(self) -> None:
        if self._id is not None and self._failure is not None and self._witness.listens:
            received, opened = self._began
            finished = received + time.monotonic() - opened
            timeline = Timeline(received_time=received, slices=[], finished_time=finished)
            outcome = "failed" if self._failure.status == 500 else "refused"
            self._tell(new_account(self._id, self._path, outcome, timeline), self._failure, timeline)

    def _settled(self, state: ReqState, record: RequestRecord) -> None:
        self._accounted = True
        if state.refused and state.failure is not None:
            self._metrics.on_refusal(state.failure)
        if self._witness.listens:  # Its last bytes go first.
            asyncio.get_running_loop().call_soon(self._account_for, state, record)

    def _settled_if_orphan(
        self, roster: Membership, state: ReqState, record: RequestRecord, *, patient: bool
    ) -> None:
        if all(worker.worker != record.route for worker in roster.workers()):
            if self._metrics.adopts(state):
                self._settled(state, record)
        elif patient:
            again = partial(self._settled_if_orphan, roster, state, record, patient=False)
            asyncio.get_running_loop().call_later(SILENT_AFTER, again)

    def _account_for(self, state: ReqState, record: RequestRecord) -> None:
        outcome = record.outcome
        assert outcome is not None and outcome.timeline is not None
        account = new_account(record.response_id, self._path, outcome.kind, outcome.timeline)
        add_work(account, record, state)
        if self._witness.prompt_room:
            account.prompts = Excerpt(self._witness.prompt_room).of(getattr(state.request, "prompts", None))
        self._tell(account, outcome.failure, outcome.timeline)

    def _tell(self, account: Account, failure: Failure | None, timeline: Timeline) -> None:
        if given := self._headers.get("x-request-id"):
            account.request_id = given.encode("latin-1").decode(errors="replace")[:MAX_NAME]
        account.model = self._model
        account.error = error_of(failure, self._witness.prompt_room) if failure else None
        self._witness.tell(account, timeline, self._headers)


class Calls:
    """Goes around the whole application. `metrics` counts the calls that have named no model."""

    def __init__(self, app: ASGIApp, witness: Witness, metrics: RequestMetrics) -> None:
        self._app, self._witness, self._metrics = app, witness, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(scope, self._witness, self._metrics)
        CALL.set(call)

        def named(message: Message) -> Awaitable[None]:  # No coroutine, since every event passes here.
            if "status" in message and (name := call.name()):
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", name.encode())]
            return send(message)

        try:
            await self._app(scope, receive, named)
        finally:
            call.end()
