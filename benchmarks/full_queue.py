"""Fills a server's queue with the longest requests that it takes, and checks that memory holds out.

    python benchmarks/full_queue.py models/qwen3-8b

It sends requests until the server refuses one, and replaces each that ends until --finish have. Every eighth
asks for its prompt's logprobs. The clients then hang up, and the server must empty and answer with the same
processes. Other flags go to `tokenbus serve`.
"""

import argparse
import asyncio
import itertools
import json
import random
import resource
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.servers import Server, wait_until

OUTPUT, SENDERS, MIB = 64, 16, 2**20


class Load:
    def __init__(self, http, context):
        self.outcomes = Counter()
        self.readers = set()
        self._http, self._numbers = http, itertools.count(1000)
        self._tail = json.dumps(random.choices(range(1000, 10_000), k=context - OUTPUT - 1))[1:]

    async def keep_full(self):
        while True:
            response = await self._http.post("/v1/completions", data=self._body())
            if response.status == 200:
                self.readers.add(reader := asyncio.create_task(self._read(response)))
                reader.add_done_callback(self.readers.discard)
            else:
                self.outcomes[(await response.json())["error"]["code"]] += 1
                await asyncio.sleep(1)

    def _body(self):
        """Its first token is its own, so it shares no KV with another."""
        number = next(self._numbers)
        options = {"max_tokens": OUTPUT, "ignore_eos": True, "top_p": 0.9, "logprobs": 1}
        options |= {"echo": number % 8 == 0, "stream": True, "stream_options": {"include_usage": True}}
        return f'{{"prompt": [{number}, {self._tail}, {json.dumps(options)[1:]}'.encode()

    async def _read(self, response):
        async with response:
            *_, last, _ = (await response.text()).strip().split("\n\n")
        event = json.loads(last.removeprefix("data: "))
        whole = (event.get("usage") or {}).get("completion_tokens") == OUTPUT
        self.outcomes["finished" if whole else f"broken: {last[:200]}"] += 1


def memory(server):
    """In MiB. On the GPU it is all that is in use there."""
    used = {name: psutil.Process(pid).memory_info().rss // MIB for name, pid in server.pids().items()}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        used["GPU"] = int(subprocess.check_output(query).split()[0])
    return Counter(used)


async def fill(server, context, finish, seconds):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as http:
        load, peak, goal = Load(http, context), Counter(), None
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
            senders = [tasks.create_task(load.keep_full()) for _ in range(SENDERS)]
            while goal is None or load.outcomes["finished"] < goal:
                await asyncio.sleep(1)
                peak |= await asyncio.to_thread(memory, server)
                if goal is None and load.outcomes["overloaded"]:
                    print(f"The queue is full, with {len(load.readers)} requests open", flush=True)
                    goal = load.outcomes["finished"] + finish
            for task in (*senders, *load.readers):
                task.cancel()
    return load.outcomes, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="a model folder; its weights are not read")
    parser.add_argument("--max-model-len", type=int, default=16384)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--finish", type=int, default=50, help="how many must end while the queue is full")
    parser.add_argument("--timeout", type=float, default=300, help="the most seconds that the load may take")
    arguments, others = parser.parse_known_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    flags = ("--model", arguments.folder, "--load-format", "dummy", "--device", arguments.device)
    with Server(*flags, "--max-model-len", arguments.max_model_len, *others) as server:
        pids, idle = server.replicas(), memory(server)
        load = fill(server, arguments.max_model_len, arguments.finish, arguments.timeout)
        outcomes, peak = asyncio.run(load)
        print("Replies:", dict(outcomes))
        print("MiB, idle and at most:", {name: (idle[name], peak[name]) for name in idle}, flush=True)
        left, small = time.monotonic(), {"prompt": [1000], "max_tokens": 1}
        wait_until(lambda: server.http.post("/v1/completions", json=small).is_success)
        print(f"A new request was served {time.monotonic() - left:.1f} s after the clients left")
        wait_until(lambda: not server.metrics()["num_requests_running"])
        if server.replicas() != pids or outcomes.keys() - {"finished", "overloaded"}:
            sys.exit("A process died, or a request failed.")


if __name__ == "__main__":
    main()
