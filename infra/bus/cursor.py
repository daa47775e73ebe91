"""Reads one subject of a log in order, with nothing skipped or repeated, whatever the connection does.

The cursor owns its position, and the broker's consumer is disposable: it is made anew after a
reconnect, a gap in its deliveries, or silence. nats-py's ordered consumer is slow to notice a
restart, and loses messages when its queue overflows.
"""

import logging
from collections.abc import AsyncGenerator
from contextlib import suppress

from nats.aio.msg import Msg
from nats.js import api

from tokenbus.infra.bus.inbox import Inbox, status_of
from tokenbus.infra.bus.layout import Log
from tokenbus.infra.bus.link import Link
from tokenbus.schemas.base import Message

logger = logging.getLogger(__name__)

HEARTBEAT = 0.5
SILENCE = 2.0


class Cursor:
    """`async for position, message in cursor`. It ends only by raising BusError, once the bus is closed."""

    def __init__(self, link: Link, log: Log, key: int | str, after: int) -> None:
        self._link = link
        self._log = log
        self._subject = link.layout.subject(log, key)
        self.position = after
        """Everything up to here has been yielded."""
        self.truncated = False
        """Whether the log has discarded messages that the cursor had not passed."""

    async def __aiter__(self) -> AsyncGenerator[tuple[int, Message], None]:
        link = self._link
        while True:
            async with Inbox(link) as inbox:
                await link.retry(lambda: self._start_consumer(inbox))
                delivered = 0
                while (msg := await inbox.get(SILENCE)) is not None:
                    if status_of(msg):
                        if not await self._answer_control(msg, delivered):
                            break
                        continue
                    sequence = msg.metadata.sequence
                    delivered += 1
                    if sequence.consumer != delivered:
                        break
                    message = await link.unpack(msg.data, self._log.carries)
                    self.position = sequence.stream
                    if message is not None:
                        link.counters["received"] += 1
                        yield sequence.stream, message

    async def _start_consumer(self, inbox: Inbox) -> None:
        stream = self._link.layout.stream(self._log)
        # The broker would silently clamp a start that is out of range.
        state = (await self._link.js.stream_info(stream)).state
        if not state.first_seq - 1 <= self.position <= state.last_seq:
            logger.warning("%s no longer reaches position %d; reading what is left", stream, self.position)
            self.position, self.truncated = max(state.first_seq - 1, 0), True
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
