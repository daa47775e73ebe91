"""Broadcasts between gateways and the partitions' owners. Any one may be lost, since all are repeated."""

import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace
from nats.aio.msg import Msg

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.link import TRANSIENT
from tokenbus.infra.bus.streams import Log
from tokenbus.schemas.codec import encode
from tokenbus.schemas.records import Ledger, Notice, RouteLease

INTERVAL = 1.0
HEARD_SECONDS = 2.5 * INTERVAL
LEDGER_TIMEOUT = 0.5
BYTES_PER_ID = 40
"""What a notice takes for each request id, with room to spare for its other fields."""


async def announce(bus: Bus, notice: Notice) -> None:
    size = bus.link.max_payload // BYTES_PER_ID
    with suppress(*TRANSIENT):
        for start in range(0, len(notice.rids) or 1, size):
            part = replace(notice, rids=notice.rids[start : start + size])
            await bus.link.tell(bus.streams.notices, encode(part))


@asynccontextmanager
async def listening(bus: Bus, hear: Callable[[Notice], None]) -> AsyncIterator[None]:
    async def receive(msg: Msg) -> None:
        if isinstance(notice := await bus.link.unpack(msg.data, (Notice,)), Notice):
            hear(notice)

    subscription = await bus.link.nc.subscribe(bus.streams.notices, cb=receive)
    try:
        yield
    finally:
        with suppress(*TRANSIENT):
            await subscription.unsubscribe()


async def ask_for_ledger(bus: Bus) -> Ledger | None:
    """The totals of any gateway that offers them."""
    with suppress(*TRANSIENT):
        reply = await bus.link.nc.request(bus.streams.ledger, timeout=LEDGER_TIMEOUT)
        if isinstance(ledger := await bus.link.unpack(reply.data, (Ledger,)), Ledger):
            return ledger
    return None


async def offer_ledger(bus: Bus, ledger: Callable[[], Ledger]) -> None:
    async def answer(asked: Msg) -> None:
        payload = encode(ledger())
        if asked.reply and len(payload) <= bus.link.max_payload:
            await bus.link.tell(asked.reply, payload)

    await bus.link.nc.subscribe(bus.streams.ledger, cb=answer)


class HeardLeases:
    """The gateways' leases of the last few seconds."""

    def __init__(self) -> None:
        self._heard: deque[tuple[float, RouteLease]] = deque()

    def hear(self, notice: Notice) -> None:
        if isinstance(notice, RouteLease):
            self._recent().append((time.monotonic(), notice))

    def wanted(self) -> set[str]:
        """The requests that any gateway has open."""
        return {rid for _, lease in self._recent() for rid in lease.rids}

    def held(self) -> set[tuple[str, str]]:
        """Those requests, each with the route of a gateway that has it open."""
        return {(rid, lease.route) for _, lease in self._recent() for rid in lease.rids}

    def is_reading(self, log: Log, position: int) -> bool:
        """Whether a gateway has a reader that is still before that position."""
        latest = {lease.route: lease for _, lease in self._recent()}
        return any(lease.oldest.get(log.name, position) < position for lease in latest.values())

    def _recent(self) -> deque[tuple[float, RouteLease]]:
        while self._heard and self._heard[0][0] < time.monotonic() - HEARD_SECONDS:
            self._heard.popleft()
        return self._heard
