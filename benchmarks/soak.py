"""Sends many short requests, some of them aborted, and fails if anything grows with their number.

    python -m benchmarks.soak

After each tenth of the requests, the server is left to go idle and is measured. The first half warms it
up and fills its logs. Over the second, memory must be flat.
"""

import argparse
import asyncio
import random
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop

from benchmarks.chaos.client import Client, Reply
from benchmarks.chaos.faults import KINDS, leftovers, toy_server
from benchmarks.chaos.workload import CHAT, Request, steady
from tests.support.servers import Server
from tokenbus.infra.bus import Bus
from tokenbus.infra.settings import Settings

MIB = 2**20
ROUNDS = 10
CONCURRENCY = 64
GROWTH_MIB = {"broker": 16.0} | dict.fromkeys(KINDS[:-1], 2.0)
"""What counts as flat. Over 25,000 requests, 2 MiB is 84 bytes each. The broker's collector saws."""
IDLE_TIMEOUT = 30.0
FAST_LOGS = ("sampled", "tokens", "text", "records")
"""Those that the run must overflow."""


@dataclass
class Reading:
    requests: int
    memory: dict[str, float]
    pids: dict[str, int]
    held: dict[str, float]
    consumers: int
    disk: int
    discarded: set[str]


async def one_request(client: Client, seed: int) -> None:
    draw = random.Random(seed)
    if (fate := draw.random()) < 0.15:
        await abort(client, seed, delete=fate < 0.05, at_once=fate > 0.12)
        return
    request = steady(draw.randint(1, 8), seed, n=draw.choice([1, 1, 1, 2]), resumable=fate < 0.3)
    if 0.25 < fate < 0.7:
        request.body["logprobs"] = 20  # these fill the logs
    elif fate > 0.7:
        chat = {"messages": [{"role": "user", "content": f"Hello {seed}"}], "thinking_token_budget": 2}
        request = Request(CHAT, chat | {key: value for key, value in request.body.items() if key != "prompt"})
    reply = await client.complete(Reply(request))
    if reply.error or reply.cuts or reply.tokens != request.body["max_tokens"] * request.body["n"]:
        raise RuntimeError(f"request {seed} ended after {reply.tokens} tokens: {reply.error or reply.cuts}")


async def abort(client: Client, seed: int, *, delete: bool, at_once: bool) -> None:
    """Start a long stream, and delete it or hang up, be it before its first token."""
    request = steady(2000, seed, resumable=delete)
    while "Retry-After" in (response := await client.http.post(request.path, json=request.body)).headers:
        response.close()  # On a fast host, logs this small fill in seconds.
        client.counts["refused"] += 1
        await asyncio.sleep(1)
    async with response:
        response.raise_for_status()
        if not at_once:
            await response.content.readany()
        if delete:
            async with client.http.delete(response.headers["Location"], raise_for_status=True):
                await response.read()
        response.close()
    client.counts["aborted"] += 1


def own_memory(pid: int) -> float:
    """Without mapped files, whose pages the kernel may drop at any time and so hide a leak."""
    memory = psutil.Process(pid).memory_info()
    return (memory.rss - memory.shared) / MIB


async def measure(server: Server, bus: Bus, requests: int) -> Reading:
    held = await asyncio.to_thread(leftovers, server, IDLE_TIMEOUT)
    streams, pids = await bus.link.js.streams_info(), server.pids()
    disk = 0
    for path in server.data_dir.rglob("*"):
        with suppress(FileNotFoundError):
            disk += path.stat().st_blocks * 512
    return Reading(
        requests,
        {kind: own_memory(pids[kind]) for kind in KINDS},
        pids,
        held,
        sum(stream.state.consumer_count for stream in streams),
        disk,
        {(one.config.name or "").rpartition("_")[2] for one in streams if one.state.first_seq > 1},
    )


async def soak(server: Server, requests: int) -> list[Reading]:
    bus = await Bus.connect(Settings(nats_url=server.nats_url, model=server.model), "soak")
    readings, began = [], time.monotonic()
    print("requests  seconds  " + "  ".join(KINDS) + "  disk  consumers  tables   (memory and disk in MiB)")
    async with Client(server.url) as client:

        async def work(seeds: Iterator[int]) -> None:
            for seed in seeds:
                await one_request(client, seed)

        for done in range(1, ROUNDS + 1):
            end = requests * done // ROUNDS
            seeds = iter(range(requests * (done - 1) // ROUNDS, end))
            await asyncio.gather(*(work(seeds) for _ in range(CONCURRENCY)))
            readings.append(now := await measure(server, bus, end))
            memory = "  ".join(f"{now.memory[kind]:>{len(kind)}.1f}" for kind in KINDS)
            rest = f"{now.disk / MIB:>4.0f}  {now.consumers:>9}  {sum(now.held.values()):>6.0f}"
            print(f"{end:>8,}  {time.monotonic() - began:>7.0f}  {memory}  {rest}", flush=True)
        print(f"aborted: {client.counts['aborted']:,}; refused and sent again: {client.counts['refused']:,}")
    await bus.close()
    return readings


def problems(readings: list[Reading], retention: int) -> list[str]:
    first, last = readings[0], readings[-1]
    early, late = readings[ROUNDS // 2 - 2 : ROUNDS // 2], readings[-2:]
    found = [
        f"after {one.requests} requests, the idle server held {one.held}" for one in readings if one.held
    ]
    for kind in KINDS:
        growth = max(one.memory[kind] for one in late) - max(one.memory[kind] for one in early)
        if growth > GROWTH_MIB[kind]:
            found.append(f"the {kind} grew by {growth:.1f} MiB")
    if last.pids != first.pids:
        found.append("a process was restarted")
    if max(one.consumers for one in late) > max(one.consumers for one in early):
        found.append(f"the consumers grew to {last.consumers}")
    if (disk := max(one.disk for one in readings)) > retention:
        found.append(f"the data folder took {disk / MIB:.1f} MiB, for a retention of {retention / MIB:.1f}")
    if unfilled := set(FAST_LOGS) - last.discarded:
        found.append(f"the run never filled {sorted(unfilled)}: raise --requests")
    return found


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--retention-mib", type=int, default=256)
    parser.add_argument("--log", type=Path, help="where to keep the server's output")
    args = parser.parse_args()
    retention = args.retention_mib * MIB
    # The KV cache takes memory as it is first written, so a small one is soon at its full size.
    with toy_server(
        "--retention-bytes", retention, "--num-gpu-blocks-override", 1024, log=args.log
    ) as server:
        found = problems(uvloop.run(soak(server, args.requests)), retention)
    print("\n".join(found) or "flat")
    return not found


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
