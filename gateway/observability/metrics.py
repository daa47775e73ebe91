"""/metrics: the heartbeats of all workers, gateways included, added up under vLLM's names.

Counts travel in heartbeats, and Prometheus families are made of their sums. No label holds text from a
user, and no counter goes back when a worker leaves.
"""

import asyncio
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tokenbus.gateway.dispatch.records import timeline_of
from tokenbus.gateway.dispatch.state import ReqState, Sample
from tokenbus.infra.bus import Backlog, Bus, BusError, Membership, notices
from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import ReasoningEnd
from tokenbus.schemas.pools import POOLS
from tokenbus.schemas.records import Ledger
from tokenbus.schemas.status import WORKER_STAGES, EngineStatus, Stage, WorkerStatus
from tokenbus.schemas.tenants import ADMIN
from tokenbus.schemas.timeline import RequestStage, Timeline

PREFIX = "tokenbus_"

Values = Mapping[Any, float]
"""By tuple of label values."""
Totals = dict[str, float]
"""By "group/name". A key that is missing stands for 0."""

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
_USAGE = {
    "tenant_requests": "Calls of an API key that were run and have ended.",
    "tenant_prompt_tokens": "Their prompt tokens.",
    "tenant_cached_tokens": "Those of their prompt tokens that were found in the prefix cache.",
    "tenant_generation_tokens": "Their generated tokens.",
}

REMEMBERED_WORKERS = 1024
LEDGER_WORKERS = 128

_EVENTS: dict[tuple[str, ...], float] = {("gateway", "resubmitted"): 0} | {
    (stage, event): 0 for stage in get_args(Stage) for event in ("received", "published", "garbage", "errors")
}
"""These series exist from the start, since Prometheus sees no increase in a series' first value."""
_ENGINE_TOTALS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens taken in."),
    "generation_tokens": ("generation_tokens", "Tokens generated."),
    "prefix_cache_queries": ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    "preemptions": ("num_preemptions", "Samples that gave up their KV cache to others."),
    "steps": ("engine_steps", "Forward passes."),
    "drafts": ("spec_decode_num_drafts", "Times that a sample had draft tokens in a step."),
    "draft_tokens": ("spec_decode_num_draft_tokens", "Draft tokens proposed."),
    "accepted_tokens": ("spec_decode_num_accepted_tokens", "Draft tokens accepted."),
    "prefill_tokens": ("prefill_tokens", "Tokens computed in prefills, including those done again."),
}
_TRANSFER_TOTALS = {
    "transfers": "Caches that decode executors have fetched from the prefill pool.",
    "transfer_bytes": "The size of those caches.",
    "transfer_seconds": "The time that fetching them took.",
    "transfer_failures": "Prompts that a decode executor prefilled, as the prefill pool gave no cache.",
}


def _cache_usage(engines: list[EngineStatus]) -> float:
    return sum(one.kv_blocks_used for one in engines) / (sum(one.kv_blocks for one in engines) or 1)


_POOL_LEVELS: dict[str, tuple[str, Callable[[list[EngineStatus]], float]]] = {
    "pool_executors": ("Executors in a pool that are ready.", len),
    "pool_requests_running": (
        "Samples or prompts that hold a slot there.",
        lambda own: sum(one.running for one in own),
    ),
    "pool_requests_waiting": ("Those that wait for one.", lambda own: sum(one.waiting for one in own)),
    "pool_kv_cache_usage_perc": ("The share of its KV blocks in use.", _cache_usage),
}

COUNT_INTERVAL = 1.0
"""Shorter than the time for which a departed worker is remembered, so that its last report is counted."""


class Histogram:
    """prometheus_client's histogram takes a lock and scans its buckets, which is too slow for every token."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float], **labels: str) -> None:
        self._name, self._meaning, self._bounds, self._labels = name, meaning, bounds, labels
        self._group = ":".join([name, *labels.values()])
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def totals(self) -> Totals:
        counts = {f"{self._group}/{bucket}": count for bucket, count in enumerate(self._counts) if count}
        return {**counts, f"{self._group}/sum": self._sum}

    def add_to(self, families: dict[str, HistogramMetricFamily], model: str, totals: Totals) -> None:
        """Histograms that differ only in their labels are one family."""
        empty = HistogramMetricFamily(
            PREFIX + self._name, self._meaning, labels=["model_name", *self._labels]
        )
        counts = (totals.get(f"{self._group}/{bucket}", 0) for bucket in range(len(self._counts)))
        buckets = zip([*map(str, self._bounds), "+Inf"], accumulate(counts), strict=True)
        families.setdefault(self._name, empty).add_metric(
            [model, *self._labels.values()], list(buckets), totals.get(f"{self._group}/sum", 0)
        )


def family_of(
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
        if state.record.tenant:
            self._count_usage(state)
        whole = timeline_of(state)
        if whole.slices[-1].stage is RequestStage.SEND:  # Else the stage that was cut short is unknown.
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
        if state.rid in self._adopted:
            return False
        self._adopted.append(state.rid)
        self.on_close(state)
        return True

    def totals(self) -> Totals:
        totals: Totals = dict(self._counts)
        for histogram in self._histograms:
            totals |= histogram.totals()
        return totals

    def families(self, totals: Totals) -> Iterator[Metric]:
        """The families for `totals`, which are the sums over all gateways."""
        for name, (meaning, label, keys) in _COUNTERS.items():
            counts = {(key,): totals.get(f"{name}/{key}", 0) for key in keys}
            yield family_of(CounterMetricFamily, self.model, name, meaning, counts, label)
        histograms: dict[str, HistogramMetricFamily] = {}
        for histogram in self._histograms:
            histogram.add_to(histograms, self.model, totals)
        yield from histograms.values()

    def usage(self, totals: Totals, caller: str, tenants: Sequence[str]) -> Iterator[Metric]:
        """A key holder gets only its own. The admin gets that of `tenants`, and of all that have any."""
        shown = {caller} if caller else set()
        if caller == ADMIN:
            counted = (key.partition("/") for key in totals)
            shown = {*tenants, *(tenant for group, _, tenant in counted if group in _USAGE)}
        for name, meaning in _USAGE.items():
            counts = {(tenant,): totals.get(f"{name}/{tenant}", 0) for tenant in sorted(shown)}
            if counts:
                yield family_of(CounterMetricFamily, self.model, name, meaning, counts, "tenant")

    def _count_usage(self, state: ReqState) -> None:
        tenant = state.record.tenant
        self._counts[f"tenant_requests/{tenant}"] += 1
        if state.verdict is not None:
            usage = state.usage(state.samples)
            self._counts[f"tenant_prompt_tokens/{tenant}"] += usage.prompt_tokens
            self._counts[f"tenant_cached_tokens/{tenant}"] += usage.cached_tokens
            self._counts[f"tenant_generation_tokens/{tenant}"] += usage.completion_tokens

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
            prefill += seconds.get(RequestStage.TRANSFER, 0.0)
            decode = seconds.get(RequestStage.DECODE, 0.0)
            self._queue.observe(timeline.queue_time or 0.0)
            self._prefill.observe(prefill)
            self._decode.observe(decode)
            self._inference.observe(prefill + decode)


class StageMetrics:
    """What the workers report, summed by stage."""

    def __init__(self, model: str) -> None:
        self._model = model
        self.totals: Totals = {}
        self._counted: dict[str, Totals] = {}

    def ledger(self) -> Ledger:
        return Ledger(totals=self.totals, counted=dict(list(self._counted.items())[-LEDGER_WORKERS:]))

    def inherit(self, ledger: Ledger) -> None:
        self.totals, self._counted = ledger.totals, ledger.counted

    def count(self, workers: list[WorkerStatus]) -> None:
        for worker in workers:
            now = worker.totals | {f"{worker.stage}/{name}": total for name, total in worker.counters.items()}
            if worker.engine is not None:
                now |= {f"engine/{name}": getattr(worker.engine, name) for name in _ENGINE_TOTALS}
                if pool := worker.pool:
                    now |= {f"pool/{name}": getattr(pool, name) for name in _TRANSFER_TOTALS}
                    now[f"pool_prefill_tokens/{pool.name}"] = worker.engine.prefill_tokens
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
        used = _cache_usage(engines)
        yield self._gauge("num_requests_running", "Samples that hold a slot.", {(): running})
        yield self._gauge("num_requests_waiting", "Waiting in an executor or on the bus.", {(): waiting})
        yield self._gauge("kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.", {(): used})
        paused = any(worker.paused for worker in workers)
        yield self._gauge("generation_paused", "1 while an executor is paused.", {(): int(paused)})
        for key, (name, meaning) in _ENGINE_TOTALS.items():
            yield family_of(
                CounterMetricFamily, self._model, name, meaning, {(): self.totals.get(f"engine/{key}", 0)}
            )
        yield from self._pool_families(workers)

        ready: Counter[tuple[str, ...]] = Counter({(stage,): 0 for stage in WORKER_STAGES})
        stalled = ready.copy()
        tables: Counter[tuple[str, ...]] = Counter()
        for worker in workers:
            ready[worker.stage,] += worker.ready
            stalled[worker.stage,] += worker.activity == "stalled"
            tables.update({(worker.stage, table): size for table, size in worker.tables.items()})
        queues = {(queue,): size for queue, size in (backlog._asdict() if backlog else {}).items()}
        groups = {tuple(key.split("/")): count for key, count in self.totals.items()}
        events = _EVENTS | {key: count for key, count in groups.items() if key[0] in get_args(Stage)}
        yield self._gauge("workers_ready", "Workers that are ready.", ready, "stage")
        yield self._gauge("workers_stalled", "Workers that have work and make no progress.", stalled, "stage")
        yield self._gauge(
            "broker_up", "1 if the broker answers this gateway.", {(): int(backlog is not None)}
        )
        yield self._gauge("table_size", "Entries in a table of live work.", tables, "stage", "table")
        yield self._gauge("bus_backlog", "Messages that no worker has taken yet.", queues, "queue")
        yield family_of(
            CounterMetricFamily, self._model, "bus_messages", "By outcome.", events, "stage", "event"
        )

    def _pool_families(self, workers: list[WorkerStatus]) -> Iterator[Metric]:
        members = [(one.pool, one.engine) for one in workers if one.pool and one.engine]
        engines = {(name,): [engine for pool, engine in members if pool.name == name] for name in POOLS}
        for name, (meaning, measure) in _POOL_LEVELS.items():
            yield self._gauge(name, meaning, {key: measure(own) for key, own in engines.items()}, "pool")
        queued = sum(pool.queued_tokens for pool, _ in members)
        yield self._gauge(
            "prefill_pool_queued_tokens", "Prompt tokens that are on order there.", {(): queued}
        )
        prefilled = {(name,): self.totals.get(f"pool_prefill_tokens/{name}", 0) for name in POOLS}
        yield family_of(
            CounterMetricFamily,
            self._model,
            "pool_prefill_tokens",
            "Tokens computed in prefills.",
            prefilled,
            "pool",
        )
        for name, meaning in _TRANSFER_TOTALS.items():
            total = {(): self.totals.get(f"pool/{name}", 0)}
            yield family_of(CounterMetricFamily, self._model, f"kv_{name}", meaning, total)

    def _gauge(self, name: str, meaning: str, values: Values, *labels: str) -> Metric:
        return family_of(GaugeMetricFamily, self._model, name, meaning, values, *labels)


class MetricsCollector:
    """One model's metrics, summed over every worker that this gateway hears on the bus."""

    def __init__(
        self, bus: Bus, membership: Membership, requests: RequestMetrics, status: Callable[[], WorkerStatus]
    ) -> None:
        self._bus, self._membership, self._requests, self._status = bus, membership, requests, status
        self._stages = StageMetrics(status().card.name)

    async def inherit(self) -> None:
        """Start from another gateway's totals, which include the workers that left before this gateway
        came.
        """
        if (ledger := await notices.ask_for_ledger(self._bus)) is not None:
            self._stages.inherit(ledger)

    async def run(self) -> None:
        await notices.offer_ledger(self._bus, self._stages.ledger)
        self._membership.on_exit.add(lambda _: self._count())  # with that worker's last heartbeat
        while True:
            self._count()
            await asyncio.sleep(COUNT_INTERVAL)

    async def families(self, caller: str, tenants: Sequence[str]) -> list[Metric]:
        await self._membership.refresh()
        try:
            backlog = await self._bus.backlog()
        except BusError:
            backlog = None
        workers, totals = self._count(), self._stages.totals
        return [
            *self._stages.families(workers, backlog),
            *self._requests.families(totals),
            *self._requests.usage(totals, caller, tenants),
        ]

    def _count(self) -> list[WorkerStatus]:
        own = self._status()
        workers = [own, *(worker for worker in self._membership.workers() if worker.worker != own.worker)]
        self._stages.count(workers)
        return workers
