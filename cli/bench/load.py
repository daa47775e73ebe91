"""Closed-loop load: each stream sends its next request when its last one ends.

Many streams are shared among processes, which start together with their requests already encoded.
"""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from multiprocessing.synchronize import Barrier

import msgspec
import uvloop

from tokenbus.cli.bench.client import Endpoint
from tokenbus.cli.bench.stream import Stopwatch, Timing
from tokenbus.cli.bench.workloads import Json

MAX_PROCESSES = 4
STREAMS_WORTH_A_PROCESS = 16
START_TIMEOUT = 120

Request = tuple[bytes, int]
"""A body and its max_tokens."""


def run_load(endpoint: Endpoint, streams: int, bodies: list[Json], turns: int = 1) -> list[Timing]:
    """Every `turns` bodies are a conversation, which one stream sends in order."""
    requests = [(msgspec.json.encode(body), body["max_tokens"]) for body in bodies]
    conversations = [requests[start : start + turns] for start in range(0, len(requests), turns)]
    count = min(streams // STREAMS_WORTH_A_PROCESS, MAX_PROCESSES)
    if count <= 1:
        return _run_share(endpoint, streams, conversations)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, context, _init_process, (context.Barrier(count),)) as pool:
        shares = [
            pool.submit(_run_share, endpoint, len(range(index, streams, count)), conversations[index::count])
            for index in range(count)
        ]
        return [timing for share in shares for timing in share.result()]


def _init_process(start: Barrier) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent alone reports an interrupt
    threading.Thread(target=_end_with_parent, daemon=True).start()
    start.wait(START_TIMEOUT)


def _end_with_parent() -> None:
    """A pool's workers would outlive a killed parent, and go on loading the server."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_share(endpoint: Endpoint, streams: int, conversations: list[list[Request]]) -> list[Timing]:
    pending, timings = iter(conversations), []

    async def stream() -> None:
        for body, max_tokens in chain.from_iterable(pending):
            stopwatch = Stopwatch()
            await endpoint.send("/v1/completions", body, stopwatch.receive)
            timings.append(stopwatch.stop(max_tokens))

    async def all_streams() -> None:
        await asyncio.gather(*(stream() for _ in range(streams)))

    gc.freeze()  # a full collection would pass for a pause of the server's
    uvloop.run(all_streams())
    return timings
