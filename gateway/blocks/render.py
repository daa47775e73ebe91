"""A sample's blocks as named, counted events.

The events are a function of the text log. So an event's number is all that resuming needs: any
gateway renders the response again from its start, and leaves out what the client has.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from starlette.requests import Request

from tokenbus.gateway.blocks.split import Block, Piece, Splitter
from tokenbus.gateway.dispatch.dispatcher import Dispatcher
from tokenbus.gateway.dispatch.samples import Delta, Mark, Sample
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.outbound import sse
from tokenbus.gateway.outbound.events import Events
from tokenbus.gateway.outbound.reply import Receipt, Reply, StreamedReply, WholeReply
from tokenbus.schemas.base import Failure

Json = dict[str, Any]


class BlockRenderer(ABC):
    ID_PREFIX: ClassVar[str]
    OPENS_AT_ONCE: ClassVar[bool] = False
    """Its first events do not wait for output."""
    NUMBER_FIELD: ClassVar[str | None] = None
    DONE: ClassVar[bytes] = b""

    def __init__(self, state: ReqState, *, return_token_ids: bool) -> None:
        assert state.record is not None
        self.id = self.ID_PREFIX + state.request.rid
        self.state = state
        self.after = -1
        """The number of the last event that its client has."""
        self._record, self._sample = state.record, state.samples[0]
        self._splitter = Splitter()
        self._token_ids: list[int] | None = [] if return_token_ids else None
        self._open: Block | None = None
        self._number = -1

    def opening(self, first: Sample) -> list[bytes]:
        return [self._framed(self._beginning())]

    def ahead(self, delta: Delta) -> list[tuple[bytes, Mark]]:
        return []

    def event(self, delta: Delta) -> bytes:
        events: list[Json] = []
        for piece in self._read(delta):
            if self._open is None or piece.block.index > self._open.index:
                events += self._closing()
                self._open = piece.block
                events += self._block_opened(piece.block)
            if piece.text and (event := self._block_grew(piece)):
                events.append(event)
        return self._framed(events)

    def summary(self, failure: Failure | None) -> bytes:
        return self._framed(self._ending(failure))

    def whole(self, deltas: list[Delta]) -> Json:
        for delta in deltas:
            list(self._read(delta))
        return self._whole()

    @abstractmethod
    def receipt(self) -> Json: ...

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _beginning(self) -> list[Json]: ...

    @abstractmethod
    def _block_opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _block_grew(self, piece: Piece) -> Json | None: ...

    @abstractmethod
    def _block_closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _ending(self, failure: Failure | None) -> list[Json]:
        """The last block is still open."""

    def _closing(self) -> list[Json]:
        return [] if self._open is None else self._block_closed(self._open)

    def _ids(self) -> Json:
        if self._token_ids is None:
            return {}
        prompt_ids = self.state.prompt_of(self._sample).token_ids
        return {"prompt_token_ids": prompt_ids, "token_ids": self._token_ids}

    def _read(self, delta: Delta) -> Iterable[Piece]:
        if self._token_ids is not None:
            self._token_ids += delta.token_ids
        return self._splitter.pieces(delta)

    def _framed(self, events: list[Json]) -> bytes:
        frames = []
        for event in events:
            self._number += 1
            if self._number > self.after:
                if self.NUMBER_FIELD:
                    event[self.NUMBER_FIELD] = self._number
                if self.state.lasts:
                    frames.append(b"id: %d\n" % self._number)
                frames.append(b"event: %b\n%b" % (event["type"].encode(), sse.event(event)))
        return b"".join(frames)


class _EagerEvents(Events):
    def take(self) -> bytes:
        opening = [] if self._began else self._renderer.opening(self._state.samples[0])
        self._began = True
        return b"".join([*opening, super().take()])


class _CountedReply(StreamedReply):
    def __init__(self, dispatcher: Dispatcher, renderer: BlockRenderer) -> None:
        super().__init__(dispatcher, renderer.state, renderer)
        self._kind = _EagerEvents if renderer.OPENS_AT_ONCE else Events

    def _events(self) -> Events:
        return self._kind(self._state, self._renderer)


class _Receipt(Receipt):
    STATUS = 200


def reply_with(dispatcher: Dispatcher, renderer: BlockRenderer, *, stream: bool) -> Reply:
    state = renderer.state
    if stream:
        return _CountedReply(dispatcher, renderer)
    kind = _Receipt if state.lifetime == "background" and not state.reads_back else WholeReply
    return kind(dispatcher, state, renderer)


def last_event(http: Request) -> int:
    """The number of the last event that a client has, or -1."""
    name, given = "Last-Event-ID", http.headers.get("last-event-id")
    if not given:
        name, given = "starting_after", http.query_params.get("starting_after", "-1")
    if given != "-1" and not (given.isascii() and given.isdigit() and len(given) < 20):
        raise invalid(name, "expected the number of an event")
    return int(given)
