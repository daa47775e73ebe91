"""A prefill and a decode executor against a single one, over HTTP. Run it from the repository's root.

    python -m benchmarks.pools
    python benchmarks/make_model.py qwen3-8b models/qwen3-8b
    python -m benchmarks.pools --model models/qwen3-8b --device cuda --prompt-tokens 8192

The two share one device, and have random weights. Their tokens and logprobs must be those of the single one,
and the decode executor must prefill nothing. Then each side is killed before, during and after a transfer.
It exits 1 on a miss. Other flags go to every stage.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.chaos.workload import COMPLETIONS, VOCAB
from benchmarks.make_model import write_model
from tests.support.servers import PLAIN_HTTP, TOKENBUS, Broker, environment, wait_until
from tokenbus.infra.process.broker import free_port
from tokenbus.schemas.pools import POOLS

SHAPE = {"vocab_size": VOCAB, "num_hidden_layers": 8, "hidden_size": 64, "intermediate_size": 96}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128, "tie_word_embeddings": False}
"""Little to compute, and 64 KiB of cache a token in float64."""
OUTPUT_TOKENS = 64
START_TIMEOUT = 600


class Reply(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    first_token: float
    longest_gap: float


class Deployment:
    """Every stage as a process of its own, which nothing restarts."""

    def __init__(self, stack: ExitStack, flags: list[str], log: Path) -> None:
        port, self.transfer_port = free_port(), free_port()
        self._flags = [*flags, "--nats-url", stack.enter_context(Broker()).url, "--port", str(port)]
        self._stack, self._log = stack, log
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=START_TIMEOUT, **PLAIN_HTTP)
        self.executors: dict[str, subprocess.Popen[bytes]] = {}
        for stage in ("gateway", "tokenizer", "output-processor", "detokenizer"):
            self._start(stage)

    def join(self, pool: str) -> None:
        """Start a pool's executor, and wait until it is the pool's only one."""
        wait_until(lambda: not self.metric("pool_executors", pool=pool))
        flags = "--no-standby", "--disaggregation-mode", pool, "--transfer-port", str(self.transfer_port)
        process = self.executors[pool] = self._start("executor", *flags)

        def is_ready() -> bool:
            assert process.poll() is None, self._log.read_text()
            return bool(self.metric("pool_executors", pool=pool)) and self.http.get("/health").is_success

        wait_until(is_ready, START_TIMEOUT)
        time.sleep(1.5)  # A pull that the prefill executor made while it was alone has expired.

    def metric(self, name: str, **labels: str) -> float:
        with suppress(httpx.HTTPError):
            families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
            samples = (one for family in families for one in family.samples if one.name == f"tokenbus_{name}")
            return sum(one.value for one in samples if labels.items() <= one.labels.items())
        return 0.0

    def is_transferring(self) -> bool:
        """Whether a connection to the transfer port is established."""
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
        return any(row[1].endswith(f":{self.transfer_port:04X}") and row[3] == "01" for row in rows)

    def complete(self, prompt: list[int], on_token: Callable[[], object] = lambda: None) -> Reply:
        """Its salt keeps it from every cache."""
        body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "seed": 1, "logprobs": 1, "stream": True}
        body |= {"ignore_eos": True, "return_token_ids": True, "cache_salt": os.urandom(8).hex()}
        tokens, logprobs, times = [], [], [time.monotonic()]
        with self.http.stream("POST", COMPLETIONS, json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {") and (choice := json.loads(line[6:])["choices"][0]).get(
                    "token_ids"
                ):
                    tokens += choice["token_ids"]
                    logprobs += choice["logprobs"]["token_logprobs"]
                    times.append(time.monotonic())
                    on_token()
        gaps = [after - before for before, after in pairwise(times)]
        return Reply(tokens, logprobs, gaps[0], max(gaps[1:], default=0.0))

    def _start(self, stage: str, *flags: str) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            command = [*TOKENBUS, "stage", stage, *self._flags, *flags]
            process = subprocess.Popen(
                command, env=environment({"OMP_NUM_THREADS": "1"}), stdout=log, stderr=log
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


def is_same(reply: Reply, expected: Reply, tolerance: float) -> bool:
    pairs = zip(reply.logprobs, expected.logprobs, strict=True)
    return reply.tokens == expected.tokens and all(abs(ours - theirs) <= tolerance for ours, theirs in pairs)


def complete_with_kill(deployment: Deployment, prompt: list[int], victim: str, moment: str) -> Reply:
    """The prefill executor is stopped until the kill, so that the moment cannot pass."""
    prefill, has_token = deployment.executors["prefill"], Event()
    if moment == "before":
        prefill.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(deployment.complete, prompt, has_token.set)
        if moment == "before":
            wait_until(lambda: deployment.metric("table_size", table="prefill_orders"))
        elif moment == "during":
            while not deployment.is_transferring():
                assert not has_token.wait(0.001), "the transfer was too short to hit: raise --prompt-tokens"
            prefill.send_signal(signal.SIGSTOP)
        else:
            has_token.wait(START_TIMEOUT)
        deployment.executors[victim].kill()
        prefill.send_signal(signal.SIGCONT)
        return reply.result()


def compare(deployment: Deployment, prompts: list[list[int]], tolerance: float) -> tuple[bool, list[Reply]]:
    """Also returns the single executor's replies. That is the decode executor, before the other has come."""
    deployment.join("decode")
    alone = [*map(deployment.complete, prompts)]
    deployment.join("prefill")
    prefilled_alone = deployment.metric("pool_prefill_tokens_total", pool="decode")
    apart = [deployment.complete(prompts[0])]
    names = "kv_transfer_bytes_total", "kv_transfer_seconds_total"
    first = [*map(deployment.metric, names)]  # which has had to allocate its memory
    apart += map(deployment.complete, prompts[1:])
    size, seconds = (deployment.metric(name) - before for name, before in zip(names, first, strict=True))
    prefilled = deployment.metric("pool_prefill_tokens_total", pool="decode") - prefilled_alone
    same = sum(is_same(reply, expected, tolerance) for reply, expected in zip(apart, alone, strict=True))
    waits = [
        statistics.median(reply.first_token for reply in replies[1:]) * 1000 for replies in (alone, apart)
    ]
    count = len(prompts) - 1
    print(f"{same} of {len(prompts)} replies have the single executor's tokens and logprobs.")
    print(f"The decode executor prefilled {prefilled:,.0f} tokens, and alone {prefilled_alone:,.0f}.")
    print(
        f"A transfer is {size / count / 2**20:,.0f} MiB in {seconds / count * 1000:,.0f} ms: "
        f"{size / (seconds or 1) / 1e9:.2f} GB/s. The first took {first[1] * 1000:,.0f} ms."
    )
    print(f"The first token takes {waits[0]:,.0f} ms alone, and {waits[1]:,.0f} ms apart.", flush=True)
    return same == len(prompts) and not prefilled, alone


def survive_kills(deployment: Deployment, prompt: list[int], expected: Reply, tolerance: float) -> bool:
    passed = True
    for victim, moment in product(POOLS, ("before", "during", "after")):
        reply = complete_with_kill(deployment, prompt, victim, moment)
        wait_until(lambda: not (deployment.metric("table_size") or deployment.metric("kv_cache_usage_perc")))
        passed &= (same := is_same(reply, expected, tolerance))
        print(
            f"{victim} killed {moment}: {'the same' if same else 'ANOTHER'} reply, the first token after "
            f"{reply.first_token:.1f} s, the longest gap {reply.longest_gap:.1f} s, nothing left held.",
            flush=True,
        )
        deployment.join(victim)
    return passed


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, help="a folder from make_model.py. Default: a tiny model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--prompts", type=int, default=5, choices=range(2, 100), metavar="N")
    parser.add_argument("--no-kills", action="store_true")
    args, extra = parser.parse_known_args()
    prompts = [random.Random(seed).choices(range(256), k=args.prompt_tokens) for seed in range(args.prompts)]
    on_cpu = args.device == "cpu"  # where only float64 keeps a token from depending on its step
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="tokenbus-pools-")))
        if args.model is None:
            write_model("qwen3-tiny", folder / "model", **SHAPE)
        flags = [
            "--model",
            str(args.model or folder / "model"),
            "--load-format",
            "dummy",
            "--device",
            args.device,
        ]
        flags += [
            "--max-model-len",
            str(args.prompt_tokens + OUTPUT_TOKENS),
            "--data-dir",
            str(folder / "data"),
        ]
        flags += (
            ["--dtype", "float64"] if on_cpu else ["--gpu-memory-utilization", "0.45", "--max-num-seqs", "16"]
        )
        deployment, tolerance = Deployment(stack, flags + extra, folder / "log"), 1e-5 * on_cpu
        passed, alone = compare(deployment, prompts, tolerance)
        return (args.no_kills or survive_kills(deployment, prompts[0], alone[0], tolerance)) and passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
