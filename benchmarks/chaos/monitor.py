"""Counts recoveries from the bus itself, as proof that the faults hit work in progress."""

from contextlib import aclosing

from nats.aio.msg import Msg

from tokenbus.infra.bus import CONTROL, Bus
from tokenbus.infra.bus.handover import LEASE_HEADER
from tokenbus.schemas.control import ClaimVerdict
from tokenbus.schemas.status import WorkerStatus


class Monitor:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._owned: dict[str, set[int]] = {}
        self._transferred: dict[str, int] = {}
        self.partition_moves = 0
        self.transfers = 0
        self.handovers = 0
        self.takeovers = 0
        """Of samples that had tokens already."""

    async def watch(self) -> None:
        """Runs until cancelled."""
        (await self._bus.membership()).on_status.add(self._hear)
        await self._bus.link.nc.subscribe(self._bus.streams.handover("*"), cb=self._count_handover)
        async with aclosing(aiter(await self._bus.follow(CONTROL))) as orders:
            async for _, order in orders:
                if isinstance(order, ClaimVerdict) and order.granted:
                    self.takeovers += sum(sample.tokens > 0 for sample in order.samples)

    def reset(self) -> None:
        self.partition_moves = self.transfers = self.handovers = self.takeovers = 0

    async def _count_handover(self, msg: Msg) -> None:
        self.handovers += LEASE_HEADER in (msg.headers or {})

    def _hear(self, status: WorkerStatus) -> None:
        self.partition_moves += len(status.partitions.keys() - self._owned.get(status.worker, set()))
        self._owned[status.worker] = set(status.partitions)
        if status.pool:
            self.transfers += status.pool.transfers - self._transferred.get(status.worker, 0)
            self._transferred[status.worker] = status.pool.transfers
