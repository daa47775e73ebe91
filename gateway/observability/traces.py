"""A request's trace: a span for the whole of it, under the caller's if there is one, and one for each slice.

They are made when the request has ended, from its timeline, so no other stage needs a collector or this
library. The SDK sends them from a thread, and drops those that do not fit in its queue.
"""

import logging
import os
import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenbus import __version__
from tokenbus.gateway.observability.request_log import RequestLogEntry
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.timeline import RequestStage, Timeline

logger = logging.getLogger(__name__)

HTTP_PATH = "/v1/traces"
WARNING_INTERVAL = 60.0

_WORKERS = {
    RequestStage.TOKENIZE: "tokenizer",
    RequestStage.DISPATCH: "broker",
    RequestStage.QUEUE: "executor",
    RequestStage.PREFILL: "executor",
    RequestStage.TRANSFER: "executor",
    RequestStage.DECODE: "executor",
    RequestStage.OUTPUT_PROCESSING: "output-processor",
    RequestStage.DETOKENIZE: "detokenizer",
    RequestStage.SEND: "gateway",
}


class TraceExporter:
    def __init__(self, endpoint: str) -> None:
        """Raises StartupError, or ImportError without the protocol's exporter."""
        resource = Resource.create({"service.version": __version__})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "tokenbus"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        try:
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        except ValueError as error:
            raise StartupError(f"--otlp-traces-endpoint or an OTEL_ variable is invalid: {error}") from None
        self._tracer = self._provider.get_tracer("tokenbus", __version__)
        self._propagator = TraceContextTextMapPropagator()
        library = logging.getLogger("opentelemetry")
        library.handlers, library.propagate = [_RateLimitedHandler()], False

    def write(self, entry: RequestLogEntry, timeline: Timeline, headers: Mapping[str, str]) -> str | None:
        """Returns the trace's id, unless it is not sampled."""
        root = self._tracer.start_span(
            "llm_request",
            self._propagator.extract(headers, Context()),
            SpanKind.SERVER,
            start_time=_nanoseconds(timeline.received_time),
        )
        if not root.is_recording():
            return None
        root.set_attributes({name: value for name, value in _attributes(entry).items() if value is not None})
        if entry.error is not None and entry.error["status"] >= 500:
            root.set_status(StatusCode.ERROR, entry.error.get("code"))
        within = set_span_in_context(root, Context())
        for one in timeline.slices:
            attributes, start = {"tokenbus.component": _WORKERS[one.stage]}, _nanoseconds(one.start)
            span = self._tracer.start_span(one.stage.value, within, attributes=attributes, start_time=start)
            span.end(_nanoseconds(one.end))
        root.end(_nanoseconds(timeline.finished_time or timeline.received_time))
        return format_trace_id(root.get_span_context().trace_id)

    def close(self, timeout: float) -> None:
        """Send the last spans. Left alone, the SDK would wait half a minute for a collector that is away."""
        thread = threading.Thread(target=self._provider.shutdown, name="last spans", daemon=True)
        thread.start()
        thread.join(timeout)


class _RateLimitedHandler(logging.Handler):
    """Passes on one warning a minute. The SDK warns of each retry and each dropped span."""

    _next = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() > self._next:
            self._next = time.monotonic() + WARNING_INTERVAL
            logger.warning("OpenTelemetry: %.300s", record.getMessage())


def _exporter(endpoint: str) -> SpanExporter:
    """As in vLLM, the protocol is gRPC unless a variable says otherwise. Here the path can say so too."""
    url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
    if url.scheme not in ("http", "https", "grpc") or not url.hostname or url.port == 0:
        raise ValueError("expected a URL such as http://localhost:4317.")
    if "@" in url.netloc:
        raise ValueError("give credentials in OTEL_EXPORTER_OTLP_HEADERS, and not in the URL.")
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or ("http/protobuf" if url.path.strip("/") else "grpc")
    )
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(url.netloc, insecure=url.scheme != "https")
    if protocol == "http/protobuf" and url.scheme != "grpc":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(url._replace(path=url.path.rstrip("/") or HTTP_PATH).geturl())
    raise ValueError(f"the protocol must be grpc, or http/protobuf with an HTTP URL, and is {protocol}.")


def _attributes(entry: RequestLogEntry) -> dict[str, Any]:
    """The root span's attributes, under vLLM's names where vLLM has one."""
    error, stages = entry.error or {}, entry.stages
    return {
        "url.path": entry.path,
        "error.type": error.get("code") or (str(error["status"]) if error else None),
        "gen_ai.request.id": entry.id,
        "gen_ai.response.model": entry.model,
        "gen_ai.response.finish_reasons": list(entry.finish_reasons) or None,
        "gen_ai.usage.num_sequences": entry.choices,
        "gen_ai.usage.prompt_tokens": entry.prompt_tokens,
        "gen_ai.usage.completion_tokens": entry.completion_tokens,
        "gen_ai.latency.time_in_queue": entry.queue_time,
        "gen_ai.latency.time_to_first_token": entry.time_to_first_token,
        "gen_ai.latency.e2e": entry.e2e_latency,
        "gen_ai.latency.time_in_model_prefill": stages.get(RequestStage.PREFILL),
        "gen_ai.latency.time_in_model_decode": stages.get(RequestStage.DECODE),
        "tokenbus.outcome": entry.outcome,
        "tokenbus.request_id": entry.request_id,
        "tokenbus.seed": entry.seed,
        "tokenbus.cached_tokens": entry.cached_tokens,
        "tokenbus.reasoning_tokens": entry.reasoning_tokens,
        "tokenbus.reasoning_ends": list(entry.reasoning_ends) or None,
        "tokenbus.executors": entry.executors or None,
    }


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e6) * 1000
