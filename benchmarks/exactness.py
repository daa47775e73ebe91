"""Checks through HTTP that seeded requests give the same tokens and the same logprob bits however they run.

    python benchmarks/exactness.py models/qwen3-0.6b

It needs a GPU, and starts its servers one after another. Each condition must show that it took place.
Other flags go to `tokenbus serve`.
"""

import argparse
import json
import random
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.servers import Server, wait_until

REQUESTS, CROWD, OUTPUT = 100, 256, 96


def request(seed):
    """Every third is confined to a few tokens, so that it repeats itself and drafts are accepted."""
    rng = random.Random(seed)
    return {
        "prompt": rng.choices(range(1000, 30_000), k=rng.randrange(70, 2200)),
        "max_tokens": OUTPUT,
        "ignore_eos": True,
        "seed": seed,
        "logprobs": 2,
        "return_token_ids": True,
        "temperature": 0.6,
        **[{}, {"top_k": 20, "top_p": 0.95}, {"logit_bias": dict.fromkeys(["2000", "2001", "2002"], 30)}][
            seed % 3
        ],
    }


def complete(server, body):
    """On a connection of its own, since httpx's pool is not safe among this many threads."""
    with urllib.request.urlopen(f"{server.url}/v1/completions", json.dumps(body).encode(), 120) as response:
        choice = json.load(response)["choices"][0]
    return choice["token_ids"], choice["logprobs"]


def ask(server, salt, at_once=REQUESTS, meanwhile=lambda: None):
    bodies = [request(seed) | {"cache_salt": salt} for seed in range(REQUESTS)]
    with ThreadPoolExecutor(at_once) as pool:
        replies = pool.map(partial(complete, server), bodies)
        meanwhile()
        return list(replies)


def wait_for_running(server, count):
    wait_until(lambda: server.metrics()["num_requests_running"] >= count, timeout=10)


def in_a_crowd(server):
    others = request(0) | {"prompt": [[1000 + index] for index in range(CROWD - REQUESTS)], "logprobs": None}
    with ThreadPoolExecutor(1) as pool:
        crowd = pool.submit(complete, server, others | {"max_tokens": 6 * OUTPUT})
        wait_for_running(server, CROWD - REQUESTS)
        replies = ask(server, "crowd", meanwhile=lambda: wait_for_running(server, CROWD))
        crowd.result()
    return replies


def across_a_kill(server):
    def kill():
        wait_for_running(server, REQUESTS)
        executor.kill()

    executor = psutil.Process(server.pids()["executor"])
    return ask(server, "kill", meanwhile=kill)


def across_a_retraction(server):
    def retract():
        wait_for_running(server, REQUESTS)
        for route in ("pause_generation", "flush_cache", "continue_generation"):
            server.http.post(route, json={"mode": "retract"} if "pause" in route else {}).raise_for_status()

    return ask(server, "retract", meanwhile=retract)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="a model folder; its weights are not read")
    arguments, others = parser.parse_known_args()
    flags = ("--model", arguments.folder, "--load-format", "dummy", "--max-model-len", 4096)
    flags += ("--device", "cuda", *others)
    failed = []

    def check(condition, replies, counter=None):
        equal = sum(reply == expected for reply, expected in zip(replies, alone, strict=True))
        evidence = f"; {counter} is {wait_until(lambda: server.metrics()[counter], 5):.0f}" if counter else ""
        print(f"{condition}: {equal} of {REQUESTS} equal{evidence}", flush=True)
        if equal < REQUESTS:
            failed.append(condition)

    with Server(*flags) as server:
        alone = ask(server, "alone", at_once=1)
        check("from the prefix cache", ask(server, "alone"), "prefix_cache_hits_total")
        check(f"in a batch of {CROWD}", in_a_crowd(server))
        check("after all are preempted", across_a_retraction(server), "num_preemptions_total")
        check("after the executor is killed", across_a_kill(server))
    with Server(*flags, "--max-num-batched-tokens", 333, "--num-gpu-blocks-override", 400) as server:
        check("in chunks of 333, and preempted", ask(server, "small"), "num_preemptions_total")
    with Server(*flags, "--speculative-ngram", 4, "--max-num-batched-tokens", 1000) as server:
        check("with speculation", ask(server, "drafts"), "spec_decode_num_accepted_tokens_total")
    if failed:
        sys.exit(f"Results differed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
