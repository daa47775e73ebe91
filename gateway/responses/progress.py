"""Whether a response has ended, by the text log. Its record may not say, since its gateway may be dead.

Clients poll, so each look goes on from where the last one stopped.
"""

import asyncio
import time
from collections import OrderedDict

from tokenbus.gateway.dispatch.samples import Mark
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.infra.bus import TEXT
from tokenbus.infra.bus.reads import last_position
from tokenbus.schemas.records import RequestRecord

MAX_REMEMBERED = 16384
LOOK_SECONDS = 2.0
"""After which a look that has not reached the log's end gives its answer so far."""
TICK = 0.01


class Progress:
    def __init__(self) -> None:
        self._seen: OrderedDict[str, tuple[int, list[Mark]]] = OrderedDict()

    async def has_ended(self, pipeline: Pipeline, record: RequestRecord, *, due: bool) -> bool:
        """If its end is `due`, since it was aborted, that is waited for."""
        if record.outcome is not None and record.outcome.last_position is not None:
            return True
        own = pipeline.dispatcher.state_of(record.rid)
        if own is not None and not own.parked and not due:
            return own.last_position is not None
        state = await pipeline.read_back(record)
        state.detach()
        if (seen := self._seen.pop(record.rid, None)) is not None:
            state.carry_on(*seen)
        edge = None if due else await last_position(pipeline.bus, TEXT, record.route)
        reached = await _read_up_to(edge, pipeline, state)
        if not state.ended:
            self._seen[record.rid] = reached + 1, [sample.mark() for sample in state.samples]
            if len(self._seen) > MAX_REMEMBERED:
                self._seen.popitem(last=False)
        return state.ended


async def _read_up_to(edge: int | None, pipeline: Pipeline, state: ReqState) -> int:
    """Returns how far it came."""
    dispatcher, deadline = pipeline.dispatcher, time.monotonic() + LOOK_SECONDS
    try:
        await dispatcher.open(state)
        while True:
            reached = dispatcher.feeds.reached(state)
            if state.ended or (edge is not None and reached >= edge) or time.monotonic() > deadline:
                return reached
            await asyncio.sleep(TICK)
    finally:
        dispatcher.release(state)
