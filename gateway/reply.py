"""Sending a request's output, streamed or whole, in any dialect.

No byte is sent before the tokenizer's verdict, so a refusal is always an HTTP status. After the
first byte, a failure is an event. However a reply ends, its request is closed.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenbus.gateway import sse
from tokenbus.gateway.dispatcher import Dispatcher
from tokenbus.gateway.state import Delta, ReqState
from tokenbus.schemas.base import Failure
from tokenbus.schemas.requests import PromptInfo

KEEP_ALIVE_SECONDS = 2.5
"""A stream that was silent for one whole period gets a comment."""

HUNG_UP = Failure(message="The client closed the connection.", status=499)


class Renderer(Protocol):
    """A dialect's view of one request's output."""

    def events(self, deltas: list[Delta]) -> bytes: ...

    def last_events(self, failure: Failure | None) -> bytes: ...

    def whole(self, deltas: list[Delta]) -> object: ...


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


@asynccontextmanager
async def serving(
    dispatcher: Dispatcher, state: ReqState, receive: Receive
) -> AsyncIterator[list[PromptInfo]]:
    """Submit a request and wait for its verdict. It fails as soon as its client hangs up."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        state.fail(HUNG_UP)

    watcher = asyncio.create_task(watch())
    try:
        dispatcher.submit(state)
        yield await state.accepted()
    finally:
        watcher.cancel()
        dispatcher.close(state)


class Reply(Response):
    def __init__(self, dispatcher: Dispatcher, state: ReqState, renderer: Renderer, *, stream: bool) -> None:
        super().__init__()
        self._dispatcher, self._state, self._renderer, self._stream = dispatcher, state, renderer, stream
        self._written = False
        self._silent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The request is closed before its last byte, so a client that has it finds the metrics up to date.
        if self._stream:
            async with serving(self._dispatcher, self._state, receive):
                await send({"type": "http.response.start", "status": 200, "headers": sse.HEADERS})
                last = await self._send_events(send)
            await send({"type": "http.response.body", "body": last})
        else:
            async with serving(self._dispatcher, self._state, receive):
                deltas = await self._state.joined()
            await JsonResponse(self._renderer.whole(deltas))(scope, receive, send)

    async def _send_events(self, send: Send) -> bytes:
        """Write all that is queued at once, each time. Returns the last write, unsent."""
        state, render = self._state, self._renderer.events
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
        try:
            while state.unfinished and state.failure is None:
                if deltas := state.take():
                    body = render(deltas)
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
        return render(state.take()) + self._renderer.last_events(state.failure)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
        self._silent, self._written = not self._written, False
        if self._silent:
            self._state.wake()
