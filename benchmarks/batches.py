"""Runs a large batch through the openai SDK, beside live requests, and kills the whole server twice.

    python benchmarks/batches.py
    python benchmarks/batches.py --lines 3000 --megabytes 10

It serves a tiny model on the CPU. Every line must get exactly one result, which a bias makes its own. The
gateway may grow by 64 MiB, and another key's median time to the first token may double. It exits 1 on a miss.
Other flags go to `serve`.
"""

import argparse
import http.client
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import openai
import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.servers import TINY, Server, model_with, wait_until

MIB = 2**20
MOST_RATIO, MOST_GROWTH = 2, 64 * MIB
KEY, LIVE_KEY = "the-batch's-key", "the-live-requests'-key"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
"""A tiny model gains nothing from more, and threads that share their cores wait for each other."""
BAD_EVERY = 1000
LIVE = {"prompt": "Once upon a time", "max_tokens": 4, "ignore_eos": True, "stream": True}
LIVE_INTERVAL, LIVE_REQUESTS = 0.2, 60


def token_of(number):
    return 1000 + number % 10_000


def write_input(path, lines, size):
    """With a byte order mark and CRLF. `user` pads each line, and has no effect."""
    with path.open("w", encoding="utf-8-sig", newline="\r\n") as file:
        for number in range(1, lines + 1):
            body = {
                "messages": [{"role": "user", "content": f"Say {number}."}],
                "max_tokens": 2 if number % BAD_EVERY else -1,
                "logit_bias": {token_of(number): 100},
                "return_token_ids": True,
                "user": "x" * max(size // lines - 240, 0),
            }
            call = {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(call), file=file)


def first_token_times(server):
    """With a bare client, whose own time would otherwise hide the server's."""
    connection, times = http.client.HTTPConnection("127.0.0.1", server.port), []
    for _ in range(LIVE_REQUESTS):
        began = time.perf_counter()
        connection.request(
            "POST", "/v1/completions", json.dumps(LIVE), {"authorization": f"Bearer {LIVE_KEY}"}
        )
        response = connection.getresponse()
        assert response.status == 200 and response.readline().startswith(b"data: ")
        times.append(1000 * (time.perf_counter() - began))
        response.read()
        time.sleep(LIVE_INTERVAL)
    return times


def memory(server):
    """Each process's peak, in bytes."""
    status = {stage: Path(f"/proc/{pid}/status").read_text() for stage, pid in server.pids().items()}
    return Counter({stage: 1024 * int(text.split("VmHWM:")[1].split()[0]) for stage, text in status.items()})


def kill_and_start(server):
    processes = [psutil.Process(server.process.pid), *server.processes()]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    server.process.wait()
    psutil.wait_procs(processes, timeout=5)
    server.start()
    wait_until(lambda: server.url in server.log, timeout=240)


def count_wrong(client, batch, lines):
    """The lines that have no result, several, or another than is due."""
    seen, wrong = Counter(), set()
    for name in filter(None, (batch.output_file_id, batch.error_file_id)):
        with client.files.with_streaming_response.content(name) as response:
            for result in map(json.loads, response.iter_lines()):
                seen[number := int(result["custom_id"])] += 1
                if result["error"]:
                    is_right = not number % BAD_EVERY and result["error"]["message"].startswith(
                        f"Line {number}:"
                    )
                else:
                    is_right = result["response"]["body"]["choices"][0]["token_ids"] == [token_of(number)] * 2
                if not is_right:
                    wrong.add(number)
    return sum(seen[number] != 1 or number in wrong for number in range(1, lines + 1))


def describe(times):
    deciles = statistics.quantiles(times, n=10)
    return f"median {deciles[4]:.1f} ms, 90th percentile {deciles[8]:.1f} ms"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lines", type=int, default=50_000)
    parser.add_argument("--megabytes", type=int, default=200)
    arguments, flags = parser.parse_known_args()
    lines = arguments.lines
    with tempfile.TemporaryDirectory() as folder:
        write_input(source := Path(folder, "input.jsonl"), lines, arguments.megabytes * 10**6)
        model = model_with(Path(folder, "model"), **TINY)
        with Server(*model, "--api-key", KEY, LIVE_KEY, *flags, env=ONE_THREAD) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
            idle, at_rest, began = first_token_times(server), memory(server), time.monotonic()
            with source.open("rb") as file:
                upload = client.files.create(file=file, purpose="batch")
            print(f"Uploaded {upload.bytes / 1e6:.0f} MB in {time.monotonic() - began:.1f} s", flush=True)
            name = client.batches.create(
                input_file_id=upload.id, endpoint="/v1/chat/completions", completion_window="24h"
            ).id

            def reach(share):
                while (batch := client.batches.retrieve(name)).status in (
                    "validating",
                    "in_progress",
                    "finalizing",
                ):
                    if batch.request_counts.completed > share * lines:
                        break
                    time.sleep(0.5)
                print(f"{time.monotonic() - began:.0f} s: {batch.status}, {batch.request_counts}", flush=True)
                return batch

            reach(0.002)
            beside = first_token_times(server)
            ratio = statistics.median(beside) / statistics.median(idle)
            print(f"First token when idle: {describe(idle)}")
            print(f"First token beside the batch: {describe(beside)}. Ratio of the medians: {ratio:.2f}")
            was_running, peak = reach(0).status == "in_progress", Counter()
            for share in (1 / 3, 2 / 3):
                was_running &= reach(share).status == "in_progress"
                peak |= memory(server)
                kill_and_start(server)
            batch = reach(1)
            wrong, peak = count_wrong(client, batch, lines), peak | memory(server)
    print(f"{lines:,} lines, of which {wrong:,} have not exactly one right result")
    for stage in sorted(peak):
        print(f"Peak memory of the {stage}: {peak[stage] // MIB} MiB, from {at_rest[stage] // MIB} before")
    if not was_running:
        print("The batch ended too soon for all of that. Give more --lines.")
    is_flat = peak["gateway"] - at_rest["gateway"] <= MOST_GROWTH
    return not (was_running and batch.status == "completed" and not wrong and is_flat and ratio <= MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
