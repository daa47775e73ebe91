"""Measures workloads on one server: asks it what they need, warms it up, and runs them."""

import json
from dataclasses import replace
from typing import Annotated

import msgspec
import uvloop

from tokenbus.cli.bench import BenchError
from tokenbus.cli.bench.client import Endpoint
from tokenbus.cli.bench.figures import HEADING, Figures, figures_of, median_of, table_row
from tokenbus.cli.bench.load import run_load
from tokenbus.cli.bench.metrics import read_counts, tokens_per_step
from tokenbus.cli.bench.workloads import WORKLOADS, Json, Workload

WARM_UP_TOKENS = 16


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


class _Tokens(msgspec.Struct):
    tokens: Annotated[list[int], msgspec.Meta(min_length=1)]


def run_bench(
    workloads: list[str],
    base_url: str,
    api_key: str | None,
    model: str | None,
    runs: int,
    extra: Json,
    reasoning_start: str,
    *,
    as_json: bool,
) -> None:
    bench = Bench(Endpoint(base_url, api_key), model, extra, reasoning_start)
    for index, name in enumerate(workloads):
        figures = bench.measure(WORKLOADS[name], runs)
        if index == 0 and not as_json:
            print(HEADING)
        record = {"workload": name, "runs": runs} | figures
        print(json.dumps(record) if as_json else table_row(name, figures), flush=True)


class Bench:
    def __init__(self, endpoint: Endpoint, model: str | None, extra: Json, reasoning_start: str) -> None:
        self._endpoint = endpoint
        self._reasoning_start = reasoning_start
        self._fields = {
            "model": model or uvloop.run(endpoint.ask("/v1/models", None, _Models)).data[0].id
        } | extra

    def measure(self, workload: Workload, runs: int) -> Figures:
        prompt_end = self._start_marker() if workload.thinks else []

        def run(load: Workload, fields: Json) -> Figures:
            bodies = load.bodies(prompt_end, fields)
            return figures_of(run_load(self._endpoint, load.streams, bodies, load.turns))

        length = int(self._fields.get("max_tokens", workload.output_tokens))
        brief = self._fields | {"max_tokens": min(length, WARM_UP_TOKENS)}
        run(replace(workload, requests=workload.streams, turns=1), brief)
        before = read_counts(self._endpoint)
        figures = median_of([run(workload, self._fields) for _ in range(runs)])
        tokens = runs * workload.requests * workload.turns * length
        return figures | {"tokens_per_step": tokens_per_step(self._endpoint, before, tokens)}

    def _start_marker(self) -> list[int]:
        body = {"model": self._fields["model"], "prompt": self._reasoning_start, "add_special_tokens": False}
        try:
            return uvloop.run(self._endpoint.ask("/tokenize", body, _Tokens)).tokens
        except BenchError as error:
            raise BenchError(f"Cannot get the ids of --reasoning-start from {error}") from None
