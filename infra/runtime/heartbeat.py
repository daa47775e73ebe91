"""Publishes a worker's status on a timer, and whenever someone calls the roll."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from nats.aio.msg import Msg

from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.membership import HEARTBEAT_INTERVAL
from tokenbus.infra.process.lifecycle import notify_listeners, report
from tokenbus.infra.tasks import TaskGroup
from tokenbus.schemas.codec import encode
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.orders import PauseMode
from tokenbus.schemas.pools import PoolStatus
from tokenbus.schemas.status import Activity, EngineStatus, SettingValues, Stage, WorkerStatus

STALLED_AFTER = 120.0
"""Seconds on one piece of work. A large model's prefill step on a CPU can take a good part of it."""
UNSTORED_AFTER = 10.0


@dataclass(frozen=True)
class Vitals:
    """The part of a status that only the stage knows."""

    ready: bool = True
    busy_since: float | None = None
    """When its current piece of work began, by `time.monotonic`."""
    tables: dict[str, int] = field(default_factory=dict)
    engine: EngineStatus | None = None
    paused: PauseMode | None = None
    settings: SettingValues = field(default_factory=dict)
    partitions: dict[int, int] = field(default_factory=dict)
    handled: dict[int, int] = field(default_factory=dict)
    position: int | None = None
    totals: dict[str, float] = field(default_factory=dict)
    discovered: bool = False
    """True for a gateway that was started for another model, and has only discovered this one."""
    pool: PoolStatus | None = None

    @property
    def activity(self) -> Activity:
        if self.busy_since is None:
            return "idle"
        return "stalled" if time.monotonic() - self.busy_since > STALLED_AFTER else "working"


def new_worker_id(stage: Stage) -> str:
    return f"{stage}-{secrets.token_hex(4)}"


def status_of(bus: Bus, stage: Stage, worker: str, card: ModelCard, now: Vitals) -> WorkerStatus:
    return WorkerStatus(
        stage=stage,
        worker=worker,
        card=card,
        ready=now.ready,
        activity="stalled"
        if max(bus.outbox.stuck_for, bus.link.failing_for) > UNSTORED_AFTER
        else now.activity,
        disk_full=bus.link.nc.disk_full,
        counters=dict(bus.counters),
        tables=now.tables,
        engine=now.engine,
        paused=now.paused,
        settings=now.settings,
        partitions=now.partitions,
        handled=now.handled,
        position=now.position,
        totals=now.totals,
        discovered=now.discovered,
        pool=now.pool,
    )


async def beat(bus: Bus, stage: Stage, worker: str, card: ModelCard, vitals: Callable[[], Vitals]) -> None:
    """Runs until cancelled."""

    async def publish(_: Msg | None = None) -> None:
        status = status_of(bus, stage, worker, card, vitals())
        await bus.link.tell(bus.streams.status, encode(status))

    async def report_connection() -> None:
        while True:
            notify_listeners("connected" if bus.link.nc.is_connected else "disconnected")
            await asyncio.sleep(HEARTBEAT_INTERVAL)

    report("joined", f"{worker} {bus.streams.model}")
    await bus.link.nc.subscribe(bus.streams.roll_call, cb=publish)
    async with TaskGroup() as tasks:
        tasks.create_task(report_liveness(vitals))
        tasks.create_task(report_connection())
        while True:
            await bus.link.retry(publish)
            await asyncio.sleep(HEARTBEAT_INTERVAL)


async def report_liveness(vitals: Callable[[], Vitals]) -> None:
    """Tell the supervisor directly, so that no worker is blamed for the broker's absence. `beat` runs it."""
    while True:
        if vitals().activity != "stalled":
            report("alive")
        await asyncio.sleep(4 * HEARTBEAT_INTERVAL)
