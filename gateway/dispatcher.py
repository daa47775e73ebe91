"""The gateway's end of the bus: it sends requests, and hands each reply row to its open request.

A request is in the table from `submit` to `close`, and whatever is unfinished then is aborted.
"""

import asyncio
import time
from functools import partial

from tokenbus.gateway.errors import refusal
from tokenbus.gateway.metrics import RequestMetrics
from tokenbus.gateway.state import ReqState, Sample
from tokenbus.infra.bus import Bus, Cursor
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import AbortReq, EndThinkingReq
from tokenbus.schemas.outputs import BatchStrOutput
from tokenbus.schemas.requests import TokenizerVerdict

_NOT_STORED = Failure(message="The message bus did not take the request. Try again.", status=503)


class Dispatcher:
    def __init__(self, bus: Bus, route: str, metrics: RequestMetrics) -> None:
        self.route = route
        self._bus, self._metrics = bus, metrics
        self._requests: dict[str, ReqState] = {}
        self._samples: dict[str, tuple[ReqState, Sample]] = {}

    def tables(self) -> dict[str, int]:
        return {"requests": len(self._requests), "samples": len(self._samples)}

    def submit(self, state: ReqState) -> None:
        if self._bus.outbox.full:
            raise refusal("The message bus is not keeping up. Try again.", status=503)
        self._requests[state.request.rid] = state
        self._samples |= {sample.rid: (state, sample) for sample in state.samples}
        for stored in self._bus.post(state.request):
            stored.add_done_callback(partial(_fail_unless_stored, state))

    def close(self, state: ReqState) -> None:
        if self._requests.pop(state.request.rid, None) is None:
            return
        for sample in state.samples:
            del self._samples[sample.rid]
        if state.verdict is not None and state.verdict.failure is not None:
            return  # No job was made.
        if rids := state.unfinished_rids():
            self._bus.post(AbortReq(rid=state.request.rid, route=self.route, rids=rids))
        self._metrics.on_close(state)

    async def end_thinking(self, request_id: str) -> bool:
        """False if no such request is open."""
        state = self._requests.get(request_id)
        if state is None:
            return False
        await self._bus.send(EndThinkingReq(rid=request_id, route=self.route, rids=state.unfinished_rids()))
        return True

    async def read(self, replies: Cursor) -> None:
        """Deliver this route's replies, for as long as the bus is open."""
        async for _, message in replies:
            if isinstance(message, BatchStrOutput):
                self._deliver(message)
            elif isinstance(message, TokenizerVerdict) and (state := self._requests.get(message.rid)):
                state.on_verdict(message)

    def _deliver(self, batch: BatchStrOutput) -> None:
        now, find, on_tokens = time.monotonic(), self._samples.get, self._metrics.on_tokens
        for rid, offset, token_ids, text, reasoning, reasoning_tokens, extras in zip(
            batch.rids,
            batch.offsets,
            batch.token_ids,
            batch.texts,
            batch.reasonings,
            batch.reasoning_tokens,
            batch.extras,
            strict=True,
        ):
            if (found := find(rid)) is not None:
                state, sample = found
                if state.on_row(sample, offset, token_ids, text, reasoning, reasoning_tokens, extras):
                    on_tokens(state, sample, now)


def _fail_unless_stored(state: ReqState, stored: asyncio.Future[int]) -> None:
    if stored.cancelled() or stored.exception() is not None:
        state.fail(_NOT_STORED)
