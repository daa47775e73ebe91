"""Counts recoveries from the bus itself, as proof that the faults hit work in progress."""

from contextlib import aclosing

from tokenbus.infra.bus import CONTROL, Bus
from tokenbus.schemas.control import ClaimVerdict
from tokenbus.schemas.status import WorkerStatus


class Monitor:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._owned: dict[str, set[int]] = {}
        self.partition_moves = 0
        self.takeovers = 0
        """Of samples that had tokens already."""

    async def watch(self) -> None:
        """Runs until cancelled."""
        (await self._bus.membership()).on_status.add(self._hear)
        async with aclosing(aiter(await self._bus.follow(CONTROL))) as orders:
            async for _, order in orders:
                if isinstance(order, ClaimVerdict) and order.granted:
                    self.takeovers += sum(sample.tokens > 0 for sample in order.samples)

    def reset(self) -> None:
        self.partition_moves = self.takeovers = 0

    def _hear(self, status: WorkerStatus) -> None:
        self.partition_moves += len(status.partitions.keys() - self._owned.get(status.worker, set()))
        self._owned[status.worker] = set(status.partitions)
