"""Reads one request's messages from one subject of a log, and leaves everyone else's undecoded."""

import asyncio
from collections.abc import Callable, Container
from contextlib import aclosing

from msgspec.structs import replace

from tokenbus.infra.bus import Bus, BusError, Cursor
from tokenbus.infra.bus.reads import last_position
from tokenbus.infra.bus.streams import Log
from tokenbus.infra.diagnostics.history.request import Entry
from tokenbus.schemas.base import BaseBatchReq, BaseReq, Message
from tokenbus.schemas.codec import ObjectRef
from tokenbus.schemas.ids import request_id_of

PATIENCE = 15.0
TURN = 64
"""Messages after which other tasks get a turn, since a gateway's live streams may share the loop."""

_STAND_IN = str(ObjectRef.__struct_config__.tag).encode()

Done = Callable[[Entry | None, int, float], bool]
"""Given a message's part for the request, if any, and its position and time: whether to stop there."""


async def scan(bus: Bus, log: Log, key: int | str, request_id: str, after: int, done: Done) -> list[Entry]:
    """It stops when `done`, or at what was the subject's last message when it began."""
    if (end := await last_position(bus, log, key)) <= after:
        return []
    entries, needle, count = [], request_id.encode(), 0
    cursor, loop = Cursor(bus.link, log, key, after), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(PATIENCE) as limit, aclosing(cursor.deliveries()) as deliveries:
            async for payload, metadata in deliveries:
                position, time, entry = metadata.sequence.stream, metadata.timestamp.timestamp(), None
                if needle in payload or _STAND_IN in payload[:32]:
                    message = await bus.link.unpack(payload, log.carries)
                    if message is not None and (own := part_about(message, {request_id})) is not None:
                        entries.append(entry := Entry(position=position, time=time, message=own))
                cursor.position = position
                if done(entry, position, time) or position >= end:
                    break
                if (count := count + 1) % TURN == 0:
                    limit.reschedule(loop.time() + PATIENCE)
                    await asyncio.sleep(0)
    except TimeoutError:
        raise BusError(f"the broker stopped sending the {log.name} log") from None
    return entries


def part_about(message: Message, request_ids: Container[str]) -> Message | None:
    """Without the rows and samples of other requests. None if nothing is left."""
    if isinstance(message, BaseBatchReq):
        rows = [row for row, rid in enumerate(message.rids) if request_id_of(rid) in request_ids]
        return message.select(rows) if rows else None
    if isinstance(message, BaseReq) and request_id_of(message.rid) not in request_ids:
        return None
    if own := [rid for rid in getattr(message, "rids", ()) if request_id_of(rid) in request_ids]:
        return replace(message, rids=own)
    return message if isinstance(message, BaseReq) else None
