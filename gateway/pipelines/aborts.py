"""Aborting other gateways' requests as well as this one's: by a name, or all of them."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from tokenbus.gateway.dispatch.tombstones import LIFE
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.pipelines.steering import Tally
from tokenbus.infra.bus.reads import fail_fast, find_labelled, find_record
from tokenbus.infra.bus.unfinished import aborts_of_all
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.ids import label_key, new_request_id
from tokenbus.schemas.orders import CheckReqInput, Tombstone
from tokenbus.schemas.records import LabelRecord

AT_ONCE = 32
"""Far fewer than would fill the outbox, and so turn new requests away."""


async def abort(pipeline: Pipeline, aborts: Sequence[AbortReq]) -> Tally:
    """Log them, and wait until no executor holds their samples."""
    bus = pipeline.bus
    for start in range(0, len(aborts), AT_ONCE):
        some = aborts[start : start + AT_ONCE]
        await asyncio.gather(*(fail_fast(bus, partial(bus.send, one)) for one in some))
    rids = [rid for one in aborts for rid in one.rids]
    return await pipeline.steering.give(CheckReqInput(rid=new_request_id(), route=pipeline.route, rids=rids))


async def abort_all(pipeline: Pipeline) -> Tally:
    return await abort(pipeline, await aborts_of_all(pipeline.bus))


async def abort_labelled(pipelines: Sequence[Pipeline], label: str) -> list[Tally]:
    """All unfinished requests with this label. If none has ever had it, the first to come soon."""
    found = await asyncio.gather(*(find_labelled(pipeline.bus, label) for pipeline in pipelines))
    if not any(found):
        tombstone = Tombstone(key=label_key(label), expires=time.time() + LIFE)
        for pipeline in pipelines:
            await fail_fast(pipeline.bus, partial(pipeline.bus.send, tombstone))
            pipeline.dispatcher.tombstones.hear(tombstone)
    tallies = []
    for pipeline, labels in zip(pipelines, found, strict=True):
        if aborts := await _unfinished(pipeline, labels):
            tallies.append(await abort(pipeline, aborts))
    return tallies


async def _unfinished(pipeline: Pipeline, labels: list[LabelRecord]) -> list[AbortReq]:
    async def has_ended(label: LabelRecord) -> bool:
        record = pipeline.dispatcher.record_of(label.rid) or await find_record(pipeline.bus, label.rid)
        return record is not None and record.outcome is not None  # it has no record before its verdict

    ended: list[bool] = []
    for start in range(0, len(labels), AT_ONCE):
        ended += await asyncio.gather(*map(has_ended, labels[start : start + AT_ONCE]))
    return [label.abort() for label, over in zip(labels, ended, strict=True) if not over]
