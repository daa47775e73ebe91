"""Whether a response has ended, for clients that poll."""

import asyncio
import time
from collections import OrderedDict

from starlette.requests import Request

from tokenbus.gateway.api.common.submit import follow, read_back
from tokenbus.gateway.dispatch.state import Mark, ReqState
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.infra.bus import TEXT
from tokenbus.infra.bus.reads import last_position
from tokenbus.schemas.records import RequestRecord

MAX_REMEMBERED = 16384
LOOK_SECONDS = 2.0
"""After this long, a look that has not reached the log's end gives its answer so far."""
POLL_INTERVAL = 0.01


class Progress:
    """It goes by the text log. The record may not say, since its gateway may be dead.

    Clients poll, so each look goes on from where the last one stopped.
    """

    def __init__(self) -> None:
        self._seen: OrderedDict[str, tuple[int, list[Mark]]] = OrderedDict()

    async def has_ended(self, http: Request, pipeline: Pipeline, record: RequestRecord, *, due: bool) -> bool:
        """If the response's end is `due`, because it was aborted, this waits for the end."""
        if record.outcome is not None and record.outcome.last_position is not None:
            return True
        own = pipeline.dispatcher.state_of(record.rid)
        if own is not None and not own.parked and not due:
            return own.last_position is not None
        state = await read_back(pipeline, record)
        state.detach()
        if (seen := self._seen.pop(record.rid, None)) is not None:
            state.resume_at(*seen)
        edge = None if due else await last_position(pipeline.bus, TEXT, record.route)
        reached = await _read_up_to(edge, http, pipeline, state)
        if not state.ended:
            self._seen[record.rid] = reached + 1, [sample.mark() for sample in state.samples]
            if len(self._seen) > MAX_REMEMBERED:
                self._seen.popitem(last=False)
        return state.ended


async def _read_up_to(edge: int | None, http: Request, pipeline: Pipeline, state: ReqState) -> int:
    """Returns the position in the text log that was reached."""
    deadline = time.monotonic() + LOOK_SECONDS
    async with follow(pipeline, state, http.receive):
        while True:
            reached = pipeline.dispatcher.output_reader.reached(state)
            if state.ended or (edge is not None and reached >= edge) or time.monotonic() > deadline:
                return reached
            await asyncio.sleep(POLL_INTERVAL)
