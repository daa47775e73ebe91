"""What a supervisor tells the bus when it has seen a worker exit, so that nobody waits out a lease.

It is tried once. If it is lost, the leases run out, as those of a frozen or unsupervised worker do.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from nats.aio.msg import Msg

from tokenbus.infra.bus.link import TRANSIENT, Link
from tokenbus.infra.bus.streams import Streams
from tokenbus.infra.bus.subqueues import LEASE
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.lifecycle import Exit
from tokenbus.infra.settings import Settings
from tokenbus.schemas.codec import encode
from tokenbus.schemas.status import WorkerExit

TIMEOUT = 1.0
"""The supervisor does nothing else meanwhile."""


async def announce_exits(settings: Settings, exits: Sequence[Exit]) -> None:
    link = Link(Streams(settings.served_name))
    with suppress(StartupError, ValueError, *TRANSIENT):  # A lease's subject may be torn.
        async with asyncio.timeout(TIMEOUT):
            await link.connect(settings, "supervisor")
            for one in exits:
                for worker, model in one.workers:
                    await link.tell(Streams(model).exits, encode(WorkerExit(worker=worker)))
                # After that time, another worker may have the job.
                await _give_back(
                    link, [lease for lease, at in one.leases.items() if time.monotonic() - at < LEASE]
                )
            await link.nc.flush()
            await link.close()


async def _give_back(link: Link, leases: list[str]) -> None:
    """nats-server 2.9.10 drops a redelivery that finds only a dead worker's pull, and repeats another job.

    Asking for a consumer's state makes it forget such pulls.
    """
    deliveries = [Msg(link.nc, reply=lease).metadata for lease in leases]
    for stream, consumer in {(one.stream, one.consumer) for one in deliveries}:
        await link.js.consumer_info(stream, consumer)
    for lease in leases:
        await link.tell(lease, b"-NAK")


async def listen_for_exits(link: Link, hear: Callable[[str], None]) -> None:
    """Calls `hear` with the name of each worker that is known to have exited."""

    async def receive(msg: Msg) -> None:
        if isinstance(notice := await link.unpack(msg.data, (WorkerExit,)), WorkerExit):
            hear(notice.worker)

    await link.nc.subscribe(link.streams.exits, cb=receive)
