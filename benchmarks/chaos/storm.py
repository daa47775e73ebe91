"""Runs the same requests without faults and with them, and compares every reply.

The faults are spread over the requests, and overlap freely. The load goes round its requests again if
any are still to come, so that each fault finds streams in flight.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from itertools import count

from benchmarks.chaos.client import Client, Reply, difference
from benchmarks.chaos.faults import DISK, KINDS, Fault, fill, inject, leftovers
from benchmarks.chaos.monitor import Monitor
from benchmarks.chaos.storage import StorageTrial
from benchmarks.chaos.workload import MODEL, Request, marked, mixed
from tests.support.servers import Server, eventually, running
from tests.support.small_disk import SmallDisk
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.archive import find_shelved
from tokenbus.infra.runtime import reaper
from tokenbus.infra.settings import Settings
from tokenbus.schemas.ids import REQUEST_ID_LENGTH

LIFETIMES = (*["resumable"] * 5, *["background"] * 2, *["plain"] * 2, "whole")
LONG_FREEZE = reaper.LEASE + 5.0
"""Longer than every lease, of which a gateway's is the longest."""
WEIGHTS = {"gateway": 4, "tokenizer": 2, "executor": 3, "output-processor": 4, "detokenizer": 4, "broker": 2}
"""Lower for those that are slow to start, or that stop everything."""
FULL_DISK_EVERY = 20
"""One fault in so many is followed by a full disk."""
MAX_GAP = 1.0
CUT_DELAY = 2.0
"""How long after a signal a request may still reach the dying gateway."""
ORPHAN_TIMEOUT = 120.0
MORE_KILLS = 5
TAKEOVER_TIMEOUT_S = 20.0
TURNING_SHARE = 0.75
"""The logs are turned until this share of the faults has struck."""
PROBLEMS = ("lost", "stuck", "corrupt", "leaked")


@dataclass
class Outcome:
    faults: list[Fault]
    replies: list[Reply] = field(default_factory=list)
    problems: dict[str, list[str]] = field(default_factory=lambda: {kind: [] for kind in PROBLEMS})
    evidence: dict[str, int] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not any(self.problems.values())


def plan(faults: int, seed: int, *, full_disks: bool) -> list[Fault]:
    """The first twelve are a kill and a freeze of each kind, in any order. Full disks come on top."""
    draw = random.Random(seed)
    each = [Fault(kind, freeze) for kind in KINDS for freeze in (None, 4.0)]
    draw.shuffle(each)
    while len(each) < faults:
        [kind] = draw.choices(list(WEIGHTS), list(WEIGHTS.values()))
        freezes = [None, draw.uniform(0.2, 1.5), draw.uniform(1.5, 4), LONG_FREEZE]
        each.append(Fault(kind, *draw.choices(freezes, [10, 4, 4, 1.5])))
    del each[faults:]
    for turn, fault in enumerate(fault for fault in each if fault.kind == "executor"):
        fault.rank = turn
    for start in reversed(range(0, faults, FULL_DISK_EVERY)) if full_disks else ():
        at = draw.randrange(start, min(start + FULL_DISK_EVERY, faults))
        each.insert(at, Fault(DISK, draw.choice([0.0, draw.uniform(0.2, 5)])))
    return each


async def storm(
    server: Server,
    requests: int,
    concurrency: int,
    faults: int,
    seed: int,
    fresh_starts: int = 0,
    disk: SmallDisk | None = None,
    keys: Sequence[str] = (),
) -> Outcome:
    """`disk` is the one that the server keeps its data on, if it may be filled.

    With the server's several API `keys`, its storage is tried too. That takes minutes.
    """
    work, outcome = mixed(requests, seed, LIFETIMES), Outcome(plan(faults, seed, full_disks=disk is not None))
    bus = await Bus.connect(Settings(nats_url=server.nats_url, model=MODEL), "chaos")
    monitor, trial = Monitor(bus), StorageTrial(server, bus, keys, seed) if keys else None
    if trial:
        work = marked(work, seed, keys)

    def is_late() -> bool:
        return outcome.faults[int(TURNING_SHARE * faults)].began > 0

    async with aclosing(bus), running(monitor.watch()):
        began = time.monotonic()
        calm = await _undisturbed(server, [*(trial.long_requests if trial else ()), *work], concurrency)
        outcome.evidence["seconds without faults"] = round(time.monotonic() - began)
        monitor.reset()
        began = time.monotonic()
        async with Client(server.url, fresh_starts) as client, asyncio.TaskGroup() as tasks:
            striking = tasks.create_task(
                _strike(outcome.faults, requests, seed, server, disk, client, monitor, tasks)
            )
            if trial:
                tasks.create_task(trial.run(client, is_late, striking.done))
            outcome.replies = await client.fetch_all(_rounds(work, striking), concurrency)
        outcome.replies += trial.long_replies if trial else []
        outcome.evidence |= {
            "seconds with faults": round(time.monotonic() - began),
            "tokens": sum(reply.tokens for reply in outcome.replies),
            "resumes": sum(reply.resumes for reply in outcome.replies),
            "samples taken over midway": monitor.takeovers,
            "jobs routed to another executor": monitor.handovers,
            "caches fetched from the prefill pool": monitor.transfers,
            "standbys that took over": server.log.count("its standby takes over"),
            "partitions moved": monitor.partition_moves,
            "requests sent again": sum(len(reply.cuts) for reply in outcome.replies),
            "refusals with Retry-After": client.counts["refused"],
        }
        for index, reply in enumerate(outcome.replies):
            if problem := _judge(reply, calm[id(reply.request)], outcome.faults):
                told = f"{problem[1]} ({await _circumstances(bus, reply, outcome.faults)})"
                outcome.problems[problem[0]].append(f"request {index} ({reply.id}): {told}")
        if held := await asyncio.to_thread(leftovers, server, ORPHAN_TIMEOUT):
            outcome.problems["stuck"].append(f"the idle server still holds {held}")
        if trial:
            outcome.evidence |= await trial.audit(outcome.replies)
            for kind, what in trial.problems:
                outcome.problems[kind].append(what)
    return outcome


async def _undisturbed(server: Server, work: list[Request], concurrency: int) -> dict[int, Reply]:
    """Each request's reply, by the request's `id`."""
    async with Client(server.url) as client:
        calm = await client.fetch_all((replace(one, timeout=None) for one in work), concurrency)
    if failed := [reply for reply in calm if reply.error or reply.cuts]:
        why = f"{failed[0].error or failed[0].cuts} (last refusal: {failed[0].refusal or 'none'})"
        raise RuntimeError(f"{len(failed)} requests failed without any fault. The first: {why}")
    return dict(zip(map(id, work), calm, strict=True))


def _rounds(work: list[Request], striking: asyncio.Task[None]) -> Iterator[Request]:
    for index in count():
        if index >= len(work) and striking.done():
            return
        yield work[index % len(work)]


async def _strike(
    faults: list[Fault],
    requests: int,
    seed: int,
    server: Server,
    disk: SmallDisk | None,
    client: Client,
    monitor: Monitor,
    tasks: asyncio.TaskGroup,
) -> None:
    draw = random.Random(seed)
    for index, fault in enumerate(faults):
        await asyncio.sleep(draw.uniform(0, MAX_GAP))
        while client.counts["ended"] < index * requests // len(faults):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if disk and fault.kind == DISK:
            await fill(fault, disk, client)
        else:
            await inject(fault, server, client, tasks)
        if index % 20 == 0:
            print(
                f"fault {index + 1}: {client.counts['ended']} ended, {client.counts['failed']} failed",
                flush=True,
            )
    # In a short storm, the executors that were struck may have had nothing under way.
    for _ in range(MORE_KILLS):
        if not monitor.takeovers:
            faults.append(Fault("executor"))
            await inject(faults[-1], server, client, tasks)
            with suppress(TimeoutError):
                await eventually(lambda: monitor.takeovers, TAKEOVER_TIMEOUT_S)


async def _circumstances(bus: Bus, reply: Reply, faults: list[Fault]) -> str:
    """A storm does not repeat itself, so its report must say enough to find a cause."""
    last = reply.times[-1] if reply.times else reply.began
    near = [
        f"{fault.kind} {fault.signal} at {fault.began - reply.ended:+.1f} s"
        for fault in faults
        if last <= fault.ended and fault.began <= reply.ended
    ]
    shelved = reply.id and await find_shelved(bus, reply.id[-REQUEST_ID_LENGTH:])
    where = f"in {shelved.shelf.name}" if shelved else "on no shelf"
    silence = f"{reply.tokens} tokens, then {reply.ended - last:.1f} s of silence"
    kind = "private" if reply.request.private else "ordinary"
    refusal = f"last refusal: {reply.refusal or 'none'}"
    return f"{kind}; {silence}; now {where}; {refusal}; faults since: {', '.join(near) or 'none'}"


def _judge(reply: Reply, calm: Reply, faults: list[Fault]) -> tuple[str, str] | None:
    if reply.error:
        return "stuck" if reply.error.startswith("stuck") else "lost", reply.error
    # Only a gateway may take a request with it, and only one that its client cannot resume.
    gateways = [fault for fault in faults if fault.kind == "gateway"]
    for start, end, fate in reply.cuts:
        if not any(fault.began <= end and start <= fault.ended + CUT_DELAY for fault in gateways):
            return "lost", f"cut off by {fate}, with no fault of a gateway"
    found = difference(reply.content, calm.content)
    return ("corrupt", found) if found else None


def report(outcome: Outcome) -> str:
    lines = [f"{'process':<17}{'SIGKILL':>8}{'SIGSTOP':>8}{'long':>6}{'streams in flight (fewest)':>28}"]
    for kind in KINDS:
        own = [fault for fault in outcome.faults if fault.kind == kind]
        signals, streams = Counter(fault.signal for fault in own), [fault.streams for fault in own]
        long, hit = sum(f.freeze == LONG_FREEZE for f in own), f"{sum(streams)} ({min(streams, default=0)})"
        lines.append(f"{kind:<17}{signals['SIGKILL']:>8}{signals['SIGSTOP']:>8}{long:>6}{hit:>28}")
    hit = sum(
        any(reply.times[0] <= fault.began < reply.times[-1] for fault in outcome.faults)
        for reply in outcome.replies
        if reply.times
    )
    figures = {"requests": len(outcome.replies), "faults": len(outcome.faults), "streams hit": hit}
    figures["full disks"] = sum(fault.kind == DISK for fault in outcome.faults)
    lines += [f"{name}: {value:,}" for name, value in (figures | outcome.evidence).items()]
    for name, found in outcome.problems.items():
        lines += [f"{name}: {len(found)}", *(f"  {line}" for line in found[:5])]
    return "\n".join(lines)
