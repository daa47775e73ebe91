"""Sends an order to all executors of a model, and waits until each has confirmed it or is gone."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from tokenbus.gateway.dispatch.early_aborts import EARLY_ABORT_TTL
from tokenbus.infra.bus import Bus, BusError, Membership
from tokenbus.infra.bus.membership import HEARTBEAT_INTERVAL
from tokenbus.infra.bus.reads import broker_offset, fail_fast
from tokenbus.infra.bus.streams import ORDERS, TO_GATEWAYS
from tokenbus.schemas.adapters import AdapterOrder
from tokenbus.schemas.orders import (
    ContinueGenerationReqInput,
    EarlyAbort,
    Order,
    OrderConfirmation,
    PauseGenerationReqInput,
)
from tokenbus.schemas.weights import ReadWeightsReqInput

AnyOrder = Order | AdapterOrder | ReadWeightsReqInput

ACK_TIMEOUT = 20.0
"""How long to wait for a confirmation. An executor gives one between two steps."""
POLL_INTERVAL = 0.1
OFFSET_SECONDS = 5.0
READ_BACK = 4096
"""How many messages a gateway reads back when it starts, to learn of recent early aborts."""


class Acks(NamedTuple):
    """How an order was answered. Only executors that did not simply obey are listed, by name."""

    refused: list[str]
    late: list[str]
    """Executors that are alive, and have not confirmed in time."""
    silent: list[str]
    """Executors whose heartbeats stopped before they had confirmed."""
    details: Mapping[str, str] = {}
    """What each executor added to its confirmation, if anything."""


@dataclass(eq=False)
class _PendingOrder:
    """An order that is stored, and what has been heard of it."""

    order: AnyOrder
    executors: set[str]
    """The executors that were alive when the order was sent. A later one reads the pause, and has no cache.
    """
    position: int = 0
    answers: dict[str, bool] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)
    revisions: dict[str, int] = field(default_factory=dict)
    news: asyncio.Event = field(default_factory=asyncio.Event)

    def hear(self, confirmation: OrderConfirmation) -> None:
        if confirmation.rid == self.order.rid:
            self.answers[confirmation.executor] = confirmation.obeyed
            if confirmation.detail:
                self.details[confirmation.executor] = confirmation.detail
        elif isinstance(self.order, PauseGenerationReqInput | ContinueGenerationReqInput):
            known = self.revisions.get(confirmation.executor, 0)
            self.revisions[confirmation.executor] = max(known, confirmation.revision)
        self.news.set()

    def unconfirmed(self) -> set[str]:
        """The bucket keeps only the latest order, so an executor may see this one's successor instead."""
        past_it = {name for name, revision in self.revisions.items() if revision > self.position}
        return self.executors - self.answers.keys() - past_it


class Broadcaster:
    def __init__(
        self, bus: Bus, membership: Membership, on_early_abort: Callable[[EarlyAbort], None]
    ) -> None:
        self._bus, self._membership, self._on_early_abort = bus, membership, on_early_abort
        self._pending: set[_PendingOrder] = set()
        self._offset, self._offset_time = 0.0, -math.inf

    async def run(self) -> None:
        after = max(await self._bus.end_of(ORDERS) - READ_BACK, 0)
        cursor = await self._bus.follow(ORDERS, TO_GATEWAYS, after=after)
        async with aclosing(aiter(cursor)) as messages:
            async for _, message in messages:
                if isinstance(message, EarlyAbort):
                    sent = await self._on_own_clock(cursor.stored_time)  # The sender's may be wrong.
                    self._on_early_abort(replace(message, expires=sent + EARLY_ABORT_TTL))
                elif isinstance(message, OrderConfirmation):
                    for pending in self._pending:
                        pending.hear(message)

    async def send(self, order: AnyOrder, seconds: float | None = None) -> Acks:
        """Raises BusError, and the order may then have been stored or not."""
        if not self._alive():  # heartbeats may only just be back, after an outage
            await asyncio.sleep(2 * HEARTBEAT_INTERVAL)
        self._pending.add(pending := _PendingOrder(order, self._alive()))
        try:
            pending.position = await fail_fast(self._bus, lambda: self._bus.send(order))
            deadline = time.monotonic() + (seconds or ACK_TIMEOUT)
            while pending.unconfirmed() & self._alive() and time.monotonic() < deadline:
                pending.news.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_INTERVAL):
                        await pending.news.wait()
        finally:
            self._pending.remove(pending)
        missing, alive = pending.unconfirmed(), self._alive()
        if missing and not self._bus.connected:
            raise BusError("the broker is away")
        refused = [name for name, obeyed in pending.answers.items() if not obeyed]
        return Acks(sorted(refused), sorted(missing & alive), sorted(missing - alive), pending.details)

    @contextmanager
    def refusals(self, order: AnyOrder) -> Iterator[Callable[[], list[str]]]:
        """Gives a function that lists the reasons of those who have refused an earlier order in the block."""
        self._pending.add(pending := _PendingOrder(order, set()))
        try:
            yield lambda: [detail for name, detail in pending.details.items() if not pending.answers[name]]
        finally:
            self._pending.remove(pending)

    async def _on_own_clock(self, broker_time: float) -> float:
        if time.monotonic() - self._offset_time > OFFSET_SECONDS:
            with suppress(BusError):
                self._offset, self._offset_time = await broker_offset(self._bus), time.monotonic()
        return broker_time - self._offset

    def _alive(self) -> set[str]:
        return {status.worker for status in self._membership.executors()}
