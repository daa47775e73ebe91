"""Every request that has not finished, whether or not a gateway still knows of it.

The queues hold exactly those: a request stays in its queue until its jobs are stored, and a job until
its samples have finished. They are read in that order, so one that moves on meanwhile is not missed.
"""

import asyncio
import math

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.reads import first_after, stream_info
from tokenbus.infra.bus.streams import QUEUES, Queue
from tokenbus.schemas.base import BaseReq, Message
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.ids import request_id_of, sample_id
from tokenbus.schemas.pooling import AnyJob, AnyRequest

READERS = 8
"""A work queue allows no second consumer, so each message costs a round trip."""


async def aborts_of_all(bus: Bus, before: float = math.inf) -> list[AbortReq]:
    """An abort for each unfinished request that was queued `before` that time, on the broker's clock.

    The newest come first, so that none starts in a freed slot.
    """
    found: dict[tuple[str, str], dict[str, None]] = {}
    for queue in QUEUES:
        state = (await stream_info(bus, queue)).state
        if not state.messages:
            continue
        stride = -(-(state.last_seq - state.first_seq + 1) // READERS)
        starts = range(state.first_seq, state.last_seq + 1, stride)
        parts = (_read(bus, queue, one, min(one + stride - 1, state.last_seq), before) for one in starts)
        for part in await asyncio.gather(*parts):
            for abort in part:
                found.setdefault((abort.rid, abort.route), {}).update(dict.fromkeys(abort.rids))
    return [AbortReq(rid=rid, route=route, rids=list(rids)) for (rid, route), rids in reversed(found.items())]


async def _read(bus: Bus, queue: Queue, first: int, last: int, before: float) -> list[AbortReq]:
    aborts = []
    while (stored := await first_after(bus, queue, first - 1)) is not None and stored.position <= last:
        first, message = stored.position + 1, await bus.link.unpack(stored.payload, queue.carries)
        if stored.time < before and isinstance(message, BaseReq) and (rids := _samples_of(message)):
            aborts.append(AbortReq(rid=request_id_of(message.rid), route=message.route, rids=rids))
    return aborts


def _samples_of(message: Message) -> list[str]:
    if isinstance(message, AnyRequest):
        return [sample_id(message.rid, index) for index in range(len(message.prompts) * message.n)]
    return [sample.rid for sample in message.samples] if isinstance(message, AnyJob) else []
