"""Times a small request beside heavy neighbours, as a ratio to its undisturbed time.

    python benchmarks/neighbours.py
    python benchmarks/neighbours.py schemas bodies

It serves a tiny model on the CPU, so that the times are the server's own. While a neighbour is at work, small
requests go one after another. The slowest may take ten times the usual latency, or half a second, and the
gateway may grow by its room for bodies and 32 MiB more. It exits 1 on a miss. Other flags go to `serve`.
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.servers import TINY, Server, model_with, wait_until
from tokenbus.gateway.limits import BODY_ROOM_BYTES, MAX_BODY_BYTES

MIB, PATH = 2**20, "/v1/completions"
MOST_RATIO, MOST_SECONDS = 10, 0.5
MOST_GROWTH = BODY_ROOM_BYTES + MAX_BODY_BYTES
KEY, OTHER_KEY = "the-small-request's-key", "the-neighbour's-key"
SMALL = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
LONG = {"prompt": "Once upon a time", "max_tokens": 16, "ignore_eos": True}


def headers(key):
    return {"authorization": f"Bearer {key}", "content-type": "application/json"}


async def post_all(url, key, bodies, begin):
    """Send them all at once, and count the replies' statuses."""

    async def post(body):
        async with http.post(PATH, data=body) as response:
            await response.read()
            return response.status

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, headers=headers(key)) as http:
        begin()
        return Counter(await asyncio.gather(*map(post, bodies)))


async def schemas(url, begin):
    """Ten schemas of 2,000 properties, no two alike."""

    def body(number):
        properties = {f"field_{number}_{index}": {"type": "string"} for index in range(2000)}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        output = {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}
        return json.dumps(SMALL | {"response_format": output, "ignore_eos": False})

    return await post_all(url, KEY, [body(number) for number in range(10)], begin)


async def choices(url, begin):
    """One request with `n: 1024`."""
    return await post_all(url, KEY, [json.dumps(LONG | {"n": 1024})], begin)


async def batch(url, begin):
    """One request with 2,048 prompts."""
    prompts = [[1000 + index] for index in range(2048)]
    return await post_all(url, KEY, [json.dumps(LONG | {"prompt": prompts, "max_tokens": 4})], begin)


async def bodies(url, begin):
    """Forty bodies of 30 MB, which the tokenizer refuses. An emoji makes every fourth larger in memory."""
    plain, wide = (json.dumps(SMALL | {"prompt": "word " * 6_000_000 + end}).encode() for end in ".🙂")

    async def chunks(body):
        for start in range(0, len(body), MIB):
            yield body[start : start + MIB]

    return await post_all(url, KEY, [chunks(plain if number % 4 else wide) for number in range(40)], begin)


async def hang_ups(url, begin):
    """2,000 requests with prompts of their own, whose clients leave as soon as the last is sent."""
    host, port = url.removeprefix("http://").split(":")
    lines = [f"POST {PATH} HTTP/1.1", f"host: {host}", *(f"{k}: {v}" for k, v in headers(KEY).items())]
    writers = []
    for number in range(2000):
        body = json.dumps(LONG | {"prompt": f"{number} " + "word " * 500})
        _, writer = await asyncio.open_connection(host, port)
        writer.write("\r\n".join([*lines, f"content-length: {len(body)}", "", body]).encode())
        writers.append(writer)
    await asyncio.sleep(1)
    for writer in writers:
        writer.close()
    await asyncio.sleep(0)
    begin()
    await asyncio.sleep(3)
    return Counter(left=len(writers))


async def flood(url, begin, priority=0):
    """Another key queues 2,000 requests. Timing begins once the gateway has taken them all."""

    async def open_stream():
        async with senders:
            return await http.post(PATH, json=LONG | {"stream": True, "priority": priority})

    senders, connector = asyncio.Semaphore(32), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, headers=headers(OTHER_KEY)) as http:
        responses = await asyncio.gather(*(open_stream() for _ in range(2000)))
        begin()
        for response in responses:
            await response.read()
        return Counter(response.status for response in responses)


async def urgent_flood(url, begin):
    """The same, at a priority above the small request's."""
    return await flood(url, begin, priority=100)


NEIGHBOURS = {one.__name__: one for one in (schemas, choices, batch, bodies, hang_ups, flood, urgent_flood)}


def be_neighbour(name, url, report):
    """In a process of its own, so that its work does not count in the small requests' times."""
    report.send(asyncio.run(NEIGHBOURS[name](url, lambda: report.send("begun"))))


def time_small(server):
    time.sleep(0.02)
    start = time.monotonic()
    server.http.post(PATH, json=SMALL).raise_for_status()
    return time.monotonic() - start


def is_idle(server):
    metrics = server.metrics()
    return not (metrics["num_requests_running"] or metrics["num_requests_waiting"])


def peak_memory(pid):
    """The most that the process has held since the last call."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(status["VmHWM"].split()[0]) * 1024


def measure(server, name):
    """Print a neighbour's line, and say whether it is within the bounds."""
    usual = statistics.median(time_small(server) for _ in range(20))
    gateway = server.pids()["gateway"]
    peak_memory(gateway)
    before = psutil.Process(gateway).memory_info().rss
    report, theirs = multiprocessing.Pipe(duplex=False)
    neighbour = multiprocessing.Process(target=be_neighbour, args=(name, server.url, theirs), daemon=True)
    neighbour.start()
    theirs.close()
    report.recv()
    start, times = time.monotonic(), [time_small(server)]
    while not report.poll():
        times.append(time_small(server))
    replies, seconds, peak = report.recv(), time.monotonic() - start, peak_memory(gateway)
    neighbour.join()
    wait_until(lambda: is_idle(server))
    middle, worst = statistics.median(times), max(times)
    within = worst <= max(MOST_RATIO * usual, MOST_SECONDS) and peak - before <= MOST_GROWTH
    print(
        f"{name:13}{usual:7.3f}{middle / usual:8.1f}{worst / usual:8.1f}{worst:9.3f}"
        f"{before // MIB:6} to {peak // MIB:<5}{'ok' if within else 'MISS':6}"
        f"{dict(replies)} in {seconds:.1f} s",
        flush=True,
    )
    return within


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("neighbours", nargs="*", help=f"any of {', '.join(NEIGHBOURS)}; by default, all")
    arguments, others = parser.parse_known_args()
    if unknown := set(arguments.neighbours) - NEIGHBOURS.keys():
        parser.error(f"there is no neighbour {unknown.pop()}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        model = model_with(Path(folder, "model"), **TINY)
        with Server(*model, "--dtype", "float32", "--api-key", KEY, OTHER_KEY, *others) as server:
            server.http.headers.update(headers(KEY))
            print("neighbour    usual s  median   worst  worst s  gateway MiB         its replies")
            within = [measure(server, name) for name in arguments.neighbours or NEIGHBOURS]
    sys.exit(0 if all(within) else 1)


if __name__ == "__main__":
    main()
