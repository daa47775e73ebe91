"""What a token and a request cost the broker and each stage. Run it from the repository's root.

    python -m benchmarks.broker_load
    python -m benchmarks.broker_load --output-partitions 16

Everything is real but the executors' engines, which give every sequence a token a step, at an H100's pace.
It measures each process's CPU time under the workloads of `tokenbus bench`, and says how many such GPUs would
fill one core.
"""

import argparse
import asyncio
import multiprocessing
import random
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import msgspec
import psutil
import uvloop

from benchmarks.make_model import write_model
from tests.support.servers import TOKENBUS, Broker, eventually, listens
from tokenbus.cli.bench.workloads import PROMPT_IDS, WORKLOADS, Json
from tokenbus.infra.bus import JOBS, Bus
from tokenbus.infra.bus.streams import LOGS
from tokenbus.infra.process.broker import free_port
from tokenbus.infra.settings import Settings
from tokenbus.schemas.outputs import BatchSampledOutput, Extras, SampleStats
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.schemas.status import EngineStatus
from tokenbus.stages.executor.io.commands import UNLIMITED, Source
from tokenbus.stages.executor.io.engine_thread import ExecutorService
from tokenbus.stages.model.config import load_card
from tokenbus.stages.model.vocab import Vocab

STAGES = ("tokenizer", "output-processor", "detokenizer", "gateway")
H100_RATES = {"reasoning": 13_347, "chat": 4_108, "prefill": 35_228 * 16 / 8192}
"""Output tokens a second with Qwen3-8B, as in docs/performance.md."""
MAX_STEP_SECONDS = 0.02
IDLE_SECONDS = 5.0
ERASED_JOBS = 500


class StandInEngine:
    """The part of an engine that `ExecutorService` uses while nothing fails."""

    free_tokens, state_tokens, prefix_cache = UNLIMITED, 0, None

    def __init__(self, name: str, slots: int, step_seconds: float) -> None:
        self._name, self._slots, self._step_seconds = name, slots, step_seconds
        self._running: dict[str, tuple[TokenizedGenerateReqInput, int, Iterator[int]]] = {}
        self._ended: list[str] = []
        self.waiting: Counter[Source] = Counter()
        self.last_waiting = None

    @property
    def busy(self) -> bool:
        return bool(self._running)

    @property
    def room(self) -> int:
        return self._slots - len(self._running)

    def add(self, job: TokenizedGenerateReqInput, attempt: int, _: object) -> None:
        self._running[job.rid] = job, attempt, iter(range(job.stop.max_tokens))

    def stop(self, rid: str) -> None:
        self._running.pop(rid, None)

    def take_ended(self) -> list[str]:
        ended, self._ended = self._ended, []
        return ended

    def step(self) -> BatchSampledOutput:
        time.sleep(self._step_seconds)
        rows, tokens, now = (
            BatchSampledOutput(),
            random.choices(PROMPT_IDS, k=len(self._running)),
            time.time(),
        )
        stats = SampleStats(
            executor=self._name, cached_tokens=0, preemptions=0, queued_time=now, scheduled_time=now
        )
        for token, (rid, (job, attempt, offsets)) in zip(tokens, list(self._running.items()), strict=True):
            offset = next(offsets)
            rows.append(rid, job.route, attempt, offset, [token], None if offset else Extras(stats=stats))
            if offset + 1 == job.stop.max_tokens:
                self._ended.append(rid)
                self.stop(rid)
        return rows

    def stats(self) -> EngineStatus:
        return EngineStatus(running=len(self._running))

    def resolved(self) -> Json:
        return {}


def stand_in(settings: Settings, workload: str) -> None:
    folder, streams = Path(settings.model), WORKLOADS[workload].streams
    service = ExecutorService(settings, load_card(settings, folder, Vocab.load(folder)))
    step_seconds = min(streams / H100_RATES[workload], MAX_STEP_SECONDS)
    service.run(StandInEngine(service.name, streams, step_seconds), lambda: None)  # type: ignore[arg-type]


@contextmanager
def stand_ins(settings: Settings, workload: str, count: int) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    processes = [
        context.Process(target=stand_in, args=(settings, workload), daemon=True) for _ in range(count)
    ]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.terminate()
            process.join()


class Meter(NamedTuple):
    bus: Bus
    processes: dict[str, psutil.Process]

    async def read(self) -> Counter[str]:
        """The time, each process's CPU seconds, and the logs' totals."""
        js, name = self.bus.link.js, self.bus.streams.stream
        logs = [(await js.stream_info(name(log))).state for log in LOGS]
        totals = {"bytes": sum(log.bytes for log in logs), "messages": sum(log.last_seq for log in logs)}
        cpu = {stage: sum(process.cpu_times()[:2]) for stage, process in self.processes.items()}
        return Counter(cpu | totals | {"seconds": time.monotonic()})


async def send_all(url: str, bodies: list[Json], streams: int) -> None:
    pending = iter([*map(msgspec.json.encode, bodies)])

    async def stream() -> None:
        for body in pending:
            async with http.post("/v1/completions", data=body) as response:
                assert (await response.read()).endswith(b"[DONE]\n\n")

    connector, headers = aiohttp.TCPConnector(limit=0), {"content-type": "application/json"}
    async with aiohttp.ClientSession(
        url,
        connector=connector,
        headers=headers,
        raise_for_status=True,
        timeout=aiohttp.ClientTimeout(sock_read=60),
    ) as http:
        await asyncio.gather(*(stream() for _ in range(streams)))


async def erasures_per_second(bus: Bus) -> float:
    """An executor overwrites each job that it has finished. The broker syncs the queue's file for that."""
    subject, job = bus.streams.subqueue(JOBS, 0), random.randbytes(3 * WORKLOADS["chat"].prompt_tokens)
    positions = [(await bus.link.js.publish(subject, job)).seq for _ in range(ERASED_JOBS)]
    began = time.monotonic()
    for position in positions:
        await bus.link.eraser.erase(bus.streams.stream(JOBS), position)
    return ERASED_JOBS / (time.monotonic() - began)


async def measure(settings: Settings, processes: dict[str, psutil.Process], executors: int) -> None:
    async with aclosing(await Bus.connect(settings, "benchmark")) as bus:
        meter, membership = Meter(bus, processes), await bus.membership()
        await eventually(lambda: listens(settings.port) and len(membership.workers()) == len(STAGES), 120)
        for name, rate in H100_RATES.items():
            workload = WORKLOADS[name]
            bodies = [body for _ in range(executors) for body in workload.bodies([], {})]
            await eventually(lambda: not membership.executors())
            with stand_ins(settings, name, executors):
                await eventually(lambda: sum(one.ready for one in membership.executors()) == executors, 120)
                start = await meter.read()
                await asyncio.sleep(IDLE_SECONDS)
                idle = (before := await meter.read()) - start
                await send_all(f"http://127.0.0.1:{settings.port}", bodies, executors * workload.streams)
                used = await meter.read() - before
            tokens, spell = len(bodies) * workload.output_tokens, used["seconds"] / idle["seconds"]
            print(
                f"{name}: {tokens / used['seconds']:,.0f} tokens a second. The logs take "
                f"{used['bytes'] / tokens:,.0f} bytes and {used['messages'] / tokens:.2f} messages a token."
            )
            for stage in processes:
                cost = (used[stage] - spell * idle[stage]) / tokens
                print(
                    f"  {stage:<17}{cost * 1e6:>8.1f} µs a token"
                    f"{cost * workload.output_tokens * 1e3:>8.2f} ms a request"
                    f"{1 / max(cost * rate, 1e-4):>8.0f} H100s a core",
                    flush=True,
                )
    async with aclosing(
        await Bus.connect(Settings(model="other", nats_url=settings.nats_url), "eraser")
    ) as bus:
        print(f"The broker overwrites {await erasures_per_second(bus):,.0f} finished jobs a second.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--executors", type=int, default=2)
    parser.add_argument("--output-partitions", type=int, default=4)
    args = parser.parse_args()
    with TemporaryDirectory(prefix="tokenbus-load-") as folder, Broker() as broker, ExitStack() as running:
        write_model("qwen3-tiny", Path(folder))
        settings = Settings(model=folder, nats_url=broker.url, port=free_port(), max_model_len=16384)
        flags = {"model": folder, "nats-url": broker.url, "port": settings.port, "max-model-len": 16384}
        flags |= {"output-partitions": args.output_partitions}
        processes = {"broker": psutil.Process(broker.process.pid)}
        for stage in STAGES:
            command = [*TOKENBUS, "stage", stage, *(f"--{name}={value}" for name, value in flags.items())]
            process = running.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            running.callback(process.kill)
            processes[stage] = psutil.Process(process.pid)
        uvloop.run(measure(settings, processes, args.executors))


if __name__ == "__main__":
    main()
