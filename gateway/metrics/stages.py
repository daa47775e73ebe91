"""The metrics of workers and queues, and the running sums of all heartbeats."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tokenbus.gateway.metrics.families import Totals, Values, family_of
from tokenbus.infra.bus import Backlog
from tokenbus.schemas.records import Ledger
from tokenbus.schemas.status import WORKER_STAGES, Stage, WorkerStatus

REMEMBERED_WORKERS = 1024
BEQUEATHED_WORKERS = 128

_EVENTS: dict[tuple[str, ...], float] = {("gateway", "resubmitted"): 0} | {
    (stage, event): 0 for stage in get_args(Stage) for event in ("received", "published", "garbage", "errors")
}
"""They are there from the start, since Prometheus sees no increase in a series' first value."""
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
            yield family_of(
                CounterMetricFamily, self._model, name, meaning, {(): self.totals.get(f"engine/{key}", 0)}
            )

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

    def _gauge(self, name: str, meaning: str, values: Values, *labels: str) -> Metric:
        return family_of(GaugeMetricFamily, self._model, name, meaning, values, *labels)
