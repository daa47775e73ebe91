"""Decides which partitions a worker should own. It does no I/O and reads no clock.

A heartbeat that lists a partition is the lease on it. Every worker deals the partitions among the
live ones in the same way, gives up those that fall to another, and takes its own once they are free.
Leases only save work: two owners of a partition write the same rows, and readers drop the repeats.
"""

from tokenbus.infra.bus.membership import HEARTBEAT_INTERVAL
from tokenbus.schemas.status import WorkerStatus

LEASE = 1.5
ROLL_CALL = 0.25
"""How long a new worker listens before it takes anything."""
MAX_STEP = 1.2 * HEARTBEAT_INTERVAL


class Leases:
    def __init__(self, worker: str, partitions: int) -> None:
        self._worker, self._partitions = worker, partitions
        self._peers: dict[str, tuple[float, WorkerStatus]] = {}
        self._echoed_at: float | None = None
        self._heard_for = 0.0

    def hear(self, status: WorkerStatus, now: float) -> None:
        """Take a heartbeat of any worker of this stage, this one included."""
        clock = self._clock(now)
        if status.worker == self._worker:
            self._echoed_at, self._heard_for = now, clock
        else:
            self._peers[status.worker] = clock, status

    def forget(self, worker: str) -> None:
        """End the leases of a worker that has exited."""
        self._peers.pop(worker, None)

    def wanted(self, owned: dict[int, int], now: float) -> set[int]:
        """The partitions to own from now on, given the position in each that is owned."""
        clock = self._clock(now)
        self._peers = {name: entry for name, entry in self._peers.items() if clock - entry[0] < LEASE}
        if clock < ROLL_CALL:
            return set()
        peers = [status for _, status in self._peers.values()]
        members = sorted([self._worker, *(peer.worker for peer in peers if peer.ready)])
        share = range(members.index(self._worker), self._partitions, len(members))
        return {
            number
            for number in share
            if not self.overtaken(number, owned.get(number, -1))  # so it is free, if not owned
        }

    def overtaken(self, number: int, position: int) -> bool:
        """Whether another owner has read further, as one has when this worker wakes from a freeze."""
        return any(status.partitions.get(number, -1) > position for _, status in self._peers.values())

    def _clock(self, now: float) -> float:
        """Lease time. It runs only while the worker hears its own heartbeats, so a freeze expires no peer."""
        return 0.0 if self._echoed_at is None else self._heard_for + min(now - self._echoed_at, MAX_STEP)
