"""Follows each HTTP call, to name its response in `x-request-id` and to log and trace it when it has ended.

A request that reached the bus is reported when the dispatcher settles it, which may be long after its call.
Any other POST that gets an error is reported as refused.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Mapping
from contextvars import ContextVar
from copy import copy
from functools import partial
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbus.gateway.dispatch.dispatcher import OnSettled
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.observability.metrics import RequestMetrics
from tokenbus.gateway.observability.request_log import (
    MAX_NAME,
    Excerpt,
    RequestLog,
    RequestLogEntry,
    add_work,
    error_of,
    new_entry,
)
from tokenbus.infra.bus import Membership
from tokenbus.infra.bus.membership import SILENT_AFTER
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import key_name_of, new_request_id
from tokenbus.schemas.pooling import AnyRequest
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.timeline import Timeline

CLOSE_TIMEOUT = 1.0

CALL: "ContextVar[Call | None]" = ContextVar("call", default=None)
"""The call that this task is serving."""
_ECHOABLE = re.compile(rf"[ -~]{{1,{MAX_NAME}}}")


if TYPE_CHECKING:
    from tokenbus.gateway.observability.traces import TraceExporter


class Exporters:
    """The request log and the traces, as far as the settings turn them on."""

    def __init__(self, settings: Settings) -> None:
        """Raises StartupError."""
        logs = settings.enable_log_requests or settings.request_log is not None
        if settings.log_prompts and not logs:
            raise StartupError("--log-prompts needs --enable-log-requests or --request-log.")
        self.max_prompt_length = settings.max_log_len if settings.log_prompts else 0
        self._traces = _traces(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None
        self._log = RequestLog(settings.request_log) if logs else None
        self.enabled = logs or self._traces is not None

    def export(self, entry: RequestLogEntry, timeline: Timeline, headers: Mapping[str, str]) -> None:
        if self._traces is not None:
            entry.trace_id = self._traces.write(entry, timeline, headers)
        if self._log is not None:
            self._log.write(entry)

    def close(self) -> None:
        for exporter in (self._log, self._traces):
            if exporter is not None:
                exporter.close(CLOSE_TIMEOUT)


def _traces(endpoint: str) -> "TraceExporter":
    try:
        from tokenbus.gateway.observability.traces import TraceExporter

        return TraceExporter(endpoint)
    except ImportError as error:
        raise StartupError(
            f"--otlp-traces-endpoint needs OpenTelemetry, and {error.name} is missing. "
            "Install tokenbus with its `otel` extra: pip install '.[otel]' in its folder."
        ) from None


class Call:
    def __init__(self, scope: Scope, exporters: Exporters, metrics: RequestMetrics) -> None:
        self._exporters, self._metrics = exporters, metrics
        self._path, self._headers = scope["path"], Headers(scope=scope)
        self._posted = scope["method"] == "POST"
        self._began = time.time(), time.monotonic()
        self._id: str | None = None
        self._model: str | None = None
        self._failure: Failure | None = None
        self._reported = False
        self.tenant = ""
        """The caller's, once its key has been checked."""
        self._scope, self._private = scope, False

    @property
    def private(self) -> bool:
        """Whether the log must not quote the call."""
        return self._private or not self._scope.get("state", {}).get("may_store", True)

    def name(self) -> str | None:
        """The value for `x-request-id`: the caller's own if a header can hold it, else the response's id."""
        given = self._headers.get("x-request-id", "")
        return given if _ECHOABLE.fullmatch(given) else self._id

    def track(self, request: AnyRequest, record: RequestRecord, metrics: RequestMetrics) -> OnSettled:
        """This call submits `request`. The dispatcher is to call the result when the request has ended."""
        self._identify(record, metrics)
        return partial(self._settled, request.prompts if self._exporters.max_prompt_length else [])

    def read(self, record: RequestRecord, metrics: RequestMetrics) -> None:
        """This call reads an earlier request. A POST has a request of its own to be named after."""
        if not self._posted:
            self._identify(record, metrics)

    def adopt(self, record: RequestRecord, metrics: RequestMetrics, membership: Membership) -> OnSettled:
        """For a reader that may find the end of a dead gateway's request, and must then report it."""
        finder = copy(self)
        finder._identify(record, metrics)
        return partial(finder._settled_if_orphan, membership, retry=True)

    def refuse(self, failure: Failure) -> None:
        if self._posted and not self._reported:
            self._id, self._failure = self._id or f"req-{new_request_id()}", failure
            self._metrics.on_refusal(failure)

    def end(self) -> None:
        if self._id is not None and self._failure is not None and self._exporters.enabled:
            received, opened = self._began
            finished = received + time.monotonic() - opened
            timeline = Timeline(received_time=received, slices=[], finished_time=finished)
            outcome = "failed" if self._failure.status == 500 else "refused"
            entry = new_entry(self._id, self._path, outcome, timeline)
            entry.tenant = self.tenant or None
            self._export(entry, self._failure, timeline)

    def _identify(self, record: RequestRecord, metrics: RequestMetrics) -> None:
        self._id = self._id or record.response_id
        self._metrics, self._model = metrics, metrics.model
        self._private = key_name_of(record.rid) is not None

    def _settled(self, prompts: object, state: ReqState, record: RequestRecord) -> None:
        self._reported = True
        if state.refused and state.failure is not None:
            self._metrics.on_refusal(state.failure)
        if self._exporters.enabled:  # The reply's last bytes go out first.
            asyncio.get_running_loop().call_soon(self._report, prompts, state, record)

    def _settled_if_orphan(
        self, membership: Membership, state: ReqState, record: RequestRecord, *, retry: bool
    ) -> None:
        if all(worker.worker != record.route for worker in membership.workers()):
            if self._metrics.adopts(state):
                self._settled(None, state, record)
        elif retry:
            again = partial(self._settled_if_orphan, membership, state, record, retry=False)
            asyncio.get_running_loop().call_later(SILENT_AFTER, again)

    def _report(self, prompts: object, state: ReqState, record: RequestRecord) -> None:
        outcome = record.outcome
        assert outcome is not None and outcome.timeline is not None
        entry = new_entry(record.response_id, self._path, outcome.kind, outcome.timeline)
        add_work(entry, record, state)
        if self._exporters.max_prompt_length and not self.private:
            entry.prompts = Excerpt(self._exporters.max_prompt_length).of(prompts)
        self._export(entry, outcome.failure, outcome.timeline)

    def _export(self, entry: RequestLogEntry, failure: Failure | None, timeline: Timeline) -> None:
        if given := self._headers.get("x-request-id"):
            entry.request_id = given.encode("latin-1").decode(errors="replace")[:MAX_NAME]
        entry.model = self._model
        quoted = 0 if self.private else self._exporters.max_prompt_length
        entry.error = error_of(failure, quoted) if failure else None
        self._exporters.export(entry, timeline, self._headers)


class Calls:
    """The outermost middleware. `metrics` counts the calls that have named no model."""

    def __init__(self, app: ASGIApp, exporters: Exporters, metrics: RequestMetrics) -> None:
        self._app, self._exporters, self._metrics = app, exporters, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(scope, self._exporters, self._metrics)
        CALL.set(call)

        def named(message: Message) -> Awaitable[None]:  # No coroutine, since every event passes here.
            if "status" in message and (name := call.name()):
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", name.encode())]
            return send(message)

        try:
            await self._app(scope, receive, named)
        finally:
            call.end()
