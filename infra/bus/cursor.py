"""Reads one subject of a log in order, with nothing skipped or repeated, whatever the connection does.

The cursor owns its position, and the broker's consumer is disposable: it is made anew after a
reconnect, a gap in its deliveries, or silence. nats-py's ordered consumer is slow to notice a
restart, and loses messages when its queue overflows.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress

from nats.aio.msg import Msg
from nats.js import api

from tokenbus.infra.bus.inbox import Inbox, status_code
from tokenbus.infra.bus.link import Link
from tokenbus.infra.bus.streams import Stream
from tokenbus.schemas.base import Message

logger = logging.getLogger(__name__)

HEARTBEAT = 0.5
SILENCE = 2.0
FAR_BEHIND = 16
"""A reader with more messages than this to come checks, once a second, whether the log has discarded any."""


class Cursor:
    """`async for position, message in cursor`. It ends only by raising BusError, once the bus is closed."""

    def __init__(self, link: Link, log: Stream, key: int | str | None, after: int) -> None:
        """Without a key, it reads all of the log's subjects."""
        self._link = link
        self._log = log
        self._subject = None if key is None else link.streams.subject(log, key)
        self._bounds_time = 0.0
        self.position = after
        """Everything up to here has been yielded."""
        self.stored_time = 0.0
        """When the broker stored the message that was yielded last."""
        self.stored_subject = ""
        self.truncated = False
        """Whether the log has discarded messages that the cursor had not passed."""
        self.skipped_to = 0
        """The position at which reading went on after the last such loss."""
        self.last_message = 0
        """The position of the latest message that was read, even if it was unreadable."""
        self.before_reading: Callable[[], Awaitable[object]] | None = None
        """Called at the start, and after any break in the deliveries. It may move `position` on."""

    async def __aiter__(self) -> AsyncGenerator[tuple[int, Message], None]:
        async with aclosing(self.deliveries()) as deliveries:
            async for payload, metadata in deliveries:
                message = await self._link.unpack(payload, self._log.carries)
                self.position = self.last_message = metadata.sequence.stream
                if message is not None:
                    self._link.counters["received"] += 1
                    self.stored_time = metadata.timestamp.timestamp()
                    yield self.position, message

    async def deliveries(self) -> AsyncGenerator[tuple[bytes, Msg.Metadata], None]:
        """The messages undecoded. The reader must move `position` to each one that it is done with."""
        link = self._link
        while True:
            async with Inbox(link) as inbox:
                await link.retry(lambda: self._start_consumer(inbox))
                delivered = 0
                while (msg := await inbox.get(SILENCE)) is not None:
                    if status_code(msg):
                        if not await self._answer_control(msg, delivered):
                            break
                        continue
                    metadata = msg.metadata
                    sequence = metadata.sequence
                    delivered += 1
                    if sequence.consumer != delivered:
                        break
                    if sequence.stream <= self.position:
                        continue  # a cluster's node that lags starts earlier than it was asked to
                    if metadata.num_pending > FAR_BEHIND and await self._has_lost_messages():
                        break
                    self.stored_subject = msg.subject
                    yield msg.data, metadata

    async def _has_lost_messages(self) -> bool:
        """The broker moves a slow consumer past what it discards, without a word."""
        if time.monotonic() - self._bounds_time < 1.0:
            return False
        return (await self._link.retry(self._bounds)).first_seq > self.position + 1

    async def _bounds(self) -> api.StreamState:
        info = await self._link.js.stream_info(self._link.streams.stream(self._log))
        self._bounds_time = time.monotonic()
        return info.state

    async def _start_consumer(self, inbox: Inbox) -> None:
        stream = self._link.streams.stream(self._log)
        if self.before_reading is not None:
            await self.before_reading()
        # The broker would silently clamp a start that is out of range.
        state = await self._bounds()
        if self.position > state.last_seq:  # a cluster's new leader may be about to catch up
            await asyncio.sleep(SILENCE)
            state = await self._bounds()
        if self.position < state.first_seq - 1 and self.before_reading is not None:
            await self.before_reading()  # The process may have been frozen since the call above.
            state = await self._bounds()
        if not state.first_seq - 1 <= self.position <= state.last_seq:
            logger.info("%s no longer reaches position %d; reading what is left", stream, self.position)
            self.position, self.truncated = max(state.first_seq - 1, 0), True
            self.skipped_to = state.first_seq
        config = api.ConsumerConfig(
            deliver_subject=await inbox.renew(),
            filter_subject=self._subject,
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=self.position + 1,
            ack_policy=api.AckPolicy.NONE,
            flow_control=True,
            idle_heartbeat=HEARTBEAT,
            inactive_threshold=SILENCE,
            mem_storage=True,
            num_replicas=1,
        )
        await self._link.js.add_consumer(stream, config)

    async def _answer_control(self, msg: Msg, delivered: int) -> bool:
        """Answer flow control, in turn, so that a slow reader slows the broker. False on a gap."""
        headers = msg.headers or {}
        if reply := msg.reply or headers.get(api.Header.CONSUMER_STALLED):
            await self._link.tell(reply)
        with suppress(KeyError):
            if int(headers[api.Header.LAST_CONSUMER]) != delivered:
                return False
            # Keeps a quiet subject's position ahead of what the log discards.
            self.position = max(self.position, int(headers[api.Header.LAST_STREAM]))
        return True
