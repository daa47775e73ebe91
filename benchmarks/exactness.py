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

REQUESTS, OUTPUT = 100, 48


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
    with urllib.request.urlopen(f"{server.url}/v1/completions", json.dumps(body).encode(), 300) as response:
        choice = json.load(response)["choices"][0]
    logprobs = choice["logprobs"] or {}
    return choice["token_ids"], [logprobs.get("token_logprobs"), logprobs.get("top_logprobs")]


def ask(server, salt, at_once=REQUESTS, meanwhile=lambda: None):
    bodies = [request(seed) | {"cache_salt": salt} for seed in range(REQUESTS)]
    with ThreadPoolExecutor(at_once) as pool:
        replies = pool.map(partial(complete, server), bodies)
        meanwhile()
        return list(replies)


def wait_for_running(server, count):
    wait_until(lambda: server.metrics()["num_requests_running"] >= count, timeout=60)


def in_a_full_batch(server, slots):
    """Long requests take all slots but 50."""
    crowd = request(0) | {"prompt": [[1000 + index] for index in range(slots - 50)], "logprobs": None}
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(complete, server, crowd | {"max_tokens": 6 * OUTPUT})
        wait_for_running(server, slots - 50)
        replies = ask(server, "crowd", meanwhile=lambda: wait_for_running(server, slots))
        others.result()
    return replies


def as_prompts(server, replies):
    """Each reply's tokens, with the logprobs that they get when they follow the prompt as more of it."""

    def score(seed, tokens):
        body = request(seed)
        body |= {"prompt": body["prompt"] + tokens, "max_tokens": 0, "echo": True, "cache_salt": "scored"}
        return tokens, [column[-OUTPUT:] for column in complete(server, body)[1]]

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(score, range(REQUESTS), (tokens for tokens, _ in replies)))


def across_a_kill(server):
    def kill():
        wait_for_running(server, REQUESTS // 2)
        executor.kill()

    executor = psutil.Process(server.pids()["executor"])
    return ask(server, "kill", meanwhile=kill)


def across_a_retraction(server):
    def retract():
        wait_for_running(server, REQUESTS // 2)
        for route in ("pause_generation", "flush_cache", "continue_generation"):
            server.http.post(route, json={"mode": "retract"} if "pause" in route else {}).raise_for_status()

    return ask(server, "retract", meanwhile=retract)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="a model folder; its weights are not read")
    parser.add_argument("--max-num-seqs", type=int, default=256, help="the cache must hold that many")
    parser.add_argument("--device", default="cuda")
    arguments, others = parser.parse_known_args()
    flags = ("--model", arguments.folder, "--load-format", "dummy", "--max-model-len", 4096)
    flags += ("--device", arguments.device, "--max-num-seqs", arguments.max_num_seqs, *others)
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
        check("scored as a prompt", as_prompts(server, alone))
        check(f"in a batch of {arguments.max_num_seqs}", in_a_full_batch(server, arguments.max_num_seqs))
        check("after all are preempted", across_a_retraction(server), "num_preemptions_total")
        check("after the executor is killed", across_a_kill(server))
    with Server(*flags, "--max-num-batched-tokens", 333, "--num-gpu-blocks-override", 400) as server:
        check("in chunks of 333, with a small cache", ask(server, "small"))
    with Server(*flags, "--speculative-ngram", 4, "--max-num-batched-tokens", 1000) as server:
        check("with speculation", ask(server, "drafts"), "spec_decode_num_accepted_tokens_total")
    if failed:
        sys.exit(f"Results differed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
