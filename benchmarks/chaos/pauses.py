"""Times what clients see of one fault at a time, with a second replica ready.

Behind the gateway the streams are plain, and their clients do nothing. For a gateway's faults they are
resumable, and a client reconnects when it is cut off or hears nothing for a while.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from itertools import count, takewhile

from benchmarks.chaos.client import Client, Reply
from benchmarks.chaos.faults import Fault, inject, wait_for_replicas
from benchmarks.chaos.workload import TIMEOUT, Request, steady
from tests.support.servers import Server, running
from tokenbus.infra.bus.membership import SILENT_AFTER

LIMITS = {"gateway": 3, "tokenizer": 5, "executor": 5, "output-processor": 3, "detokenizer": 3, "broker": 5}
FREEZE = 7.0
"""Longer than every limit, so that waiting for the thaw cannot meet one."""
STREAMS, TOKENS = 32, 200
OUTPUT_STAGES = ("output-processor", "detokenizer")
LONG_STREAMS = 8
NOISE = 0.5
"""Where in its lease a worker dies moves a pause by this much."""


async def pauses(server: Server, kinds: list[str], rounds: int) -> bool:
    """Print a row for each kind and signal, and return whether all were within their limits."""
    print(f"{'process':<17}{'signal':<9}{'limit':>6}{'pause':>7}{'first token':>13}{'load':>6}  each round")
    passed = True
    for kind in kinds:
        for freeze in (None, FREEZE):
            faults = [Fault(kind, freeze) for _ in range(rounds)]
            gaps, waits = zip(*[await _one(server, fault) for fault in faults], strict=True)
            within = max(gaps) < LIMITS[kind]
            passed &= within
            each = " ".join(f"{gap:.2f}" for gap in gaps)
            print(
                f"{kind:<17}{faults[0].signal:<9}{LIMITS[kind]:>6}{max(gaps):>7.2f}{max(waits):>13.2f}"
                f"{os.getloadavg()[0]:>6.1f}  {each}{'' if within else '  OVER'}",
                flush=True,
            )
    return passed


async def _one(server: Server, fault: Fault) -> tuple[float, float]:
    """The longest gap within a stream, and the longest wait for a first token."""
    over = asyncio.Event()
    async with Client(server.url) as client:
        load = asyncio.create_task(client.fetch_all(_streams(fault.kind, over.is_set), STREAMS))
        await asyncio.sleep(1)
        await _strike_and_settle(fault, server, client)
        over.set()
        replies = await load
    if failed := [
        reply for reply in replies if reply.error or reply.tokens != reply.request.body["max_tokens"]
    ]:
        raise RuntimeError(f"{len(failed)} streams broke after {fault}. The first: {failed[0].error}")
    return (
        max(reply.longest_pause(fault.began, time.monotonic()) for reply in replies),
        max(reply.times[0] - reply.began for reply in replies if reply.times[0] > fault.began),
    )


def _streams(kind: str, over: Callable[[], bool]) -> Iterator[Request]:
    for seed in takewhile(lambda _: not over(), count()):
        tokens = TOKENS // 2 + seed * 37 % TOKENS  # so that they do not all end together
        yield steady(tokens, seed, TIMEOUT, resumable=True) if kind == "gateway" else steady(tokens, seed)


async def _strike_and_settle(fault: Fault, server: Server, client: Client) -> None:
    async with asyncio.TaskGroup() as tasks:
        await inject(fault, server, client, tasks)
        await asyncio.sleep(SILENT_AFTER + 0.5)  # until then, the dead count as ready
    await asyncio.to_thread(wait_for_replicas, server)
    await asyncio.sleep(1)  # the partitions move back


async def long_streams(server: Server, lengths: tuple[int, int], rounds: int, limit: int) -> bool:
    """Kill each output stage under streams of both lengths, and return whether the longer fared as well."""
    print(f"{'process':<17}{'tokens':>8}{'pause':>7}{'load':>6}")
    short, long = lengths
    # Streams grow while they are measured, so each short measurement has new ones.
    runs = [(short, [kind]) for kind in OUTPUT_STAGES * rounds] + [(long, OUTPUT_STAGES * rounds)]
    worst = dict.fromkeys(lengths, 0.0)
    for length, kinds in runs:
        replies = [Reply(steady(limit, seed)) for seed in range(LONG_STREAMS)]
        async with Client(server.url) as client, running(_complete(client, replies)):
            for kind in kinds:
                while (tokens := min(reply.tokens for reply in replies)) < length:
                    _check_open(replies, limit)
                    await asyncio.sleep(0.05)
                await _strike_and_settle(fault := Fault(kind), server, client)
                _check_open(replies, limit)
                pause = max(reply.longest_pause(fault.began, time.monotonic()) for reply in replies)
                worst[length] = max(worst[length], pause)
                print(f"{kind:<17}{tokens:>8,}{pause:>7.2f}{os.getloadavg()[0]:>6.1f}", flush=True)
    return worst[long] < worst[short] + NOISE


async def _complete(client: Client, replies: list[Reply]) -> None:
    await asyncio.gather(*map(client.complete, replies))


def _check_open(replies: list[Reply], limit: int) -> None:
    for reply in replies:
        if reply.error or reply.cuts or reply.tokens >= limit:
            raise RuntimeError(f"a stream ended after {reply.tokens} tokens: {reply.error or reply.cuts}")
