"""What the Responses and Messages APIs share: a reply as blocks of reasoning, text and tool calls.

Blocks are divided by the rows of the text log, however those were merged on the way, so a response's events
are a function of that log. An event's number is therefore all that resuming needs: any gateway renders the
response again from its start, and leaves out what the client has.
"""

from abc import ABC, abstractmethod
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from starlette.requests import Request

from tokenbus.gateway.api.common.reply import Receipt, Reply, StreamedReply, WholeReply
from tokenbus.gateway.api.common.submit import OpenRequest, follow
from tokenbus.gateway.dispatch.state import Delta, Mark, ReqState, Sample
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.http import sse
from tokenbus.gateway.http.json_body import Json
from tokenbus.gateway.http.sse import Events
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import PositionLogprobs, ToolCallDelta

Kind = Literal["reasoning", "text", "call"]

_REASONING_PREFIX = "tokenbus1."


@dataclass(slots=True)
class ContentBlock:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    logprobs: list[PositionLogprobs] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


class Piece(NamedTuple):
    """What one row adds to one block. Only a call's first piece can be empty."""

    block: ContentBlock
    text: str
    logprobs: list[PositionLogprobs]


class Splitter:
    def __init__(self) -> None:
        self.blocks: list[ContentBlock] = []
        self._calls: dict[int, ContentBlock] = {}
        self._waiting_logprobs: list[PositionLogprobs] = []
        """The logprobs of tokens whose text is still held back."""
        self._reasoning_tokens = 0

    def pieces(self, delta: Delta) -> Iterator[Piece]:
        """A row does not order its parts, so they are taken in the order in which models write them."""
        sparse = {row.number: row for row in delta.extras or ()}
        for number, (reasoning, text) in enumerate(zip(delta.reasonings, delta.texts, strict=True)):
            calls: list[ToolCallDelta] = []
            if (row := sparse.get(number)) is not None:
                calls = row.extras.tool_calls
                self._waiting_logprobs += row.extras.logprobs
                del self._waiting_logprobs[: row.reasoning_tokens - self._reasoning_tokens]
                self._reasoning_tokens = row.reasoning_tokens
            if reasoning:
                yield _add(self._latest("reasoning"), reasoning, [])
            for part in calls:
                if part.name is None:
                    yield _add(self._calls[part.index], part.arguments, [])
            if text:
                logprobs, self._waiting_logprobs = (
                    [one for one in self._waiting_logprobs if not one.skipped],
                    [],
                )
                yield _add(self._latest("text"), text, logprobs)
            for part in calls:
                if part.name is not None:
                    block = self._calls[part.index] = ContentBlock(
                        "call", len(self.blocks), part.id or "", part.name
                    )
                    self.blocks.append(block)
                    yield _add(block, part.arguments, [])
            if calls:
                self._waiting_logprobs.clear()

    def _latest(self, kind: Kind) -> ContentBlock:
        if not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(ContentBlock(kind, len(self.blocks)))
        return self.blocks[-1]


def _add(block: ContentBlock, text: str, logprobs: list[PositionLogprobs]) -> Piece:
    block.parts.append(text)
    block.logprobs += logprobs
    return Piece(block, text, logprobs)


class BlockRenderer(ABC):
    ID_PREFIX: ClassVar[str]
    OPENS_AT_ONCE: ClassVar[bool] = False
    """Whether the first events are sent without waiting for output."""
    NUMBER_FIELD: ClassVar[str | None] = None
    DONE: ClassVar[bytes] = b""

    def __init__(self, state: ReqState, *, return_token_ids: bool) -> None:
        self.id = self.ID_PREFIX + state.rid
        self.state = state
        self.after = -1
        """The number of the last event that the client has."""
        self._record, self._sample = state.record, state.samples[0]
        self._splitter = Splitter()
        self._token_ids: list[int] | None = [] if return_token_ids else None
        self._forced: list[int] = []
        self._open: ContentBlock | None = None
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
    def _block_opened(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def _block_grew(self, piece: Piece) -> Json | None: ...

    @abstractmethod
    def _block_closed(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def _ending(self, failure: Failure | None) -> list[Json]:
        """The events that end the stream. The last block is still open when this is called."""

    def _closing(self) -> list[Json]:
        return [] if self._open is None else self._block_closed(self._open)

    def _extensions(self) -> Json:
        """Our own fields of a reply that has ended."""
        version = {"weight_version": self._sample.weight_version}
        if self._token_ids is None:
            return version
        prompt_ids = self.state.prompt_of(self._sample).token_ids
        return version | {
            "prompt_token_ids": prompt_ids,
            "token_ids": self._token_ids,
            "forced_positions": self._forced,
        }

    def _read(self, delta: Delta) -> Iterable[Piece]:
        if self._token_ids is not None:
            self._token_ids += delta.token_ids
            self._forced += delta.forced
        return self._splitter.pieces(delta)

    def _framed(self, events: list[Json]) -> bytes:
        frames = []
        for event in events:
            self._number += 1
            if self._number > self.after:
                if self.NUMBER_FIELD:
                    event[self.NUMBER_FIELD] = self._number
                if self.state.outlives_client:
                    frames.append(b"id: %d\n" % self._number)
                frames.append(b"event: %b\n%b" % (event["type"].encode(), sse.event(event)))
        return b"".join(frames)


class _EagerEvents(Events):
    def take(self) -> bytes:
        opening = [] if self._began else self._renderer.opening(self._state.samples[0])
        self._began = True
        return b"".join([*opening, super().take()])


class _CountedReply(StreamedReply):
    def __init__(self, opened: OpenRequest, renderer: BlockRenderer) -> None:
        super().__init__(opened, renderer)
        self._kind = _EagerEvents if renderer.OPENS_AT_ONCE else Events

    def _events(self) -> Events:
        return self._kind(self._state, self._renderer)


class _Receipt(Receipt):
    STATUS = 200


def block_reply(opened: OpenRequest, renderer: BlockRenderer, *, stream: bool) -> Reply:
    if stream:
        return _CountedReply(opened, renderer)
    return (_Receipt if opened.state.record.lifetime == "background" else WholeReply)(opened, renderer)


async def resume_blocks(http: Request, pipeline: Pipeline, renderer: BlockRenderer, *, stream: bool) -> Reply:
    renderer.after = _last_event(http)
    async with follow(pipeline, renderer.state, http.receive) as opened:
        return (_CountedReply if stream else WholeReply)(opened, renderer)


def _last_event(http: Request) -> int:
    """The number of the last event that a client has, or -1."""
    name, given = "Last-Event-ID", http.headers.get("last-event-id")
    if not given:
        name, given = "starting_after", http.query_params.get("starting_after", "-1")
    if given != "-1" and not (given.isascii() and given.isdigit() and len(given) < 20):
        raise invalid(name, "expected the number of an event")
    return int(given)


def encode_reasoning(reasoning: str) -> str:
    """For a `signature` or `encrypted_content`, which clients hand back unread for the next turn's prompt.

    It is an encoding, and neither secret nor signed: a client may write any history that it likes.
    """
    return _REASONING_PREFIX + b64encode(reasoning.encode()).decode()


def decode_reasoning(encoded: str | None) -> str:
    """Empty for what another server has written."""
    if encoded is None or not encoded.startswith(_REASONING_PREFIX):
        return ""
    try:
        return b64decode(encoded.removeprefix(_REASONING_PREFIX)).decode()
    except ValueError:
        return ""
