"""Signals the children of one server, and no other process, or fills a small disk of its own."""

import asyncio
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.chaos.client import Client
from benchmarks.chaos.workload import model_flags
from tests.support.servers import Server, is_running, wait_until
from tests.support.small_disk import SmallDisk
from tokenbus.schemas.status import WORKER_STAGES

STAGES = ("gateway", *WORKER_STAGES)
KINDS = (*STAGES, "broker")
DISK = "disk"
"""A kind of fault for a server that has a SmallDisk. Its `freeze` is how long the disk is full."""
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
"""More are slower on a model of this size."""
TWO_OF_EACH = ("--replicas", ",".join(f"{stage}=2" for stage in STAGES))
WITH_POOLS = (
    *("--replicas", TWO_OF_EACH[1].replace("executor=2", "prefill=1,decode=2")),
    *("--disaggregation-min-tokens", "2"),
)


@dataclass
class Fault:
    kind: str
    freeze: float | None = None
    """For how many seconds the process is stopped. None kills it."""
    rank: int = 0
    """Which of an executor's processes it strikes, modulo their number."""
    began: float = 0.0
    streams: int = 0
    """How many were between their first event and their last when it struck."""

    @property
    def signal(self) -> str:
        return "ENOSPC" if self.kind == DISK else "SIGKILL" if self.freeze is None else "SIGSTOP"

    @property
    def ended(self) -> float:
        return self.began + (self.freeze or 0.0)


async def inject(fault: Fault, server: Server, client: Client, tasks: asyncio.TaskGroup) -> None:
    """Strike the oldest running process of its kind, once a stream is in flight. `tasks` thaws it."""
    while not (client.midstream and (victim := _victim(server, fault))):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    fault.began, fault.streams = time.monotonic(), len(client.midstream)
    if fault.freeze is None:
        victim.kill()
    else:
        victim.suspend()
        tasks.create_task(_thaw(victim, fault.freeze))


async def fill(fault: Fault, disk: SmallDisk, client: Client) -> None:
    """Fill the disk for a while, once a stream is in flight."""
    while not client.midstream:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    fault.began, fault.streams = time.monotonic(), len(client.midstream)
    with ExitStack() as filled:
        await asyncio.to_thread(filled.enter_context, disk.full())
        await asyncio.sleep(fault.freeze or 0.0)


def _victim(server: Server, fault: Fault) -> psutil.Process | None:
    for pid in server.replicas().get(fault.kind, ()):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)  # which refuses to signal a pid that has been reused
            ranks = [process, *(child for child in process.children() if "stage" in child.cmdline())]
            if process.ppid() == server.process.pid and all(map(_can_be_struck, ranks)):
                return ranks[fault.rank % len(ranks)]
    return None


def _can_be_struck(process: psutil.Process) -> bool:
    return is_running(process) and process.status() != psutil.STATUS_STOPPED


async def _thaw(victim: psutil.Process, seconds: float) -> None:
    try:
        await asyncio.sleep(seconds)
    finally:
        with suppress(psutil.NoSuchProcess):
            victim.resume()


def wait_for_replicas(server: Server) -> None:
    """Until two workers of each stage are ready."""
    wait_until(lambda: all(server.metrics(stage=stage)["workers_ready"] == 2 for stage in WORKER_STAGES), 120)


def leftovers(server: Server, timeout: float) -> dict[str, float]:
    """The work that the server still holds after that many seconds without a client."""
    deadline = time.monotonic() + timeout
    while True:
        metrics = server.metrics()
        names = ("table_size", "bus_backlog", "num_requests_running", "kv_cache_usage_perc")
        held = {name: metrics[name] for name in names if metrics.get(name)}
        if not held or time.monotonic() > deadline:
            return held
        time.sleep(0.1)


@contextmanager
def toy_server(
    *flags: object,
    log: Path | None = None,
    disk: SmallDisk | None = None,
    keys: Sequence[str] = (),
    **model: Any,
) -> Iterator[Server]:
    """`tokenbus serve` with the toy model. Its output goes to `log` at the end."""
    with TemporaryDirectory(prefix="tokenbus-toy-") as folder:
        flags = (*model_flags(Path(folder), **model), *flags, *(("--api-key", *keys) if keys else ()))
        server = Server(*flags, env=ONE_THREAD, data_dir=disk and disk.path / "data").__enter__()
        if keys:
            server.http.headers["Authorization"] = f"Bearer {keys[0]}"
        try:
            yield server
        finally:
            with Path(log or os.devnull).open("w") as file, redirect_stdout(file):
                server.stop()
