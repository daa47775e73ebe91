"""Sending a request's output, streamed or whole, in any dialect.

No byte is sent before the tokenizer's verdict, so a refusal is always an HTTP status. After the
first byte, a failure is an event. However a reply ends, its request is released.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenbus.gateway.dispatch.dispatcher import Dispatcher
from tokenbus.gateway.dispatch.samples import Delta
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.inbound.uploads import SHARE
from tokenbus.gateway.outbound import sse
from tokenbus.gateway.outbound.event_ids import Place
from tokenbus.gateway.outbound.events import Events, NumberedEvents, Renderer
from tokenbus.schemas.base import Failure

KEEP_ALIVE_SECONDS = 2.5
"""A stream that was silent for one whole period gets a comment."""
RENDER_APART = 2**14
"""From this many logprobs on, a whole reply is made on a thread, so that other streams go on meanwhile."""

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def failure_response(body: object, failure: Failure) -> Response:
    return JsonResponse(body, failure.status, _HEADERS.get(failure.status))


@asynccontextmanager
async def serving(dispatcher: Dispatcher, state: ReqState, receive: Receive) -> AsyncIterator[None]:
    """Open a request for the length of the block. Every wait on it ends as soon as its client hangs up."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        state.hang_up()

    watcher = asyncio.create_task(watch())
    try:
        await dispatcher.open(state)
        if share := SHARE.get(None):
            share.give_back()
        if state.on_accepted is not None:
            await state.on_accepted()
        yield
    finally:
        watcher.cancel()
        dispatcher.release(state)


async def render_whole(state: ReqState, renderer: Renderer, deltas: list[Delta]) -> object:
    """The request has ended, so nothing else touches its state."""
    if state.logprobs_held + sum(len(sample.prompt_logprobs) for sample in state.samples) < RENDER_APART:
        return renderer.whole(deltas)
    return await asyncio.to_thread(renderer.whole, deltas)


class Reply(Response):
    """Its request is released before the last byte, so that its client finds the metrics up to date."""

    def __init__(self, dispatcher: Dispatcher, state: ReqState, renderer: Renderer) -> None:
        super().__init__()
        self._dispatcher, self._state, self._renderer = dispatcher, state, renderer
        self._location = f"/v1/streams/{renderer.id}"


class WholeReply(Reply):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with serving(self._dispatcher, self._state, receive):
            deltas = await self._state.joined()
        await JsonResponse(await render_whole(self._state, self._renderer, deltas))(scope, receive, send)


class Receipt(Reply):
    """Only the id, as soon as the request is safe on the bus."""

    STATUS = 202

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with serving(self._dispatcher, self._state, receive):
            self._state.announced = True
        response = JsonResponse(self._renderer.receipt(), self.STATUS, {"location": self._location})
        await response(scope, receive, send)


class StreamedReply(Reply):
    def __init__(
        self, dispatcher: Dispatcher, state: ReqState, renderer: Renderer, place: Place | None = None
    ) -> None:
        super().__init__(dispatcher, state, renderer)
        self._place = place
        self._written = False
        self._silent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = self._state
        async with serving(self._dispatcher, state, receive):
            headers = [*sse.HEADERS, (b"location", self._location.encode())] if state.lasts else sse.HEADERS
            state.announced = True
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            last = await self._send_events(self._events(), send)
        await send({"type": "http.response.body", "body": last})

    def _events(self) -> Events:
        state, record = self._state, self._state.record
        if record is None or not state.lasts:
            return Events(state, self._renderer)
        place = self._place or Place(record.first_position, 0, 0, [None] * len(state.samples))
        return NumberedEvents(state, self._renderer, record.secret, place)

    async def _send_events(self, events: Events, send: Send) -> bytes:
        """Write all that is queued at once, each time. Returns the last write, unsent."""
        state = self._state
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
        try:
            while state.attended and not state.ended:
                body = events.take()
                if state.parked:
                    self._dispatcher.feeds.join(state)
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
        return events.last() if state.attended else b""

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
        self._silent, self._written = not self._written, False
        if self._silent:
            self._state.wake()


def reply_to(dispatcher: Dispatcher, state: ReqState, renderer: Renderer, *, stream: bool) -> Reply:
    kind = StreamedReply if stream else Receipt if state.lifetime == "background" else WholeReply
    return kind(dispatcher, state, renderer)
