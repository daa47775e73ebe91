"""Looks after what is stored: it archives the requests that outlast the logs, and erases what must go.

All of it runs beside the detokenizer that owns the first partition. Its state is all on the bus and each step
may be repeated, so another worker can take over at any moment, and two at once do no harm.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from tokenbus.infra.bus import Bus, BusError, notices
from tokenbus.infra.bus.link import TRANSIENT
from tokenbus.infra.bus.notices import HeardLeases
from tokenbus.infra.bus.outbox import ShelfFullError
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.infra.storage.archiver import ROUND, Archiver
from tokenbus.infra.storage.erasure import Erasures, KeySweeper
from tokenbus.infra.storage.lost import CHECK_INTERVAL, LostRequests
from tokenbus.infra.tasks import TaskGroup

logger = logging.getLogger(__name__)

RECONNECT_WAIT = 1.0


async def look_after_storage(settings: Settings) -> None:
    """Runs until cancelled. It has a connection of its own, so that no row waits behind its reads."""
    async with aclosing(await _connect(settings)) as bus:
        archiver, leases = Archiver(bus), HeardLeases()
        erasures = Erasures(bus, archiver, leases)
        async with notices.listening(bus, leases.hear), TaskGroup() as tasks:
            tasks.create_task(_repeat(archiver.round, ROUND))
            tasks.create_task(_repeat(erasures.begin, ROUND))
            tasks.create_task(_repeat(erasures.round, ROUND))
            tasks.create_task(_repeat(KeySweeper(bus, archiver, leases).round, notices.INTERVAL))
            tasks.create_task(_repeat(LostRequests(bus, archiver, leases).round, CHECK_INTERVAL))


async def _connect(settings: Settings) -> Bus:
    while True:
        try:
            return await Bus.connect(settings, "archiver")
        except StartupError:
            await asyncio.sleep(RECONNECT_WAIT)


async def _repeat(step: Callable[[], Awaitable[None]], interval: float) -> None:
    failures = 0
    while True:
        await asyncio.sleep(interval)
        try:
            await step()
            failures = 0
        except* (BusError, *TRANSIENT):
            pass
        except* Exception as errors:  # Streams must not stop for it.
            error = errors.exceptions[0]
            if (failures := failures + 1).bit_count() == 1:
                logger.error(
                    "cannot look after storage: %s", error, exc_info=not isinstance(error, ShelfFullError)
                )
