"""Checks through HTTP that seeded requests give the same tokens and the same logprob bits however they run.

    python benchmarks/exactness.py models/qwen3-0.6b

It needs a GPU, and starts its servers one after another. Each condition must show that it took place.
"""

import argparse
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.rig import Server, wait_until

REQUESTS, CROWD, OUTPUT = 100, 256, 48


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


def ask(server, count, at_once, salt, meanwhile=lambda: None):
    def one(seed):
        body = request(seed) | {"model": model, "cache_salt": salt}
        [choice] = server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        return choice["token_ids"], choice["logprobs"]

    model = server.http.get("/v1/models").json()["data"][0]["id"]
    with ThreadPoolExecutor(at_once) as pool:
        replies = pool.map(one, reversed(range(count)))  # those that are compared arrive in a full batch
        meanwhile()
        return list(replies)[-REQUESTS:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="a model folder; its weights are not read")
    flags = ("--model", parser.parse_args().folder, "--load-format", "dummy", "--max-model-len", 4096)
    flags += ("--device", "cuda")
    failed = []

    def check(condition, server, counter, *asking):
        before = server.metrics().get(counter, 0)
        equal = sum(reply == expected for reply, expected in zip(ask(server, *asking), alone, strict=True))
        evidence = wait_until(lambda: server.metrics().get(counter, 0) - before)
        print(f"{condition}: {equal} of {REQUESTS} equal; {counter} changed by {evidence:.0f}", flush=True)
        if equal < REQUESTS:
            failed.append(condition)

    def kill_executor():
        before = server.metrics()["generation_tokens_total"]
        wait_until(lambda: server.metrics()["generation_tokens_total"] > before + REQUESTS)
        print(f"killing the executor with {server.metrics()['num_requests_running']:.0f} requests running")
        psutil.Process(server.pids()["executor"]).kill()

    with Server(*flags) as server:
        alone = ask(server, REQUESTS, 1, "alone")
        check("among 255 others", server, "generation_tokens_total", CROWD, CROWD, "crowd")
        check("from the prefix cache", server, "prefix_cache_hits_total", REQUESTS, REQUESTS, "alone")
        check("executor killed", server, "generation_tokens_total", REQUESTS, REQUESTS, "kill", kill_executor)
    with Server(*flags, "--max-num-batched-tokens", 333, "--num-gpu-blocks-override", 100) as server:
        check("in chunks of 333, and preempted", server, "num_preemptions_total", REQUESTS, REQUESTS, "small")
    with Server(*flags, "--speculative-ngram", 4, "--max-num-batched-tokens", 1000) as server:
        check(
            "with speculation", server, "spec_decode_num_accepted_tokens_total", REQUESTS, REQUESTS, "drafts"
        )
    if failed:
        sys.exit(f"Results differed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
