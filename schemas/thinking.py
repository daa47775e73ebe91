"""The one definition of thinking, on token ids. `kernels.budget` follows it on the device.

A marker occurs wherever its tokens end, if they begin at or after `scan_from`. Where several end
together, the tool opener beats the natural end, which beats the start.

- The start marker opens a block. Inside a block it changes nothing, and is spent like any token.
- The natural end closes a block. Outside one it is ordinary text.
- The tool opener closes a block too. Once the model has written it, no block opens again.
- The tokens between a block's markers are spent, out of one budget for the whole response. Of the
  prompt, only a block left open counts.
- When the budget is spent, or the sequence has reached `close_at`, the phrase is forced. It goes on
  from wherever the block already ends in a part of it. Otherwise it waits, for three tokens at most,
  until a UTF-8 character is complete.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Self

import msgspec

from tokenbus.schemas.control import OutputSpec
from tokenbus.schemas.model import Markers
from tokenbus.schemas.params import ThinkingParams

MAX_CHARACTER_WAIT = 3

Pieces = Sequence[bytes] | Mapping[int, bytes]


class Marker(enum.Enum):
    """What a token completed."""

    START = enum.auto()
    REPEATED_START = enum.auto()
    END = enum.auto()
    TOOL = enum.auto()


class ThinkingScan(msgspec.Struct, kw_only=True):
    """A sample's thinking so far. It is plain data of bounded size, so it can be stored and copied."""

    position: int
    """The length of prompt plus output."""
    opened_at: int | None = None
    """The position of the open block's first token."""
    spent: int = 0
    in_tool_call: bool = False
    tail: tuple[int, ...] = ()
    """The latest tokens that can be part of a marker."""

    @classmethod
    def after_prompt(cls, markers: Markers, tokens: Sequence[int], position: int) -> Self:
        """Scan the end of a prompt: `tokens` are all of it from `position` on, where markers count."""
        scan = cls(position=position)
        for token in tokens:
            if scan.advance(markers, token) in (Marker.END, Marker.TOOL):
                scan.spent, scan.in_tool_call = 0, False
        return scan

    @classmethod
    def after_context(cls, markers: Markers, spec: OutputSpec, params: ThinkingParams) -> Self:
        """`after_prompt`, from as much of the prompt as a claim has."""
        first = min(max(params.scan_from, spec.context_from), spec.prompt_len)
        return cls.after_prompt(markers, spec.context[first - spec.context_from :], first)

    @property
    def is_open(self) -> bool:
        return self.opened_at is not None

    def ends_with(self, marker: tuple[int, ...]) -> bool:
        return bool(marker) and self.tail[-len(marker) :] == marker

    def advance(self, markers: Markers, token: int) -> Marker | None:
        self.position += 1
        keep = max(len(markers.start), len(markers.force), len(markers.tool), MAX_CHARACTER_WAIT)
        self.tail = (*self.tail[1 - keep :], token)
        if self.in_tool_call:
            return None
        was_open = self.opened_at is not None
        self.spent += was_open
        if markers.tool and token == markers.tool[-1] and self.ends_with(markers.tool):
            self.opened_at, self.in_tool_call = None, True
            return Marker.TOOL
        if token == markers.end[-1] and self.ends_with(markers.end):
            if not was_open:
                return None
            self.opened_at = None
            self.spent -= len(markers.end)
            return Marker.END
        if token == markers.start[-1] and self.ends_with(markers.start):
            if was_open:
                return Marker.REPEATED_START
            self.opened_at = self.position
            return Marker.START
        return None

    def overdue(self, params: ThinkingParams) -> int:
        """By how many tokens the open block has outlasted its limits. Negative while it may go on."""
        if self.opened_at is None:
            return -1
        return max(self.spent - params.budget, self.position - params.close_at)

    def forced_token(self, markers: Markers, params: ThinkingParams, pieces: Pieces) -> int | None:
        """The token that must come next, if any. `pieces` has each token's bytes."""
        index = self.forced_index(markers, params, pieces)
        return None if index is None else markers.force[index]

    def forced_index(self, markers: Markers, params: ThinkingParams, pieces: Pieces) -> int | None:
        """Where that token is in the phrase."""
        overdue = self.overdue(params)
        if self.opened_at is None or overdue < 0:
            return None
        inside = self.position - self.opened_at
        for written in range(min(inside, len(markers.force) - 1), 0, -1):
            if self.ends_with(markers.force[:written]):
                return written
        latest = self.tail[len(self.tail) - min(inside, MAX_CHARACTER_WAIT) :]
        if overdue < MAX_CHARACTER_WAIT and bytes_missing(b"".join(pieces[token] for token in latest)):
            return None
        return 0


def bytes_missing(text: bytes) -> int:
    """How many more bytes the last UTF-8 character of `text` needs."""
    for following, byte in enumerate(reversed(text[-3:])):
        if byte & 0xC0 != 0x80:
            needs = 3 if byte >= 0xF0 else 2 if byte >= 0xE0 else 1 if byte >= 0xC0 else 0
            return max(needs - following, 0)
    return 0
