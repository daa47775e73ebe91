"""Tells the workers at once which requests have lost their clients, so that none is tokenized or prefilled.

A request's abort does the same, but only after it has passed through two logs, one message for each request.
"""

import asyncio

from tokenbus.infra.bus import Bus, notices
from tokenbus.schemas.records import Withdrawal


class Withdrawals:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._rids: list[str] = []
        self._announcing: asyncio.Task[None] | None = None

    def add(self, request_id: str, stored: asyncio.Future[int]) -> None:
        """`stored` is the request's future in the outbox."""
        self._bus.outbox.withdraw(stored)
        self._rids.append(request_id)
        if self._announcing is None or self._announcing.done():
            self._announcing = asyncio.create_task(self._announce())

    async def _announce(self) -> None:
        while self._rids:
            rids, self._rids = self._rids, []
            await notices.announce(self._bus, Withdrawal(rids=rids))
