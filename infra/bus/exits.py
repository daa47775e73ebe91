"""What a supervisor tells the bus when it has seen a worker exit, so that nobody waits out a lease.

It is tried once. If it is lost, the leases run out, as those of a frozen or unsupervised worker do.

A dying process keeps its connection for a moment, so the broker may send it jobs that it never notes. The
broker does not say who has a job. But if all of the stage's workers are this supervisor's, then a job that
none of them has noted was the dead one's.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from nats.aio.msg import Msg
from nats.js.api import ConsumerInfo

from tokenbus.infra.bus.link import TRANSIENT, Link
from tokenbus.infra.bus.membership import Membership
from tokenbus.infra.bus.streams import JOBS, PRIORITY_JOBS, REQUESTS, Streams
from tokenbus.infra.bus.subqueues import LEASE, consumers_of
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.lifecycle import Holdings
from tokenbus.infra.settings import Settings
from tokenbus.schemas.codec import encode
from tokenbus.schemas.status import WorkerExit

TIMEOUT, CLOSE_TIMEOUT = 1.5, 0.1
"""The supervisor does nothing else meanwhile."""
ROLL_CALL = 0.25
"""How long other supervisors' workers have to answer, and its own to note what was on its way to them."""
RECENT = 256
"""How many of a queue's latest deliveries may have gone to a worker as it died."""
_QUEUES = {"tokenizer": (REQUESTS,), "executor": (JOBS, PRIORITY_JOBS)}

Survivors = Callable[[], list[Holdings]]


async def announce_exits(settings: Settings, dead: Sequence[Holdings], survivors: Survivors = list) -> None:
    link = Link(Streams(settings.served_name))
    with suppress(StartupError, ValueError, *TRANSIENT):  # A lease's subject may be torn.
        async with asyncio.timeout(TIMEOUT):
            await link.connect(settings, "supervisor")
            for worker, model in (name for one in dead for name in one.workers):
                await link.tell(Streams(model).exits, encode(WorkerExit(worker=worker)))
            await _give_back(link, dead, survivors)
            await link.nc.flush()
    with suppress(TimeoutError):
        async with asyncio.timeout(CLOSE_TIMEOUT):
            await link.close()


async def _give_back(link: Link, dead: Sequence[Holdings], survivors: Survivors) -> None:
    stages = {worker.rpartition("-")[0] for one in dead for worker, _ in one.workers} & _QUEUES.keys()
    # Asking for a consumer's state also makes it forget a dead worker's pulls. nats-server 2.9.10 drops a
    # redelivery that finds only such a pull, and repeats another job.
    consumers = {
        stage: [info for queue in _QUEUES[stage] for info in await consumers_of(link, queue)]
        for stage in stages
    }
    for lease, renewed in (lease for one in dead for lease in one.leases.items()):
        if time.monotonic() - renewed < LEASE:  # or another worker may have the job by now
            await link.tell(lease, b"-NAK")
    if not any(_unnoted(link, infos, [*dead, *survivors()]) for infos in consumers.values()):
        return
    await (membership := Membership(link)).listen()
    await asyncio.sleep(ROLL_CALL)
    ours = [*dead, *survivors()]
    names = {worker for one in ours for worker, _ in one.workers}
    for stage in stages - {status.stage for status in membership.workers() if status.worker not in names}:
        for lease in _unnoted(link, consumers[stage], ours):
            await link.tell(lease, b"-NAK")


def _unnoted(link: Link, consumers: list[ConsumerInfo], holders: Iterable[Holdings]) -> list[str]:
    """A subject for each recent delivery that no holder has noted. The broker ignores those that are done."""
    deliveries = (Msg(link.nc, reply=lease).metadata for one in holders for lease in one.leases)
    noted = {(one.stream, one.sequence.stream) for one in deliveries}
    return [
        f"$JS.ACK.{info.stream_name}.{info.name}.1.{position}.{last.consumer_seq}.0.0"
        for info in consumers
        if info.num_ack_pending and (last := info.delivered) and (floor := info.ack_floor)
        for position in range(max(floor.stream_seq, last.stream_seq - RECENT) + 1, last.stream_seq + 1)
        if (info.stream_name, position) not in noted
    ]
