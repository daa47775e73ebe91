"""Tokens a step, from the server's own counters: a client cannot tell a step's tokens from merged chunks."""

import re
import time
from typing import NamedTuple

import uvloop

from tokenbus.cli.bench import BenchError
from tokenbus.cli.bench.client import Endpoint

REPORT_TIMEOUT = 3.0
"""Seconds that counters may lag behind the replies."""

_NAMES = ("generation_tokens", "spec_decode_num_accepted_tokens")


class Counts(NamedTuple):
    generated: float
    accepted: float


def read_counts(endpoint: Endpoint) -> Counts | None:
    """None unless /metrics has both counters, under our names or vLLM's."""
    reply = bytearray()
    try:
        uvloop.run(endpoint.send("/metrics", b"", reply.extend))
        series = [
            re.findall(rf"(?m)^(?:tokenbus_|vllm:){name}_total(?:{{.*}})? (\S+)", reply.decode())
            for name in _NAMES
        ]
        return Counts(*(sum(map(float, values)) for values in series)) if all(series) else None
    except (BenchError, ValueError):
        return None


def tokens_per_step(endpoint: Endpoint, before: Counts | None, tokens: int) -> float | None:
    """For one sequence, over the `tokens` that were generated since `before`."""
    deadline = time.monotonic() + REPORT_TIMEOUT
    while before and (after := read_counts(endpoint)):
        generated, accepted = after.generated - before.generated, after.accepted - before.accepted
        if generated >= tokens or time.monotonic() > deadline:
            return round(generated / (generated - accepted), 3) if generated > accepted >= 0 else None
        time.sleep(0.1)
    return None
