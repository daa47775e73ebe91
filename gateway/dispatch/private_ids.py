"""Gives out the ids of private requests. Each names the key that its request's messages are sealed with."""

import asyncio
import math
import time
from collections import deque
from contextlib import suppress

from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.keyring import REQUEST_KEYS
from tokenbus.infra.bus.reads import fail_fast
from tokenbus.schemas.ids import new_private_id

KEY_SECONDS = 1.0
"""A subqueue's requests that arrive within this long share a key, since erasing one syncs the broker's disk.

A key lasts as long as any of its requests. So neither another API key nor a batch may have a share in it.
"""
MAX_REMEMBERED = 4096


class PrivateIds:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._turn = asyncio.Lock()
        self._latest: dict[int, tuple[str, float]] = {}
        """For each subqueue, its key's name and when that was made."""
        self._own: deque[str] = deque(maxlen=MAX_REMEMBERED)
        """The latest keys whose requests all end with this gateway."""

    async def new(self, subqueue: int, *, outlives_client: bool = False) -> str:
        """Raises BusError."""
        async with self._turn:
            name, made = self._latest.get(subqueue, ("", -math.inf))
            if (now := time.monotonic()) - made > KEY_SECONDS:
                name, _ = await fail_fast(self._bus, lambda: self._bus.link.keyring.make(REQUEST_KEYS))
                self._latest[subqueue] = name, now
                self._own.append(name)
        if outlives_client:
            with suppress(ValueError):
                self._own.remove(name)
        return new_private_id(name)

    async def erase_own_keys(self) -> None:
        """For a gateway that has drained. The server may be stopping, and would then sweep no more keys."""
        keyring = self._bus.link.keyring
        if own := set(self._own):
            for name in [name async for _, name in keyring.stored(REQUEST_KEYS) if name in own]:
                await keyring.erase(REQUEST_KEYS, name)
