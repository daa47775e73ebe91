"""Times `tokenbus trace`, process start included, for a 1,000-token request in logs of 100,000 batches each.

    python -m benchmarks.trace

The logs are written directly, as a busy server would leave them: every step has a batch for each partition.
One request runs in their middle with a token at every step. Another is the worst case: its tokens are
spread over all steps, so that its subjects must be read from end to end.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
from contextlib import aclosing

import uvloop
from msgspec.structs import replace

from tests.support.messages import ROUTE, request_record
from tests.support.servers import TOKENBUS, Broker, environment
from tokenbus.infra.bus import PARTITIONS, SAMPLED, TEXT, TOKENS, Bus
from tokenbus.infra.settings import Settings
from tokenbus.schemas.codec import encode
from tokenbus.schemas.ids import new_request_id, sample_id
from tokenbus.schemas.outputs import BatchSampledOutput, BatchStrOutput, BatchTokenIDOutput, Extras, Finish

LENGTH = 1000
TARGET = 2.0


def batches(rows: list[tuple[str, int]]) -> list[bytes]:
    """One for each log, of samples at their offsets."""
    count, last = len(rows), Extras(finish=Finish(reason="length"))
    sampled = {
        "rids": [rid for rid, _ in rows],
        "routes": [ROUTE] * count,
        "attempts": [1] * count,
        "offsets": [offset for _, offset in rows],
        "token_ids": [[11977]] * count,
        "extras": [None] * count,
    }
    extras = [last if offset == LENGTH - 1 else None for _, offset in rows]
    judged = sampled | {"extras": extras, "reasoning_tokens": [0] * count}
    text = BatchStrOutput(**judged, texts=[" apple"] * count, reasonings=[""] * count)
    return [encode(BatchSampledOutput(**sampled)), encode(BatchTokenIDOutput(**judged)), encode(text)]


async def fill(url: str, count: int, width: int) -> dict[str, str]:
    steps, logs = count // PARTITIONS, (SAMPLED, TOKENS, TEXT)
    middle = (steps - LENGTH) // 2
    cases = {"a token at every step": range(middle, middle + LENGTH)}
    cases["spread over the whole log"] = range(0, steps, steps // LENGTH)[:LENGTH]
    records = {case: request_record() for case in cases}
    others = [(sample_id(new_request_id(), 0), 5) for _ in range(width)]
    filler = batches(others)
    async with aclosing(await Bus.connect(Settings(nats_url=url), "benchmark")) as bus:
        for step in range(steps):
            present = [(records[case], at.index(step)) for case, at in cases.items() if step in at]
            for record, offset in present:
                if offset == 0:
                    ends = {log.name: await bus.end_of(log) for log in logs}
                    await bus.send(replace(record, log_ends=ends, received_time=time.time()))
            stored = []
            for partition in range(PARTITIONS):
                own = [(sample_id(one.rid, 0), at) for one, at in present if one.partition == partition]
                for log, payload in zip(logs, batches(others + own) if own else filler, strict=True):
                    subject = bus.streams.subject(log, ROUTE if log is TEXT else partition)
                    stored.append(bus.link.js.publish(subject, payload, timeout=60))
            await asyncio.gather(*stored)
    return {case: record.rid for case, record in records.items()}


def seconds_to_trace(url: str, rid: str) -> float:
    began = time.perf_counter()
    words = [*TOKENBUS, "trace", rid, "--nats-url", url]
    shown = subprocess.run(words, env=environment(), capture_output=True, text=True, check=True).stdout
    seconds = time.perf_counter() - began
    if (shown.count("apple"), shown.count("11977")) != (LENGTH, 2 * LENGTH):
        sys.exit(f"The trace is not whole:\n{shown}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batches", type=int, default=100_000, help="in each of the three logs")
    parser.add_argument("--rows", type=int, default=64, help="of other requests, in each batch")
    parser.add_argument("--runs", type=int, default=5)
    flags = parser.parse_args()
    if flags.batches < PARTITIONS * LENGTH:
        parser.error(f"--batches must be at least {PARTITIONS * LENGTH}")
    medians = []
    with Broker() as broker:
        for case, rid in uvloop.run(fill(broker.url, flags.batches, flags.rows)).items():
            times = [seconds_to_trace(broker.url, rid) for _ in range(flags.runs)]
            medians.append(statistics.median(times))
            print(f"{case:28} median {medians[-1]:.2f} s, longest {max(times):.2f} s", flush=True)
    sys.exit(f"The first is over {TARGET} s." if medians[0] > TARGET else 0)


if __name__ == "__main__":
    main()
