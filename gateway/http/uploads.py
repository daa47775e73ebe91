"""Takes in request bodies under one cap on memory, however many arrive at once.

A large body has a share of the room from its first bytes until the tokenizer has answered. When the room is
full, the others are not read, so TCP holds them back at their clients. The oldest share may always grow,
so somebody can always finish.
"""

import asyncio
from contextvars import ContextVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenbus.gateway.errors import ApiError, refusal
from tokenbus.gateway.limits import BODY_ROOM_BYTES, MAX_BODY_BYTES, MAX_UPLOAD_SECONDS

SMALL_BYTES = 2**18
"""A body up to this size never waits for room, since its connection's buffer would hold as much."""

SHARE: "ContextVar[Share]" = ContextVar("share")
"""The share of the call that this task is serving."""


class Uploads:
    """The middleware that gives each call its share."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.sizes: dict[Share, int] = {}
        """The bytes of each share, oldest share first."""
        self.used = 0
        self.freed = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        SHARE.set(share := Share(self))
        try:
            await self._app(scope, receive, send)
        finally:
            share.give_back()


class Share:
    def __init__(self, room: Uploads) -> None:
        self._room = room

    async def grow_to(self, size: int) -> None:
        if size <= SMALL_BYTES:
            return
        room = self._room
        more = size - room.sizes.setdefault(self, 0)
        while room.used + more > BODY_ROOM_BYTES and next(iter(room.sizes)) is not self:
            room.freed.clear()
            await room.freed.wait()
        room.sizes[self] = size
        room.used += more

    def give_back(self) -> None:
        if (size := self._room.sizes.pop(self, None)) is not None:
            self._room.used -= size
            self._room.freed.set()


async def read_body(http: Request, share: Share) -> bytearray:
    announced = int(http.headers.get("content-length", 0))
    if announced > MAX_BODY_BYTES:
        raise _too_large()
    if (coding := http.headers.get("content-encoding", "")).lower() not in ("", "identity", "utf-8"):
        message = f"The request body is compressed with `{coding:.40}`. Send it without Content-Encoding."
        raise refusal(message, status=415)
    body, clock = bytearray(), asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(MAX_UPLOAD_SECONDS) as timeout:
            async for chunk in http.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise _too_large()
                if len(body) > SMALL_BYTES:  # A wait for room is not the client's fault.
                    left = (timeout.when() or 0) - clock()
                    timeout.reschedule(None)
                    await share.grow_to(len(body))
                    timeout.reschedule(clock() + left)
    except ClientDisconnect:
        raise refusal("The request body was cut short.") from None
    except TimeoutError:
        raise refusal(f"The request body took over {MAX_UPLOAD_SECONDS} s to arrive.", status=408) from None
    return body


def _too_large() -> ApiError:
    return refusal(f"The request body is larger than {MAX_BODY_BYTES // 2**20} MiB.", status=413)
