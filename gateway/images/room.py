"""Holds requests back while the Object Store has no room for their tiles.

A full store discards its oldest object, and that could be a job that is queued, or that another executor
may have to take over. A job's object is deleted when the job is done.
"""

import asyncio
from collections.abc import Callable

from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.schemas.images import Vision
from tokenbus.schemas.requests import GenerateReqInput, images_of

STORE_SHARE = 0.75
"""The rest is for requests and records that are too large for a message."""


class ImageRoom:
    def __init__(self, vision: Vision | None, gateways: Callable[[], int]) -> None:
        self.store_bytes = 0
        self._vision, self._gateways = vision, gateways
        self._held: dict[ReqState, int] = {}
        self._line: dict[ReqState, tuple[int, asyncio.Future[int]]] = {}

    @property
    def waiting(self) -> int:
        return len(self._line)

    async def enter(self, state: ReqState) -> None:
        """In order of arrival. Always `leave` afterwards."""
        if size := self._size(state):
            turn: asyncio.Future[int] = asyncio.get_running_loop().create_future()
            self._line[state] = size, turn
            self._let_in()
            await state.until(turn)

    def leave(self, state: ReqState) -> None:
        if self._held.pop(state, None) or self._line.pop(state, None):
            self._let_in()

    def _let_in(self) -> None:
        share = STORE_SHARE * self.store_bytes / max(self._gateways(), 1)
        while self._line:
            state, (size, turn) = next(iter(self._line.items()))
            if self._held and sum(self._held.values()) + size > share:
                return
            del self._line[state]
            self._held[state] = size
            turn.set_result(size)

    def _size(self, state: ReqState) -> int:
        """At most. Only the tokenizer learns an image's shape."""
        if (vision := self._vision) is None or not isinstance(state.request, GenerateReqInput):
            return 0
        images = (image for prompt in state.request.prompts for image in images_of(prompt))
        return sum(1 if image.low_detail else vision.most_tiles for image in images) * vision.tile_bytes
