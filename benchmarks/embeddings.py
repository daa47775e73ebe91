"""Embedding throughput through HTTP, side by side with sentence-transformers on the same cores and texts.

    python -m benchmarks.embeddings

sentence-transformers gets all texts in one call, so it can sort them all by length, and it runs in this
process with nothing to send. The server gets them in requests, and shares the cores with its clients.
The two take turns, and each one's best round counts. The texts are from Python's own reference manual.
`--kind alike` gives them all one length, which is the library's best case, as it then pads nothing.
"""

import argparse
import asyncio
import base64
import random
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil
import uvloop
from sentence_transformers import SentenceTransformer

from tests.support.servers import Server

LOADS = ((64, 8), (2048, 1), (1, 64))
"""Texts in a request, and requests at once."""


class Round(NamedTuple):
    seconds: float
    cpu: dict[str, float]
    vectors: np.ndarray


def corpus(kind: str, count: int) -> list[str]:
    manual = "\n\n".join(topics[name] for name in sorted(topics))
    paragraphs = [" ".join(block.split()) for block in manual.split("\n\n")]
    prose = [one for one in dict.fromkeys(paragraphs) if one.endswith(".") and len(one) > 80]
    if kind == "sentences":
        prose = [sentence for one in prose for sentence in re.split(r"(?<=\.) (?=[A-Z])", one)]
    if kind == "alike":
        words, draw = ["the", "name", "of", "a", "value", "is", "in", "this", "list"], random.Random(0)
        return [" ".join(draw.choices(words, k=30)) for _ in range(count)]
    return random.Random(0).choices(prose, k=count)


async def fetch(url: str, texts: list[str], size: int, clients: int) -> np.ndarray:
    starts, vectors = iter(range(0, len(texts), size)), [b""] * len(texts)

    async def client(session: aiohttp.ClientSession) -> None:
        for start in starts:
            body = {"input": texts[start : start + size], "encoding_format": "base64"}
            async with session.post(url, json=body | {"truncate_prompt_tokens": -1}) as response:
                for one in (await response.json())["data"]:
                    vectors[start + one["index"]] = base64.b64decode(one["embedding"])

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return np.frombuffer(b"".join(vectors), "<f4").reshape(len(texts), -1)


def through_http(server: Server, texts: list[str], size: int, clients: int) -> np.ndarray:
    return uvloop.run(fetch(f"{server.url}/v1/embeddings", texts, size, clients))


def measure(work: Callable[[], np.ndarray], pids: dict[str, int]) -> Round:
    def cpu() -> dict[str, float]:
        return {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}

    before, began = cpu(), time.perf_counter()
    vectors = work()
    seconds = time.perf_counter() - began
    return Round(seconds, {name: now - before[name] for name, now in cpu().items()}, vectors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--kind", choices=["sentences", "paragraphs", "alike"], default="sentences")
    parser.add_argument("--texts", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="of sentence-transformers")
    args, server_flags = parser.parse_known_args()

    texts, own = corpus(args.kind, args.texts), {"this process": psutil.Process().pid}
    with Server(
        "--model", args.model, "--device", args.device, "--dtype", "float32", *server_flags
    ) as server:
        model = SentenceTransformer(args.model, device=args.device).float()
        runs = {"sentence-transformers": (partial(model.encode, texts, batch_size=args.batch_size), own)}
        for size, clients in LOADS:
            work = partial(through_http, server, texts, size, clients)
            runs[f"tokenbus, {size} a request, {clients} at once"] = work, server.pids() | own
        model.encode(texts[:64])
        through_http(server, texts[:64], 64, 1)
        rounds = [{name: measure(*run) for name, run in runs.items()} for _ in range(args.rounds)]
        lengths = model.tokenizer(texts, truncation=True, return_length=True)["length"]

    best = {name: min((one[name] for one in rounds), key=lambda one: one.seconds) for name in runs}
    reference, worst = best["sentence-transformers"], 0.0
    print(f"{len(texts)} texts ({args.kind}) of {np.mean(lengths):.0f} tokens on average, {args.device}")
    for name, one in best.items():
        worst = max(worst, np.abs(one.vectors - reference.vectors).max())
        spent = {"all": sum(one.cpu.values())} | one.cpu
        print(f"{name}: {len(texts) / one.seconds:.0f} texts/s, {reference.seconds / one.seconds:.2f}x")
        print(
            "  CPU ms a text:", ", ".join(f"{key} {1e3 * cpu / len(texts):.2f}" for key, cpu in spent.items())
        )
    print(f"The largest difference in any vector is {worst:.1e}.")
    return int(worst > 1e-4)


if __name__ == "__main__":
    sys.exit(main())
