"""The work that nobody waits for any more, so that a worker can drop it as it leaves its queue.

It is a cache of what the worker has heard. Whatever it has missed or forgotten is claimed as usual, and the
output processor then stops it.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, suppress

from tokenbus.infra.bus import CONTROL, Bus, BusError, notices
from tokenbus.infra.bus.reads import read_up_to
from tokenbus.schemas.control import StopReq
from tokenbus.schemas.ids import request_id_of
from tokenbus.schemas.records import Notice, Withdrawal

MAX_IDS = 2**16
RECALLED_MESSAGES = 2**13


class Abandoned:
    """Holds the ids of withdrawn requests, and of stopped samples."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._ids: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, rid: str) -> bool:
        return rid in self._ids or request_id_of(rid) in self._ids

    def add(self, rids: Iterable[str]) -> None:
        self._ids.update(dict.fromkeys(rids))
        while len(self._ids) > MAX_IDS:
            self._ids.popitem(last=False)

    @asynccontextmanager
    async def listening(self, on_withdrawal: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
        def hear(notice: Notice) -> None:
            if isinstance(notice, Withdrawal):
                self.add(notice.rids)
                on_withdrawal()

        async with notices.listening(self._bus, hear):
            yield

    async def recall(self) -> None:
        """Add the samples that were stopped lately. Clients give up while there is no executor."""
        last = await self._bus.end_of(CONTROL)
        with suppress(BusError):
            async with aclosing(
                read_up_to(self._bus, CONTROL, max(last - RECALLED_MESSAGES, 0), last)
            ) as log:
                async for stored in log:
                    if isinstance(
                        order := await self._bus.link.unpack(stored.payload, CONTROL.carries), StopReq
                    ):
                        self.add(order.rids)
