"""Deletes stored messages so that their bytes leave the broker's disk.

An ordinary delete or purge only marks a message, and its bytes stay until its whole file is dead. A secure
delete overwrites them and syncs the file. The broker does that on the thread that reads the asking
connection, so erasing has a connection of its own, and no publish waits behind it.
"""

import asyncio
import json
from contextlib import suppress

import nats.errors
from nats.js.errors import APIError

from tokenbus.infra.bus.connection import Connection
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings

TIMEOUT = 5.0
GONE = ("not found", "no message found", "deleted message", "eof")
"""How the broker's versions say that there is no such message."""


class Eraser:
    def __init__(self, settings: Settings, name: str) -> None:
        self._settings, self._name = settings, name
        self._nc: Connection | None = None
        self._turn = asyncio.Lock()

    async def erase(self, stream: str, position: int) -> None:
        """Tried once. A message that is gone already is no error."""
        async with self._turn:
            nc = self._nc = self._nc or await self._connect()
            if not nc.is_connected:  # or it would be sent later, when the position may be another message's
                raise nats.errors.ConnectionReconnectingError
            wanted = json.dumps({"seq": position}).encode()
            reply = await nc.request(f"$JS.API.STREAM.MSG.DELETE.{stream}", wanted, TIMEOUT)
        error = json.loads(reply.data).get("error")
        if error and not error["description"].lower().endswith(GONE):
            raise APIError.from_error(error)

    async def close(self) -> None:
        if self._nc is not None:
            with suppress(nats.errors.Error, OSError):
                await self._nc.close()

    async def _connect(self) -> Connection:
        async def nothing() -> None:
            pass

        nc = Connection()
        try:
            await nc.open(self._settings, f"{self._name} eraser", nothing)
        except StartupError as error:
            raise ConnectionError(str(error)) from None
        return nc
