"""Estimates how a stream's bytes are divided among the API keys. The broker counts only the whole.

A few messages are read, so this is for a stream that is filling up. Like `reads`, it raises BusError.
"""

import random
from collections import defaultdict
from functools import partial
from statistics import fmean

from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.bus.reads import fail_fast, first_after, stream_info
from tokenbus.infra.bus.streams import Queue, Stream
from tokenbus.schemas.ids import request_id_of

SAMPLES_PER_SUBQUEUE = 4
SAMPLES_PER_SHELF = 128
MESSAGE_OVERHEAD = 160
"""About what the broker stores beside a payload."""


async def by_subqueue(bus: Bus, queue: Queue, subqueues: int) -> dict[int, float]:
    """Each subqueue's part of the queue. The broker counts its messages, and their size is sampled."""
    ask = partial(bus.link.js.stream_info, bus.streams.stream(queue), bus.streams.any_subject(queue))
    state, held = (await fail_fast(bus, ask)).state, {}
    for number in range(subqueues):
        subject = bus.streams.subqueue(queue, number)
        if count := (state.subjects or {}).get(subject):
            after, sizes = 0, []
            for _ in range(SAMPLES_PER_SUBQUEUE):
                if stored := await first_after(bus, queue, after, subject.rpartition(".")[2]):
                    sizes.append(len(stored.payload) + MESSAGE_OVERHEAD)
                after = random.randint(state.first_seq - 1, state.last_seq - 1)
            held[number] = count * fmean(sizes or [MESSAGE_OVERHEAD])
    return {number: size / sum(held.values()) for number, size in held.items()}


async def by_tenant(bus: Bus, shelf: Stream) -> dict[str, float]:
    """Each tenant's part of a shelf, from evenly spaced messages.

    A tenant's largest sample is left out, so that one unlucky pick cannot make it look heavy.
    """
    state = (await stream_info(bus, shelf)).state
    stride = max(state.messages // SAMPLES_PER_SHELF, 1)
    sizes: defaultdict[str | None, list[int]] = defaultdict(list)
    after = max(state.first_seq - 1, 0) + random.randrange(stride)
    for _ in range(4 * SAMPLES_PER_SHELF):  # Erased messages leave holes, which cost samples.
        if (stored := await first_after(bus, shelf, after)) is None:
            break
        record = await find_record(bus, request_id_of(stored.subject.rpartition(".")[2]))
        sizes[record.tenant if record else None].append(len(stored.payload) + MESSAGE_OVERHEAD)
        after = stored.position + stride - 1
    if stride > 1:
        for own in sizes.values():
            own.remove(max(own))
    total = sum(map(sum, sizes.values())) or 1
    return {tenant: sum(own) / total for tenant, own in sizes.items() if tenant is not None}
