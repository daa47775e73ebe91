"""A request's output as server-sent events, with an id on each if it can be resumed."""

from typing import ClassVar, Protocol, runtime_checkable

from tokenbus.gateway.dispatch.samples import Delta, Mark, Sample
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.outbound.event_ids import Place, event_id
from tokenbus.schemas.base import Failure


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
        """Empty for none, which only a renderer that is `Recapping` may return."""

    def summary(self, failure: Failure | None) -> bytes:
        """The event that follows all output, if there is one."""

    def whole(self, deltas: list[Delta]) -> object: ...

    def receipt(self) -> object:
        """The reply to a background request that is not streamed."""


@runtime_checkable
class Recapping(Protocol):
    """A renderer that remembers more. To resume, it is shown the output again from the start."""

    def skip_to(self, marks: list[Mark]) -> None:
        """Its client has this much of each sample."""


class Events:
    def __init__(self, state: ReqState, renderer: Renderer) -> None:
        self._state, self._renderer = state, renderer
        self._began = False

    def take(self) -> bytes:
        """All that is new."""
        if not (deltas := self._state.take()):
            return b""
        events = [] if self._began else self._renderer.opening(deltas[0].sample)
        self._began = True
        for delta in deltas:
            for event, _ in self._renderer.ahead(delta):
                events.append(event)
            events.append(self._renderer.event(delta))
        return b"".join(events)

    def last(self) -> bytes:
        return self.take() + self._renderer.summary(self._state.failure) + self._renderer.DONE


class NumberedEvents(Events):
    """Carries on from `place`. An id counts what is in its event and before, not what has arrived."""

    def __init__(self, state: ReqState, renderer: Renderer, secret: bytes, place: Place) -> None:
        super().__init__(state, renderer)
        self._secret = secret
        self._position, self._opened, self._closed, self._marks = place

    def take(self) -> bytes:
        position = self._state.unsent_from()
        if not (deltas := self._state.take()):
            return b""
        assert position is not None
        self._position, events = position, []
        if not self._began:
            self._began = True
            for event in self._renderer.opening(deltas[0].sample)[self._opened :]:
                self._opened += 1
                events.append(self._numbered(event))
        for delta in deltas:
            for event, mark in self._renderer.ahead(delta):
                self._marks[delta.sample.index] = mark
                events.append(self._numbered(event))
            if event := self._renderer.event(delta):
                self._marks[delta.sample.index] = delta.sample.mark()
                events.append(self._numbered(event))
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
        place = Place(self._position, self._opened, self._closed, self._marks)
        return b"id: %b\n%b" % (event_id(self._secret, place), event)
