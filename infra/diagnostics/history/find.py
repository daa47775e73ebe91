"""Finds requests by what a person knows of them, among all models. Raises BusError if the broker is away."""

import asyncio
import re
from collections.abc import Iterable
from typing import NamedTuple

from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.bus.reads import keyed, message_at, stream_info
from tokenbus.infra.bus.streams import LABELS, RECORDS
from tokenbus.schemas.ids import REQUEST_ID, REQUEST_ID_LENGTH, label_key
from tokenbus.schemas.records import LabelRecord, RequestRecord

MAX_LABELLED = 1000
"""Of the requests that share a label, a model's oldest this many are found."""
AT_ONCE = 32
WHY_NOT_FOUND = (
    "It may have expired or been purged, or still wait for a tokenizer. One that the gateway refused by "
    "itself, as for a wrong key or field or for overload, is only in the request log (--request-log)."
)

_ID = re.compile(rf"(?:\w+[-_])?({REQUEST_ID})(?:[0-9a-f]{{4}}|_\d+)?")
"""A dialect's prefix, the id on the bus, and the number of a sample."""


class Found(NamedTuple):
    bus: Bus
    record: RequestRecord
    """The record still has its secret, which nobody may be shown."""


async def find(buses: Iterable[Bus], name: str) -> list[Found]:
    """The request with this id, or else those to which callers gave this name, oldest first.

    A request has no record until the tokenizer has answered it.
    """
    buses = list(buses)
    if parts := _ID.fullmatch(name):
        for bus in buses:
            if (record := await find_record(bus, parts[1])) is not None:
                return [Found(bus, record)]
    found = [
        Found(bus, record)
        for bus in buses
        for request_id in await _labelled(bus, name)
        if (record := await find_record(bus, request_id)) is not None
    ]
    return sorted(found, key=lambda one: one.record.received_time)


async def recent(buses: Iterable[Bus], count: int) -> list[Found]:
    """The requests that began or ended last, the newest first."""
    found = [Found(bus, record) for bus in buses for record in await _latest_records(bus, count)]
    return sorted(found, key=lambda one: one.record.received_time, reverse=True)[:count]


async def _labelled(bus: Bus, name: str) -> list[str]:
    ids: dict[str, None] = {}
    async for _, label in keyed(bus, LABELS, label_key(name)):
        if isinstance(label, LabelRecord) and len(label.rid) == REQUEST_ID_LENGTH and _ID.match(label.rid):
            ids[label.rid] = None
        if len(ids) == MAX_LABELLED:
            break
    return list(ids)


async def _latest_records(bus: Bus, count: int) -> list[RequestRecord]:
    state = (await stream_info(bus, RECORDS)).state
    # A request has two records, and seldom more.
    positions = range(state.last_seq, max(state.first_seq - 1, state.last_seq - 4 * count, 0), -1)
    records: dict[str, RequestRecord] = {}
    for start in range(0, len(positions), AT_ONCE):
        reads = (message_at(bus, RECORDS, position) for position in positions[start : start + AT_ONCE])
        for record in await asyncio.gather(*reads):
            if isinstance(record, RequestRecord):
                records.setdefault(record.rid, record)
        if len(records) >= count:
            break
    return list(records.values())
