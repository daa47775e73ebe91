"""Aborts that have overtaken their requests.

An abort by a label that no request has yet is logged as an early abort. It is meant for the first request
that ever has the label, among those that its sender may see, and spares all later ones. Every gateway keeps
the recent early aborts in memory, so the bus is asked only about a request that matches one.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress

from tokenbus.infra.bus import Bus, BusError
from tokenbus.infra.bus.reads import keyed
from tokenbus.infra.bus.streams import LABELS
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.orders import EarlyAbort
from tokenbus.schemas.records import LabelRecord
from tokenbus.schemas.tenants import ADMIN, may_see

EARLY_ABORT_TTL = 30.0
MAX_EARLY_ABORTS = 2**16

Name = tuple[str, str]
"""The tenant that sent an abort, and the label's key."""


class EarlyAborts:
    def __init__(self, bus: Bus, open_labels: Callable[[], Iterable[LabelRecord]]) -> None:
        self._bus, self._open_labels = bus, open_labels
        self._expiries: dict[Name, float] = {}
        """When each early abort expires, oldest first."""
        self._used: set[Name] = set()
        """The aborts that have met a request here. That request's label may be unstored yet, or evicted."""
        self._checks: set[asyncio.Task[None]] = set()

    def hear(self, early: EarlyAbort) -> None:
        now, expiries = time.time(), self._expiries
        while expiries and (len(expiries) >= MAX_EARLY_ABORTS or next(iter(expiries.values())) < now):
            del expiries[oldest := next(iter(expiries))]
            self._used.discard(oldest)
        if early.expires < now:
            return
        name = early.tenant, early.key
        expiries.pop(name, None)
        expiries[name] = early.expires
        # The request may have arrived while the abort was on its way here.
        met = [
            one for one in self._open_labels() if one.key == early.key and may_see(early.tenant, one.tenant)
        ]
        if met:
            self._used.add(name)
            self._checks.add(check := asyncio.create_task(self._abort(met, early.tenant)))
            check.add_done_callback(self._checks.discard)

    async def aborts_for(self, labels: Iterable[LabelRecord]) -> list[AbortReq]:
        """The aborts that are due. Raises BusError, but asks the bus only if a label has an early abort."""
        if not self._expiries:
            return []
        now = time.time()
        met = [
            (label, sender)
            for label in labels
            for sender in {label.tenant, ADMIN}
            if self._expiries.get((sender, label.key), 0) > now and (sender, label.key) not in self._used
        ]
        self._used.update((sender, label.key) for label, sender in met)
        return [label.abort() for label, sender in met if await self._is_first(label, sender)]

    async def _abort(self, labels: list[LabelRecord], sender: str) -> None:
        with suppress(BusError):
            for label in labels:
                if await self._is_first(label, sender):
                    self._bus.post(label.abort())

    async def _is_first(self, label: LabelRecord, sender: str) -> bool:
        async with aclosing(keyed(self._bus, LABELS, label.key)) as records:
            async for _, first in records:
                if isinstance(first, LabelRecord) and may_see(sender, first.tenant):
                    return first.rid == label.rid
        return True
