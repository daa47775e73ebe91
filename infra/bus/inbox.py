"""A private subject that a consumer delivers to, read with a time limit."""

import asyncio
import time
from typing import Self

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js import api

from tokenbus.infra.bus.link import Link

SLACK = 0.05
"""Seconds that a broker which is answering may take to do what is due."""
ECHO_TIMEOUT = 2.0


def status_code(msg: Msg) -> str | None:
    """The status code of a message from the broker itself, or None for one that was stored."""
    if msg.data or not msg.headers or msg.reply.startswith("$JS.ACK."):
        return None
    return msg.headers.get(api.Header.STATUS)


def _is_echo(msg: Msg) -> bool:
    return not (msg.reply or msg.headers)


class Inbox:
    """Its queue of arrivals is bounded by the consumer's flow control, or by the size of a pull."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._arrived: asyncio.Queue[Msg | None] = asyncio.Queue()
        self._subscription: Subscription | None = None

    async def __aenter__(self) -> Self:
        self._link.on_reconnect.add(self._interrupt)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._link.on_reconnect.discard(self._interrupt)
        await self._unsubscribe()

    async def renew(self) -> str:
        """Move to a new subject, and return it. Whoever delivered to the old one is cut off."""
        await self._unsubscribe()
        self._arrived = asyncio.Queue()
        subject = self._link.nc.new_inbox()
        self._subscription = await self._link.nc.subscribe(subject, cb=self._arrived.put)
        return subject

    async def get(self, max_wait: float) -> Msg | None:
        """The next message. None after a reconnect or a time-out, when some may have been lost."""
        if not self._arrived.empty():
            return self._arrived.get_nowait()
        timer = asyncio.get_running_loop().call_later(max_wait, self._interrupt)
        try:
            return await self._arrived.get()
        finally:
            timer.cancel()

    async def expect(self, due: float) -> Msg | None:
        """Like `get`, for a message that should come by a time on the monotonic clock.

        Lateness alone shows nothing, since the broker or this process may be slow. So the inbox then sends
        itself an echo, which arrives behind all that is on its way, and gives up only after that.
        """
        if (msg := await self._get_past_echoes(due + SLACK - time.monotonic())) is None:
            assert self._subscription is not None
            await self._link.tell(self._subscription.subject)
            if (msg := await self.get(ECHO_TIMEOUT)) and _is_echo(msg):
                return await self._get_past_echoes(SLACK)
        return msg

    async def _get_past_echoes(self, max_wait: float) -> Msg | None:
        while (msg := await self.get(max_wait)) and _is_echo(msg):
            pass
        return msg

    def _interrupt(self) -> None:
        self._arrived.put_nowait(None)

    async def _unsubscribe(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription is not None and not self._link.nc.is_closed:
            await subscription.unsubscribe()
