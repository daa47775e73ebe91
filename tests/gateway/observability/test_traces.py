"""Traces, as a real OTLP receiver gets them."""

import secrets
import socket
import sys

import pytest

from tests.gateway.calls import CHAT, COMPLETIONS, completion, thinking
from tests.gateway.observability.collector import attributes, over_http
from tests.gateway.observability.lines import STAGES
from tests.gateway.stand import CRASH, STOP
from tests.support.servers import eventually, wait_until
from tokenbus.gateway.observability.calls import Exporters
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings

CALLER = "00f067aa0ba902b7"


def traced(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{flags}", "tracestate": "vendor=x"}


def test_a_request_is_one_connected_trace_under_its_callers_span(skewed, collector):
    trace_id, headers = traced()
    reply = skewed.http.post(CHAT, json=thinking(2), headers=headers).json()
    *slices, root = wait_until(lambda: collector.trace(trace_id))

    assert (root.parent_span_id.hex(), root.trace_state) == (CALLER, "vendor=x")
    assert [(span.name, span.parent_span_id) for span in slices] == [(name, root.span_id) for name in STAGES]
    edges = [root.start_time_unix_nano, *(span.end_time_unix_nano for span in slices)]
    assert [span.start_time_unix_nano for span in slices] == edges[:-1]
    assert edges == sorted(edges) and edges[-1] == root.end_time_unix_nano
    told = attributes(root)
    assert (told["gen_ai.request.id"], told["gen_ai.response.model"]) == (reply["id"], "tiny")
    assert told["gen_ai.usage.prompt_tokens"] == reply["usage"]["prompt_tokens"]
    assert (told["gen_ai.usage.completion_tokens"], told["tokenbus.reasoning_ends"]) == (20, ["budget"])
    assert told["gen_ai.latency.e2e"] == pytest.approx((edges[-1] - edges[0]) / 1e9, abs=1e-5)
    assert (collector.services, skewed.lines.one(id=reply["id"])["trace_id"]) == ({"tokenbus"}, trace_id)


def test_a_caller_that_does_not_sample_gets_no_spans(skewed, collector):
    unsampled, headers = traced("00")
    name = skewed.http.post(COMPLETIONS, json=completion(), headers=headers).json()["id"]
    assert "trace_id" not in skewed.lines.one(id=name)
    later, headers = traced()  # on the same connection, so through the same queue
    skewed.http.post(COMPLETIONS, json=completion(), headers=headers)
    wait_until(lambda: collector.trace(later))
    assert all(span.trace_id.hex() != unsampled for span in collector.spans)


@pytest.mark.parametrize("headers", [{}, {"traceparent": "00-nonsense"}], ids=len)
def test_without_a_valid_parent_a_trace_begins_here(skewed, collector, headers):
    name = skewed.http.post(COMPLETIONS, json=completion(), headers=headers).json()["id"]
    *slices, root = wait_until(lambda: collector.trace(skewed.lines.one(id=name)["trace_id"]))
    assert (len(slices), root.parent_span_id) == (len(STAGES), b"")


@pytest.mark.anyio
async def test_a_failure_is_an_error_span_and_goes_over_http_when_its_gateway_stops(stand, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    with over_http() as collector:
        gateway = await stand.gateway(otlp_traces_endpoint=collector.url)
        trace_id, headers = traced()
        gateway.http.headers.update(headers)
        request, response = await stand.begin(gateway, completion(stream=True))
        await stand.say(request, (0, 0, "", CRASH))
        await response.aread()
        gateway.process.terminate()
        root = (await eventually(lambda: collector.trace(trace_id)))[-1]
    assert (root.status.code, attributes(root)["error.type"]) == (root.status.STATUS_CODE_ERROR, "500")
    assert collector.services == {"mine"}


@pytest.mark.anyio
async def test_a_collector_that_never_answers_holds_up_neither_replies_nor_the_exit(stand, monkeypatch):
    for name, value in (("BSP_MAX_QUEUE_SIZE", 2), ("BSP_MAX_EXPORT_BATCH_SIZE", 1)):
        monkeypatch.setenv(f"OTEL_{name}", str(value))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        gateway = await stand.gateway(otlp_traces_endpoint=f"127.0.0.1:{mute.getsockname()[1]}")
        for _ in range(5):
            request, response = await stand.begin(gateway, completion(stream=True))
            await stand.say(request, (0, 0, "a", STOP))
            assert (await response.aread()).endswith(b"[DONE]\n\n")
        gateway.process.terminate()
        await eventually(lambda: gateway.process.returncode is not None, 20)
    assert gateway.process.returncode == 0


@pytest.mark.parametrize(
    ("endpoint", "problem"),
    [
        ("ftp://127.0.0.1", "expected a URL"),
        ("127.0.0.1:port", "Port could not be cast"),
        ("http://me:secret@127.0.0.1", "OTEL_EXPORTER_OTLP_HEADERS"),
        ("grpc://127.0.0.1/v1/traces", "the protocol must be"),
    ],
)
def test_a_bad_endpoint_is_refused_at_the_start(endpoint, problem):
    with pytest.raises(StartupError, match=problem):
        Exporters(Settings(otlp_traces_endpoint=endpoint))


def test_without_the_extra_the_flag_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "tokenbus.gateway.observability.traces", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with pytest.raises(StartupError, match=r"needs OpenTelemetry.*\[otel\]"):
        Exporters(Settings(otlp_traces_endpoint="127.0.0.1:1"))
