"""Takes in request bodies under one cap on memory, however many arrive at once.

A body has a share of the room from its first bytes until the tokenizer has answered. When the room is full,
the others are not read, so TCP holds them back at their clients. One share at a time may overdraw, so that
somebody can always finish, and tenants take turns at that. Huge bodies leave most of the room to the rest.
"""

import asyncio
import ctypes
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenbus.gateway.errors import ApiError, refusal
from tokenbus.gateway.limits import BODY_ROOM_BYTES, MAX_BODY_BYTES, MAX_UPLOAD_SECONDS

T = TypeVar("T")

SMALL_BYTES = 2**18
"""A body up to this size never waits for room, since its connection's buffer would hold as much."""
LARGE_BYTES = 2**20
"""A longer body is decoded and sent aside, so that no other waits for it."""
HUGE_BYTES = 2**23
"""A body that may be longer than this waits once an eighth of the room is in use."""
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

SHARE: "ContextVar[Share]" = ContextVar("share")
"""The share of the call that this task is serving."""


def unmap_freed_bodies() -> None:
    """By default glibc learns to put blocks of up to 32 MiB on its heap, where freed ones stay in memory."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)
        mallopt(M_TRIM_THRESHOLD, 8 * LARGE_BYTES)


class Uploads:
    """The middleware that gives each call its share."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.used = 0
        self._thread = ThreadPoolExecutor(1, "bodies")
        self._overdrawn: Share | None = None
        self._waiting: dict[Share, tuple[int, asyncio.Future[None]]] = {}
        self._overdrafts = itertools.count(1)
        self._last_overdraft: dict[str, int] = {}
        """By tenant."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        SHARE.set(share := Share(self, scope.get("state", {}).get("tenant", "")))
        try:
            await self._app(scope, receive, send)
        finally:
            share.give_back()

    async def work_aside(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def grow(self, share: "Share", size: int) -> None:
        if not self._grant(share, size):
            self._waiting[share] = size, (granted := asyncio.get_running_loop().create_future())
            try:
                await granted
            finally:
                self._waiting.pop(share, None)

    def free(self, share: "Share") -> None:
        self.used -= share.size
        share.size = 0
        if self._overdrawn is share:
            self._overdrawn = None
        for waiter in sorted(self._waiting, key=lambda one: self._last_overdraft.get(one.tenant, 0)):
            size, granted = self._waiting[waiter]
            if not granted.done() and self._grant(waiter, size):
                granted.set_result(None)

    def _grant(self, share: "Share", size: int) -> bool:
        if self._overdrawn is not share and self.used - share.size + size > share.room:
            if self._overdrawn is not None:
                return False
            self._overdrawn, self._last_overdraft[share.tenant] = share, next(self._overdrafts)
        self.used += size - share.size
        share.size = size
        return True


class Share:
    def __init__(self, uploads: Uploads, tenant: str) -> None:
        self.uploads, self.tenant = uploads, tenant
        self.size = 0
        self.room = BODY_ROOM_BYTES
        """How much of the room may be in use for it to grow."""
        self.is_large = False

    async def grow_to(self, size: int) -> None:
        if size > SMALL_BYTES:
            await self.uploads.grow(self, size)

    def give_back(self) -> None:
        if self.size:
            self.uploads.free(self)


async def read_body(http: Request, share: Share) -> bytearray:
    announced = int(http.headers.get("content-length", 0))
    if announced > MAX_BODY_BYTES:
        raise _too_large()
    if (coding := http.headers.get("content-encoding", "")).lower() not in ("", "identity", "utf-8"):
        message = f"The request body is compressed with `{coding:.40}`. Send it without Content-Encoding."
        raise refusal(message, status=415)
    if not 0 < announced <= HUGE_BYTES:
        share.room //= 8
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
    share.is_large = len(body) > LARGE_BYTES
    return body


def _too_large() -> ApiError:
    return refusal(f"The request body is larger than {MAX_BODY_BYTES // 2**20} MiB.", status=413)
