"""/metrics: the heartbeats of all workers, gateways included, added up under vLLM's names.

No label holds text from a user, and no counter goes back when a worker leaves.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tokenbus.gateway.state import ReqState, Sample
from tokenbus.infra.bus import Backlog
from tokenbus.schemas.records import Ledger
from tokenbus.schemas.status import WORKER_STAGES, WorkerStatus

PREFIX = "tokenbus_"
REMEMBERED_WORKERS = 1024
BEQUEATHED_WORKERS = 128

Values = Mapping[Any, float]
"""By tuple of label values."""
Totals = dict[str, float]
"""By "group/name". A key that is missing stands for 0."""

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [float(digit * 10**power) for power in range(6) for digit in (1, 2, 5)]

_OUTCOMES = ("stop", "length", "tool_calls", "abort", "error")
_ENGINE_TOTALS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens taken in."),
    "generation_tokens": ("generation_tokens", "Tokens generated."),
    "prefix_cache_queries": ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    "preemptions": ("num_preemptions", "Samples that gave up their KV cache to others."),
    "steps": ("engine_steps", "Forward passes."),
    "draft_tokens": ("spec_decode_num_draft_tokens", "Draft tokens proposed."),
    "accepted_tokens": ("spec_decode_num_accepted_tokens", "Draft tokens accepted."),
}


class Histogram:
    """The client library's takes a lock and scans its buckets, which is too slow for every token."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def totals(self) -> Totals:
        counts = {f"{self._name}/{bucket}": count for bucket, count in enumerate(self._counts) if count}
        return {**counts, f"{self._name}/sum": self._sum}

    def family(self, model: str, totals: Totals) -> Metric:
        family = HistogramMetricFamily(PREFIX + self._name, self._meaning, labels=["model_name"])
        counts = (totals.get(f"{self._name}/{bucket}", 0) for bucket in range(len(self._counts)))
        buckets = zip([*map(str, self._bounds), "+Inf"], accumulate(counts), strict=True)
        family.add_metric([model], list(buckets), totals.get(f"{self._name}/sum", 0))
        return family


class RequestMetrics:
    """What this gateway has seen. As in vLLM, each choice counts as a request."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._outcomes = Counter[str]()
        self._first = Histogram("time_to_first_token_seconds", "From arrival to the first token.", _SECONDS)
        self._gap = Histogram("inter_token_latency_seconds", "Between a choice's outputs.", _SECONDS)
        self._pace = Histogram("request_time_per_output_token_seconds", "A choice's mean gap.", _SECONDS)
        self._total = Histogram("e2e_request_latency_seconds", "From arrival to the finish.", _SECONDS)
        self._queue = Histogram("request_queue_time_seconds", "Waiting in the executor for a slot.", _SECONDS)
        self._prompt = Histogram("request_prompt_tokens", "A choice's prompt length.", _TOKENS)
        self._output = Histogram("request_generation_tokens", "A choice's output length.", _TOKENS)
        self._histograms = [value for value in vars(self).values() if isinstance(value, Histogram)]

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
        for sample in state.samples:
            cut = state.failure is not None and (sample.finish is None or sample.finish.failure is not None)
            self._outcomes["error" if cut else sample.finish.reason if sample.finish else "abort"] += 1
            if sample.finish is None or state.verdict is None:
                continue
            self._total.observe((sample.last_token_time or time.monotonic()) - state.opened_time)
            self._prompt.observe(state.prompt_of(sample).num_tokens)
            self._output.observe(sample.tokens)
            if sample.tokens > 1:
                self._pace.observe((sample.last_token_time - sample.first_token_time) / (sample.tokens - 1))
            if sample.stats is not None:
                self._queue.observe(sample.stats.scheduled_time - sample.stats.queued_time)

    def totals(self) -> Totals:
        totals: Totals = {f"outcome/{reason}": count for reason, count in self._outcomes.items()}
        for histogram in self._histograms:
            totals |= histogram.totals()
        return totals

    def families(self, totals: Totals) -> Iterator[Metric]:
        """Of `totals`, which add up all gateways'."""
        outcomes = {(reason,): totals.get(f"outcome/{reason}", 0) for reason in _OUTCOMES}
        yield _family(
            CounterMetricFamily, self._model, "request_success", "Choices ended.", outcomes, "finished_reason"
        )
        for histogram in self._histograms:
            yield histogram.family(self._model, totals)


class StageMetrics:
    """What the workers report, summed by stage."""

    def __init__(self, model: str) -> None:
        self._model = model
        self.totals: Totals = {}
        self._counted: dict[str, Totals] = {}

    def ledger(self) -> Ledger:
        return Ledger(totals=self.totals, counted=dict(list(self._counted.items())[-BEQUEATHED_WORKERS:]))

    def inherit(self, ledger: Ledger) -> None:
        self.totals, self._counted = ledger.totals, ledger.counted

    def count(self, workers: list[WorkerStatus]) -> None:
        for worker in workers:
            now = worker.totals | {f"{worker.stage}/{name}": total for name, total in worker.counters.items()}
            if worker.engine is not None:
                now |= {f"engine/{name}": getattr(worker.engine, name) for name in _ENGINE_TOTALS}
            counted = self._counted[worker.worker] = self._counted.pop(worker.worker, {})  # now the newest
            for key, total in now.items():
                gain = max(total - counted.get(key, 0), 0)
                counted[key] = counted.get(key, 0) + gain
                self.totals[key] = self.totals.get(key, 0) + gain
            if len(self._counted) > REMEMBERED_WORKERS:
                del self._counted[next(iter(self._counted))]

    def families(self, workers: list[WorkerStatus], backlog: Backlog | None) -> Iterator[Metric]:
        """`backlog` is None while the broker is away."""
        engines = [worker.engine for worker in workers if worker.engine is not None]
        running = sum(engine.running for engine in engines)
        waiting = sum(engine.waiting for engine in engines) + sum(backlog or ())
        used = sum(engine.kv_blocks_used for engine in engines) / (sum(e.kv_blocks for e in engines) or 1)
        yield self._gauge("num_requests_running", "Samples that hold a slot.", {(): running})
        yield self._gauge("num_requests_waiting", "Waiting in an executor or on the bus.", {(): waiting})
        yield self._gauge("kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.", {(): used})
        paused = any(worker.paused for worker in workers)
        yield self._gauge("generation_paused", "1 while an executor is paused.", {(): int(paused)})
        for key, (name, meaning) in _ENGINE_TOTALS.items():
            yield _family(
                CounterMetricFamily, self._model, name, meaning, {(): self.totals.get(f"engine/{key}", 0)}
            )

        ready: Counter[tuple[str, ...]] = Counter({(stage,): 0 for stage in WORKER_STAGES})
        tables: Counter[tuple[str, ...]] = Counter()
        for worker in workers:
            ready[worker.stage,] += worker.ready
            tables.update({(worker.stage, table): size for table, size in worker.tables.items()})
        queues = {(queue,): size for queue, size in (backlog._asdict() if backlog else {}).items()}
        groups = {tuple(key.split("/")): count for key, count in self.totals.items()}
        events = {key: count for key, count in groups.items() if key[0] in ("gateway", *WORKER_STAGES)}
        yield self._gauge("workers", "Workers that are ready.", ready, "stage")
        yield self._gauge("table_size", "Entries in a table of live work.", tables, "stage", "table")
        yield self._gauge("bus_backlog", "Messages that no worker has taken yet.", queues, "queue")
        yield _family(
            CounterMetricFamily, self._model, "bus_messages", "By outcome.", events, "stage", "event"
        )

    def _gauge(self, name: str, meaning: str, values: Values, *labels: str) -> Metric:
        return _family(GaugeMetricFamily, self._model, name, meaning, values, *labels)


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    model: str,
    name: str,
    meaning: str,
    values: Values,
    *labels: str,
) -> Metric:
    family = kind(PREFIX + name, meaning, labels=["model_name", *labels])
    for key, value in values.items():
        family.add_metric([model, *key], value)
    return family
