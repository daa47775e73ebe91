"""Kills the only executor under streams, again and again, and compares a server that has no standby.

    python -m benchmarks.failover qwen3-8b qwen3.5-27b-fp8
    python -m benchmarks.failover toy --prompt 32 --dtype float64 --max-model-len 1024

The shapes are make_model.py's, or the storm's toy. Other flags go to `serve`. It exits 1 if a pause is over
1.5 s plus the streams' prefill, if a token or a logprob changes, or if the standby costs over 5% of the KV
cache or 1% of the throughput. Each kill waits for a new standby, so fewer --kills save time.
"""

import argparse
import asyncio
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import uvloop

from benchmarks.chaos.client import Client, Reply, difference
from benchmarks.chaos.workload import SHAPE, steady
from benchmarks.make_model import write_model
from tokenbus.infra.process.broker import free_port

PAUSE, CACHE_SHARE, THROUGHPUT_SHARE = 1.5, 0.95, 0.99
TOKENS_BEFORE_KILL = 16
REPEATS = 3
STANDBY_READY = "the standby of the executor is ready"


class Server:
    def __init__(self, model: Path, flags: list[str], args: argparse.Namespace) -> None:
        self.url, self._args = f"http://127.0.0.1:{(port := free_port())}", args
        self._log, self._seeds = model.parent / f"{port}.log", count(10_000)
        command = [sys.executable, "-m", "tokenbus", "serve", model, "--load-format", "dummy", "--port", port]
        with self._log.open("wb") as log:
            words = map(str, [*command, "--data-dir", model.parent / str(port), *flags])
            self.process = subprocess.Popen([*words], stdout=log, stderr=log)

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def cache_tokens(self) -> int:
        return int(re.findall(r"KV cache holds ([\d,]+)", self.log)[0].replace(",", ""))

    def has_said(self, words: str, times: int = 1) -> bool:
        if self.process.poll() is not None or "has no standby" in self.log:
            raise RuntimeError("the server has exited, or has no standby")
        return self.log.count(words) >= times

    def wait_for(self, words: str, times: int = 1) -> float:
        began = time.monotonic()
        while not self.has_said(words, times):
            time.sleep(0.1)
        return time.monotonic() - began

    def executor(self) -> int:
        """It is older than its standby."""
        children = psutil.Process(self.process.pid).children()
        found = [one for one in children if "executor" in one.cmdline()]
        return min(found, key=lambda one: (one.create_time(), one.pid)).pid

    def replies(self, streams: int, *, fresh: bool, prompt: int = 0, tokens: int = 0) -> list[Reply]:
        """Still to be fetched. The prompts of `fresh` ones are in no cache, and the others never change."""
        seeds = [next(self._seeds) for _ in range(streams)] if fresh else range(streams)
        prompts = [random.Random(seed).choices(range(256), k=prompt or self._args.prompt) for seed in seeds]
        return [
            Reply(steady(tokens or self._args.tokens, seed, prompt=ids, logprobs=1))
            for seed, ids in zip(seeds, prompts, strict=True)
        ]

    def fetch(self, replies: list[Reply], victim: int | None = None) -> tuple[float, float]:
        """When they began, or when the `victim` was killed, and when they had ended."""

        async def fetch() -> tuple[float, float]:
            async with Client(self.url) as client:
                moment, done = time.monotonic(), asyncio.gather(*map(client.complete, replies))
                while victim and min(reply.tokens for reply in replies) < TOKENS_BEFORE_KILL:
                    if done.done():
                        break
                    await asyncio.sleep(0.002)
                if victim:
                    moment = time.monotonic()
                    os.kill(victim, signal.SIGKILL)
                await done
                return moment, time.monotonic()

        times = uvloop.run(fetch())
        if errors := [reply.error or reply.cuts for reply in replies if reply.error or reply.cuts]:
            raise RuntimeError(f"{len(errors)} streams broke. The first: {errors[0]}")
        return times

    def seconds_for(self, replies: list[Reply]) -> float:
        began, ended = self.fetch(replies)
        return ended - began

    def throughput(self, streams: int) -> float:
        seconds = min(self.seconds_for(self.replies(streams, fresh=True)) for _ in range(REPEATS))
        return streams * self._args.tokens / seconds


@contextmanager
def serving(model: Path, flags: list[str], args: argparse.Namespace) -> Iterator[Server]:
    server = Server(model, flags, args)
    try:
        print(f"  {flags[-1]}: ready in {server.wait_for(server.url):.1f} s")
        yield server
    except BaseException:
        print(server.log[-4000:])
        raise
    finally:
        server.process.terminate()
        server.process.wait()


def verdict(passed: bool, text: str) -> bool:
    print(f"  {text}{'' if passed else '  MISSED'}")
    return passed


def watch_preparation(server: Server) -> None:
    began, gap = time.monotonic(), 0.0
    while not server.has_said(STANDBY_READY):
        times = server.fetch(replies := server.replies(1, fresh=True))
        gap = max(gap, replies[0].longest_pause(*times))
    print(f"  the standby took {time.monotonic() - began:.1f} s, and a stream's longest gap was {gap:.3f} s")


def kill(server: Server, calm: list[Reply], args: argparse.Namespace) -> bool:
    waited = server.wait_for(STANDBY_READY, server.log.count("its standby takes over") + 1)
    times = server.fetch(replies := server.replies(len(calm), fresh=False), server.executor())
    pause = max(reply.longest_pause(*times) for reply in replies)
    # A read may hold several tokens, so this many at least were prefilled again.
    before = sum(moment < times[0] for reply in replies for moment in reply.times) // len(replies)
    again = server.replies(len(calm), fresh=True, prompt=args.prompt + before, tokens=1)
    prefill = server.seconds_for(again) if len(calm) > 1 else 0.0
    got, wanted = ([reply.content for reply in each] for each in (replies, calm))
    bits = "the same bits" if got == wanted else difference(got, wanted) or "logprobs differ by rounding"
    same = not difference(got, wanted) if "(cpu, " in server.log else got == wanted
    struck = all(reply.times[-1] > times[0] for reply in replies)
    return verdict(
        same and struck and pause <= PAUSE + prefill,
        f"{len(calm):>3} streams: paused {pause:.2f} s, of which prefill {prefill:.2f} s, "
        f"{bits}, after {waited:.0f} s of waiting for the standby"
        f"{'' if struck else ', but some had ended: give more --tokens'}",
    )


def measure(model: Path, flags: list[str], args: argparse.Namespace) -> bool:
    with serving(model, [*flags, "--standby"], args) as server:
        watch_preparation(server)
        cache, speeds, passes = server.cache_tokens, [*map(server.throughput, args.streams)], []
        for streams in args.streams:
            server.fetch(calm := server.replies(streams, fresh=False))
            passes += [kill(server, calm, args) for _ in range(args.kills)]
    with serving(model, [*flags, "--no-standby"], args) as server:
        share = cache / server.cache_tokens
        passes.append(verdict(share >= CACHE_SHARE, f"KV cache: {cache:,} tokens, or {share:.1%} of these"))
        for streams, speed in zip(args.streams, speeds, strict=True):
            share = speed / server.throughput(streams)
            text = f"{streams:>3} streams: {speed:,.0f} tokens a second, or {share:.1%} of these"
            passes.append(verdict(share >= THROUGHPUT_SHARE, text))
    return all(passes)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="+")
    parser.add_argument("--streams", type=int, nargs="+", default=(1, 64))
    parser.add_argument("--kills", type=int, default=5, help="for each number of streams")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    args, flags = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)
    passes = []
    for shape in args.shapes:
        print(shape)
        with TemporaryDirectory(prefix="tokenbus-failover-") as folder:
            name, changes = ("qwen3-tiny", SHAPE) if shape == "toy" else (shape, {})
            write_model(name, model := Path(folder, shape), **changes)
            passes.append(measure(model, flags, args))
    return all(passes)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
