"""Cache hits and balance with several executors, against one. Run it from the repository's root.

    python -m benchmarks.routing
    python -m benchmarks.routing --executors 2 --max-num-seqs 4

It serves a tiny model on the CPU, and its clients give no hints. Chats must get 90% of the hits that one
executor gets. With one prefix for all, no executor may do over 1.3 times its share of the work, counted in
tokens computed. It exits 1 on a miss. Other flags go to `serve`.
"""

import argparse
import asyncio
import random
import sys
from collections import Counter
from contextlib import aclosing

import aiohttp
import uvloop

from benchmarks.chaos.faults import toy_server
from benchmarks.chaos.workload import CHAT, MODEL, WORDS, Json
from tests.support.servers import Server, eventually
from tokenbus.infra.bus import Bus, Membership
from tokenbus.infra.settings import Settings

LEAST_HITS, MOST_SHARE = 0.9, 1.3
TURNS, SHARED_REQUESTS = 6, 400


def message(role: str, words: int, seed: object) -> Json:
    return {"role": role, "content": " ".join(random.Random(str(seed)).choices(WORDS, k=words))}


async def ask(http: aiohttp.ClientSession, messages: list[Json]) -> Json:
    body = {"messages": messages, "max_tokens": 16, "ignore_eos": True, "temperature": 0}
    async with http.post(CHAT, json=body) as response:
        return await response.json()


async def chat_hits(http: aiohttp.ClientSession, chats: int) -> int:
    """The cached tokens of chats that share only a short system prompt."""

    async def chat(number: int) -> int:
        history, hits = [message("system", 4, "chats")], 0
        for turn in range(TURNS):
            history.append(message("user", 24, (number, turn)))
            reply = await ask(http, history)
            history.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""})
            hits += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return hits

    return sum(await asyncio.gather(*map(chat, range(chats))))


async def largest_share(http: aiohttp.ClientSession, membership: Membership, clients: int) -> float:
    """The busiest executor's work, as a multiple of the mean."""

    async def work() -> Counter[str]:
        await membership.refresh(2.0)
        engines = {status.worker: status.engine for status in membership.executors() if status.engine}
        return Counter(
            {
                name: at.prompt_tokens - at.prefix_cache_hits + at.generation_tokens
                for name, at in engines.items()
            }
        )

    async def client(first: int) -> None:
        for number in range(first, SHARED_REQUESTS, clients):
            await ask(http, [message("system", 150, clients), message("user", 4, number)])

    before = await work()
    await asyncio.gather(*map(client, range(clients)))
    done = await work() - before
    return max(done.values()) * len(before) / done.total()


async def measure(server: Server, executors: int, clients: int) -> tuple[int, list[float]]:
    bus = await Bus.connect(Settings(nats_url=server.nats_url, model=MODEL), "benchmark")
    async with aclosing(bus), aiohttp.ClientSession(server.url, raise_for_status=True) as http:
        membership = await bus.membership()
        await eventually(lambda: sum(one.ready for one in membership.executors()) == executors, 120)
        hits = await chat_hits(http, clients)
        if executors == 1:
            return hits, []
        return hits, [await largest_share(http, membership, count) for count in (1, clients)]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--executors", type=int, nargs="+", default=(2, 4))
    parser.add_argument("--clients", type=int, default=24)
    args, flags = parser.parse_known_args()
    passed, alone = True, 0
    for executors in (1, *args.executors):
        with toy_server("--replicas", f"executor={executors}", *flags, dtype="float32") as server:
            hits, shares = uvloop.run(measure(server, executors, args.clients))
        alone = alone or hits
        passed &= hits >= LEAST_HITS * alone and all(share <= MOST_SHARE for share in shares)
        print(f"executors: {executors}. Chats: {hits:,} cached tokens, {hits / alone:.1%} of one executor's.")
        for clients, share in zip((1, args.clients), shares, strict=False):
            print(
                f"  One prefix, {clients} at a time: the busiest does {share:.2f} times its share.",
                flush=True,
            )
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
