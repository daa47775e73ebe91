"""The metrics of requests, as one gateway counts them. Their latencies are those of their timelines."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from tokenbus.gateway.dispatch.samples import Sample
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.dispatch.timing import timeline_of
from tokenbus.gateway.metrics.families import Histogram, Totals, family_of
from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import ReasoningEnd
from tokenbus.schemas.timeline import RequestStage, Timeline

REMEMBERED_ADOPTIONS = 1024

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [float(digit * 10**power) for power in range(6) for digit in (1, 2, 5)]
_STAGE_SECONDS = [float(f"{digits}e{power}") for power in range(-4, 4) for digits in (1, 2.5, 5)]
"""Most stages take less than a millisecond."""

_REFUSALS = {401: "unauthorized", 403: "unauthorized", 429: "overloaded", 499: "aborted", 500: "error"}
_COUNTERS = {
    "request_success": (
        "Choices ended.",
        "finished_reason",
        ("stop", "length", "tool_calls", "abort", "error"),
    ),
    "reasoning_ends": ("Choices whose thinking ended, by what ended it.", "reason", get_args(ReasoningEnd)),
    "requests_refused": (
        "Calls that got an error in place of being run.",
        "reason",
        ("invalid", "unavailable", *dict.fromkeys(_REFUSALS.values())),
    ),
}


class RequestMetrics:
    """As in vLLM, each choice counts as a request. Stages and refusals count whole calls."""

    def __init__(self, model: str) -> None:
        self.model = model
        self._counts = Counter[str]()
        self._adopted = deque[str](maxlen=REMEMBERED_ADOPTIONS)
        self._first = Histogram("time_to_first_token_seconds", "From arrival to the first token.", _SECONDS)
        self._gap = Histogram("inter_token_latency_seconds", "Between a choice's outputs.", _SECONDS)
        self._pace = Histogram("request_time_per_output_token_seconds", "A choice's mean gap.", _SECONDS)
        self._total = Histogram("e2e_request_latency_seconds", "From arrival to the finish.", _SECONDS)
        self._queue = Histogram("request_queue_time_seconds", "Waiting for an executor's slot.", _SECONDS)
        self._prefill = Histogram("request_prefill_time_seconds", "From a slot to the first token.", _SECONDS)
        self._decode = Histogram("request_decode_time_seconds", "From the first token to the last.", _SECONDS)
        self._inference = Histogram("request_inference_time_seconds", "Prefill and decode.", _SECONDS)
        self._prompt = Histogram("request_prompt_tokens", "A choice's prompt length.", _TOKENS)
        self._output = Histogram("request_generation_tokens", "A choice's output length.", _TOKENS)
        self._thought = Histogram("request_reasoning_tokens", "A choice's thinking, if it had any.", _TOKENS)
        self._histograms = [value for value in vars(self).values() if isinstance(value, Histogram)]
        self._stages = {
            stage: Histogram(
                "request_stage_seconds", "A call's time in each stage.", _STAGE_SECONDS, stage=stage.value
            )
            for stage in RequestStage
        }
        self._histograms += self._stages.values()

    def on_tokens(self, state: ReqState, sample: Sample, now: float) -> None:
        if state.reads_back:
            return
        if sample.last_token_time:
            self._gap.observe(now - sample.last_token_time)
        else:
            self._first.observe(now - state.opened_time)
            sample.first_token_time = now
        sample.last_token_time = now

    def on_close(self, state: ReqState) -> None:
        whole = timeline_of(state)
        if whole.slices[-1].stage is RequestStage.SEND:  # or its gateway cannot tell where it was cut short
            for one in whole.slices:
                self._stages[one.stage].observe(one.duration)
        for sample in state.samples:
            self._counts[f"request_success/{state.finish_reason_of(sample)}"] += 1
            if sample.finish is not None and state.verdict is not None:
                self._count_tokens(state, sample)
                self._time(whole if len(state.samples) == 1 else timeline_of(state, sample))

    def on_refusal(self, failure: Failure) -> None:
        reason = _REFUSALS.get(failure.status, "invalid" if failure.status < 500 else "unavailable")
        self._counts[f"requests_refused/{reason}"] += 1

    def adopts(self, state: ReqState) -> bool:
        """Count a dead gateway's request, unless another of this gateway's readers found its end first."""
        if state.request.rid in self._adopted:
            return False
        self._adopted.append(state.request.rid)
        self.on_close(state)
        return True

    def totals(self) -> Totals:
        totals: Totals = dict(self._counts)
        for histogram in self._histograms:
            totals |= histogram.totals()
        return totals

    def families(self, totals: Totals) -> Iterator[Metric]:
        """Of `totals`, which add up all gateways'."""
        for name, (meaning, label, keys) in _COUNTERS.items():
            counts = {(key,): totals.get(f"{name}/{key}", 0) for key in keys}
            yield family_of(CounterMetricFamily, self.model, name, meaning, counts, label)
        histograms: dict[str, HistogramMetricFamily] = {}
        for histogram in self._histograms:
            histogram.add_to(histograms, self.model, totals)
        yield from histograms.values()

    def _count_tokens(self, state: ReqState, sample: Sample) -> None:
        self._prompt.observe(state.prompt_of(sample).num_tokens)
        self._output.observe(sample.tokens)
        if sample.tokens > 1 and sample.first_token_time:
            self._pace.observe((sample.last_token_time - sample.first_token_time) / (sample.tokens - 1))
        if sample.reasoning_tokens:
            self._thought.observe(sample.reasoning_tokens)
        if sample.finish is not None and sample.finish.reasoning_end is not None:
            self._counts[f"reasoning_ends/{sample.finish.reasoning_end}"] += 1

    def _time(self, timeline: Timeline) -> None:
        self._total.observe(timeline.e2e_latency or 0.0)
        seconds = timeline.durations()
        if (prefill := seconds.get(RequestStage.PREFILL)) is not None:
            decode = seconds.get(RequestStage.DECODE, 0.0)
            self._queue.observe(timeline.queue_time or 0.0)
            self._prefill.observe(prefill)
            self._decode.observe(decode)
            self._inference.observe(prefill + decode)
