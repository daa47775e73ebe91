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
"""Requests that arrive within this long share a key, since erasing one syncs the broker's disk."""
MAX_REMEMBERED = 4096


class PrivateIds:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._turn = asyncio.Lock()
        self._name, self._made = "", -math.inf
        self._own: deque[str] = deque(maxlen=MAX_REMEMBERED)
        """The latest keys whose requests all end with this gateway."""

    async def new(self, *, outlives_client: bool = False) -> str:
        """Raises BusError."""
        async with self._turn:
            if (now := time.monotonic()) - self._made > KEY_SECONDS:
                self._name, _ = await fail_fast(self._bus, lambda: self._bus.link.keyring.make(REQUEST_KEYS))
                self._made = now
                self._own.append(self._name)
        if outlives_client:
            with suppress(ValueError):
                self._own.remove(self._name)
        return new_private_id(self._name)

    async def erase_own_keys(self) -> None:
        """For a gateway that has drained. The server may be stopping, and would then sweep no more keys."""
        keyring = self._bus.link.keyring
        if own := set(self._own):
            for name in [name async for _, name in keyring.stored(REQUEST_KEYS) if name in own]:
                await keyring.erase(REQUEST_KEYS, name)
