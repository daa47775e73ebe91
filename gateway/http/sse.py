"""Server-sent events: their framing, and a request's output as events, with ids if it can be resumed."""

from typing import ClassVar, Protocol, runtime_checkable

import msgspec

from tokenbus.gateway.dispatch.resume import ResumePoint, event_id
from tokenbus.gateway.dispatch.state import Delta, Mark, ReqState, Sample
from tokenbus.schemas.base import Failure

KEEP_ALIVE = b": keep-alive\n\n"
HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_encode = msgspec.json.Encoder().encode
# JSON allows these raw, but clients that use `str.splitlines` would cut the event at them.
_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


def event(value: object) -> bytes:
    """One `data:` line."""
    data = _encode(value)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return b"data: %b\n\n" % data


class Renderer(Protocol):
    """A dialect's view of one request's output. All that it remembers between events is in `Sample.memo`."""

    DONE: ClassVar[bytes]
    """A stream's last event."""

    @property
    def id(self) -> str: ...

    def opening(self, first: Sample) -> list[bytes]:
        """The events that precede the first output, which is `first`'s."""

    def ahead(self, delta: Delta) -> list[tuple[bytes, Mark]]:
        """Events that go before the delta's own, each with how much of the sample its client then has."""

    def event(self, delta: Delta) -> bytes:
        """The delta's event. Only a `StatefulRenderer` may return an empty one."""

    def summary(self, failure: Failure | None) -> bytes:
        """The event that follows all output, if there is one."""

    def whole(self, deltas: list[Delta]) -> object: ...

    def receipt(self) -> object:
        """The reply to a background request that is not streamed."""


@runtime_checkable
class StatefulRenderer(Protocol):
    """A renderer that keeps more than `Sample.memo`. To resume, it is shown the output again from the
    start.
    """

    def skip_to(self, marks: list[Mark]) -> None:
        """`marks` say how much of each sample the client has."""


class Events:
    def __init__(self, state: ReqState, renderer: Renderer) -> None:
        self._state, self._renderer = state, renderer
        self._began = False

    def take(self) -> bytes:
        """The events for all the output that is new."""
        if not (deltas := self._state.take()):
            return b""
        events = [] if self._began else self._renderer.opening(deltas[0].sample)
        self._began = True
        for delta in deltas:
            for early, _ in self._renderer.ahead(delta):
                events.append(early)
            events.append(self._renderer.event(delta))
        return b"".join(events)

    def last(self) -> bytes:
        return self.take() + self._renderer.summary(self._state.failure) + self._renderer.DONE


class NumberedEvents(Events):
    """Events with ids, from `point` on. An id counts what has been sent up to its event, not what has
    arrived.
    """

    def __init__(self, state: ReqState, renderer: Renderer, secret: bytes, point: ResumePoint) -> None:
        super().__init__(state, renderer)
        self._secret = secret
        self._position, self._opened, self._closed, self._marks = point

    def take(self) -> bytes:
        position = self._state.unsent_from()
        if not (deltas := self._state.take()):
            return b""
        assert position is not None
        self._position, events = position, []
        if not self._began:
            self._began = True
            for opening in self._renderer.opening(deltas[0].sample)[self._opened :]:
                self._opened += 1
                events.append(self._numbered(opening))
        for delta in deltas:
            for early, mark in self._renderer.ahead(delta):
                self._marks[delta.sample.index] = mark
                events.append(self._numbered(early))
            if own := self._renderer.event(delta):
                self._marks[delta.sample.index] = delta.sample.mark()
                events.append(self._numbered(own))
        return b"".join(events)

    def last(self) -> bytes:
        events = self.take()
        if summary := self._renderer.summary(self._state.failure):
            self._closed = 1
            events += self._numbered(summary)
        return events + self.done()

    def done(self) -> bytes:
        """The last event, unless it has been sent."""
        if self._closed == 2:
            return b""
        self._closed = 2
        return self._numbered(self._renderer.DONE)

    def _numbered(self, event: bytes) -> bytes:
        point = ResumePoint(self._position, self._opened, self._closed, self._marks)
        return b"id: %b\n%b" % (event_id(self._secret, point), event)
