"""Checks through HTTP that each kind of drafts changes no token and no logprob bit, also across a kill.

    python benchmarks/exact_drafts.py qwen3-0.6b ngram draft_model
    python benchmarks/exact_drafts.py qwen3.5-small-fp8 ngram draft_model mtp

It needs a GPU, and runs its servers side by side. The first argument is a shape of `make_model.py`,
which is cut to a few layers and a small vocabulary. Random networks' drafts are often right at a high
temperature, where the shared noise decides.
"""

import argparse
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from operator import eq
from pathlib import Path

import psutil
from exactness import Server, complete, wait_until
from make_model import write_model

from tokenbus.stages.model.vocab import Vocab

REQUESTS, BUDGETS, OUTPUT = 26, 13, 256
LAYERS, VOCAB = 4, 32_768
FLAGS = ("--load-format", "dummy", "--device", "cuda", "--max-model-len", 2048, "--max-num-seqs", 32)
FLAGS += ("--max-num-batched-tokens", 256, "--num-gpu-blocks-override", 700)


def request(seed, opening):
    """The first have the budgets from 0 to 12. Every fourth repeats a few tokens, for n-grams."""
    rng = random.Random(seed)
    few = {"logit_bias": {"2000": 100, "2001": 95}, "temperature": 2}
    return {
        "prompt": rng.choices(range(1000, 30_000), k=rng.randrange(70, 1200)) + opening,
        "max_tokens": OUTPUT,
        "ignore_eos": True,
        "seed": seed,
        "logprobs": 2,
        "return_token_ids": True,
        "temperature": 8,
        "thinking_token_budget": seed if seed < BUDGETS else -1,
        **[{}, {"top_p": 0.99}, {"presence_penalty": 1.5}, few][seed % 4],
    }


def ask(server, bodies, meanwhile=lambda: None):
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = pool.map(partial(complete, server), bodies)
        meanwhile()
        return list(replies)


def kill_in_mid_reply(server, body):
    """Metrics come too late, so one more stream tells when."""
    executor = psutil.Process(server.pids()["executor"])
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        lines = filter(None, reply.iter_lines())
        for _ in islice(lines, 12):
            pass
        executor.kill()


def compare(method, server, bodies, expected):
    """Returns whether all replies were as expected, first undisturbed and then across a kill."""
    replies = ask(server, bodies)
    wait_until(lambda: server.metrics()["generation_tokens_total"] == REQUESTS * OUTPUT)
    drafted, accepted = (
        server.metrics()[f"spec_decode_num_{kind}_tokens_total"] for kind in ("draft", "accepted")
    )
    equal = sum(map(eq, replies, expected.result()))
    print(
        f"{method}: {equal} of {REQUESTS} equal; {accepted:.0f} of {drafted:.0f} drafts accepted", flush=True
    )
    resumed = sum(
        map(eq, ask(server, bodies, partial(kill_in_mid_reply, server, bodies[3])), expected.result())
    )
    print(f"{method}, across a kill: {resumed} of {REQUESTS} equal", flush=True)
    return equal == resumed == REQUESTS and 0 < accepted < drafted


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("methods", nargs="+", choices=["ngram", "draft_model", "mtp"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        model, draft = Path(scratch, "model"), Path(scratch, "draft")
        write_model(arguments.shape, model, num_hidden_layers=LAYERS, vocab_size=VOCAB)
        vocab = Vocab.load(model)
        write_model("qwen3-tiny", draft, vocab_size=VOCAB)
        bodies = [request(seed, vocab.encode_fragment("<think>")) for seed in range(REQUESTS)]

        def serve(method):
            config = {"method": method} | ({"model": str(draft)} if method == "draft_model" else {})
            return Server("--model", model, *FLAGS, "--speculative-config", json.dumps(config))

        def plain():
            with serve("none") as server:
                return ask(server, bodies)

        def check(method):
            with serve(method) as server:
                return compare(method, server, bodies, expected)

        expected = pool.submit(plain)
        if not all(list(pool.map(check, arguments.methods))):
            sys.exit("Results differed.")


if __name__ == "__main__":
    main()
