"""Counts as they travel in heartbeats, and the Prometheus families that are made of their sums."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

PREFIX = "tokenbus_"

Values = Mapping[Any, float]
"""By tuple of label values."""
Totals = dict[str, float]
"""By "group/name". A key that is missing stands for 0."""


class Histogram:
    """The client library's takes a lock and scans its buckets, which is too slow for every token."""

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
