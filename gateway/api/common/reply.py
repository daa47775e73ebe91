"""Sending an accepted request's output, streamed or whole, in any dialect.

After a stream's first byte, a failure is an event. However a reply ends, its request is released.
"""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenbus.gateway.api.common.submit import OpenRequest
from tokenbus.gateway.dispatch.resume import ResumePoint
from tokenbus.gateway.dispatch.state import Delta, ReqState
from tokenbus.gateway.http import sse
from tokenbus.gateway.http.json_body import JsonResponse
from tokenbus.gateway.http.sse import Events, NumberedEvents, Renderer

KEEP_ALIVE_SECONDS = 2.5
"""A stream that was silent for one whole period gets a comment."""
THREADED_RENDER_LOGPROBS = 2**14
"""From this many logprobs on, a whole reply is made on a thread, so that other streams go on meanwhile."""


async def render_whole(state: ReqState, renderer: Renderer, deltas: list[Delta]) -> object:
    """A large reply is rendered on a thread. The request has ended, so nothing else touches its state."""
    if (
        state.logprobs_held + sum(len(sample.prompt_logprobs) for sample in state.samples)
        < THREADED_RENDER_LOGPROBS
    ):
        return renderer.whole(deltas)
    return await asyncio.to_thread(renderer.whole, deltas)


class Reply(Response):
    """Releases its request before the last byte, so that the client finds the metrics up to date."""

    def __init__(self, opened: OpenRequest, renderer: Renderer) -> None:
        super().__init__()
        self._dispatcher, self._state, self._renderer = opened.dispatcher, opened.state, renderer
        self._cleanup = opened.cleanup.pop_all()
        self._location = f"/v1/streams/{renderer.id}"


class WholeReply(Reply):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._cleanup:
            deltas = await self._state.joined()
        await JsonResponse(await render_whole(self._state, self._renderer, deltas))(scope, receive, send)


class Receipt(Reply):
    """A reply with only the id, sent as soon as the request is safe on the bus."""

    STATUS = 202

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._cleanup:
            self._state.announced = True
        response = JsonResponse(self._renderer.receipt(), self.STATUS, {"location": self._location})
        await response(scope, receive, send)


class StreamedReply(Reply):
    def __init__(self, opened: OpenRequest, renderer: Renderer, point: ResumePoint | None = None) -> None:
        super().__init__(opened, renderer)
        self._point = point
        self._written = False
        self._silent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = self._state
        with self._cleanup:
            headers = (
                [*sse.HEADERS, (b"location", self._location.encode())]
                if state.outlives_client
                else sse.HEADERS
            )
            state.announced = True
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            last = await self._send_events(self._events(), send)
        await send({"type": "http.response.body", "body": last})

    def _events(self) -> Events:
        state, record = self._state, self._state.record
        if not state.outlives_client:
            return Events(state, self._renderer)
        point = self._point or ResumePoint(record.first_position, 0, 0, [None] * len(state.samples))
        return NumberedEvents(state, self._renderer, record.secret, point)

    async def _send_events(self, events: Events, send: Send) -> bytes:
        """Each write has all the events that are ready. Returns the last write, unsent."""
        state = self._state
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
        try:
            while state.client_connected and not state.ended:
                body = events.take()
                if state.parked:
                    self._dispatcher.output_reader.join(state)
                if body:
                    self._written = True
                elif self._silent:
                    body = sse.KEEP_ALIVE
                    self._silent = False
                else:
                    await state.changed()
                    continue
                await send({"type": "http.response.body", "body": body, "more_body": True})
        finally:
            self._timer.cancel()
        return events.last() if state.client_connected else b""

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
        self._silent, self._written = not self._written, False
        if self._silent:
            self._state.wake()


def reply_to(opened: OpenRequest, renderer: Renderer, *, stream: bool) -> Reply:
    kind = (
        StreamedReply if stream else Receipt if opened.state.record.lifetime == "background" else WholeReply
    )
    return kind(opened, renderer)
