"""From timings to figures, and from figures to a table."""

import math
import statistics
from itertools import pairwise

from tokenbus.cli.bench.stream import Timing

Figures = dict[str, float | None]
"""None where there was nothing to measure, such as the gaps of a reply that came in one chunk."""

HEADING = (
    f"{'':10}{'tokens a second':>22}{'first token, ms':>22}{'between chunks, ms':>22}{'a token, ms':>22}"
    f"{'tokens':>11}\n"
    f"{'workload':10}{'output':>11}{'prompt':>11}" + f"{'median':>11}{'p99':>11}" * 3 + f"{'a step':>11}"
)


def figures_of(timings: list[Timing]) -> Figures:
    seconds = max(one.end for one in timings) - min(one.start for one in timings)
    figures: Figures = {
        "output_tokens_per_second": sum(one.usage.completion_tokens for one in timings) / seconds,
        "prompt_tokens_per_second": sum(one.usage.prompt_tokens for one in timings) / seconds,
    }
    # A server may put several tokens in a chunk. The gaps show its stalls, and a stream's mean its pace.
    latencies = {
        "ttft": [one.chunks[0] - one.start for one in timings],
        "itl": [later - earlier for one in timings for earlier, later in pairwise(one.chunks)],
        "tpot": [
            (one.chunks[-1] - one.chunks[0]) / (one.usage.completion_tokens - 1)
            for one in timings
            if len(one.chunks) > 1 and one.usage.completion_tokens > 1
        ],
    }
    for name, values in latencies.items():
        values.sort()
        figures[f"{name}_ms_p50"] = 1e3 * statistics.median(values) if values else None
        figures[f"{name}_ms_p99"] = 1e3 * values[math.ceil(len(values) * 99 / 100) - 1] if values else None
    return figures


def median_of(runs: list[Figures]) -> Figures:
    """Each figure's own median."""
    columns = {name: [value for run in runs if (value := run[name]) is not None] for name in runs[0]}
    return {name: round(statistics.median(values), 3) if values else None for name, values in columns.items()}


def table_row(workload: str, figures: Figures) -> str:
    cells = (
        "-" if value is None else f"{value:,.{0 if value >= 1000 else 2}f}" for value in figures.values()
    )
    return f"{workload:10}" + "".join(f"{cell:>11}" for cell in cells)
