"""Divides a sample's output into blocks. No I/O.

It works by the rows of the text log, however they were merged on the way, so every reader of a
response gets the same pieces.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenbus.gateway.dispatch.samples import Delta
from tokenbus.schemas.outputs import PositionLogprobs, ToolCallDelta

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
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
    """What one row adds to one block. Only the first of a call can be empty."""

    block: Block
    text: str
    logprobs: list[PositionLogprobs]


class Splitter:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._calls: dict[int, Block] = {}
        self._unplaced: list[PositionLogprobs] = []
        """Of tokens whose text is held back."""
        self._reasoning_tokens = 0

    def pieces(self, delta: Delta) -> Iterator[Piece]:
        """A row does not order its parts, so they are taken in the order in which models write them."""
        sparse = {row.number: row for row in delta.extras or ()}
        for number, (reasoning, text) in enumerate(zip(delta.reasonings, delta.texts, strict=True)):
            calls: list[ToolCallDelta] = []
            if (row := sparse.get(number)) is not None:
                calls = row.extras.tool_calls
                self._unplaced += row.extras.logprobs
                del self._unplaced[: row.reasoning_tokens - self._reasoning_tokens]
                self._reasoning_tokens = row.reasoning_tokens
            if reasoning:
                yield _add(self._latest("reasoning"), reasoning, [])
            for part in calls:
                if part.name is None:
                    yield _add(self._calls[part.index], part.arguments, [])
            if text:
                logprobs, self._unplaced = [one for one in self._unplaced if not one.skipped], []
                yield _add(self._latest("text"), text, logprobs)
            for part in calls:
                if part.name is not None:
                    block = self._calls[part.index] = Block(
                        "call", len(self.blocks), part.id or "", part.name
                    )
                    self.blocks.append(block)
                    yield _add(block, part.arguments, [])
            if calls:
                self._unplaced.clear()

    def _latest(self, kind: Kind) -> Block:
        if not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind, len(self.blocks)))
        return self.blocks[-1]


def _add(block: Block, text: str, logprobs: list[PositionLogprobs]) -> Piece:
    block.parts.append(text)
    block.logprobs += logprobs
    return Piece(block, text, logprobs)
