"""Sorts output tokens into reasoning and answer, by the rule of `schemas.thinking`.

Every token comes out once, in order. One that may be part of a marker waits until that is known, and
one that is comes out as BLANK. A block's markers belong to it, but a tool opener belongs to the answer.
"""

from collections.abc import Sequence
from typing import Self

import msgspec

from tokenbus.schemas.control import OutputSpec
from tokenbus.schemas.model import Markers
from tokenbus.schemas.outputs import ReasoningEnd
from tokenbus.schemas.params import INT32_MAX, ThinkingParams
from tokenbus.schemas.thinking import Marker, ThinkingScan
from tokenbus.stages.text.lexicon import Lexicon

BLANK = -1
"""Stands for a token whose text is left out."""

Sorted = Sequence[tuple[int, bool]]
"""Tokens, each with whether it belongs to a thinking block."""


class Split(msgspec.Struct, kw_only=True):
    scan: ThinkingScan
    params: ThinkingParams
    requested_at: int = INT32_MAX
    """Where `end_thinking` took effect."""
    held: list[int] = []
    reasoning_tokens: int = 0
    reasoning_end: ReasoningEnd | None = None
    """How the latest block to close did so."""

    @classmethod
    def after_prompt(cls, markers: Markers, spec: OutputSpec, params: ThinkingParams) -> Self:
        return cls(scan=ThinkingScan.after_context(markers, spec, params), params=params)

    def push(self, lexicon: Lexicon, token: int, shown: int) -> Sorted:
        """Take a token, which will come out as `shown`: itself, or BLANK."""
        scan, markers = self.scan, lexicon.markers
        assert markers is not None
        was_open = scan.opened_at is not None
        if token not in lexicon.marker_ids and not self.held:
            scan.advance(markers, token)
            self.reasoning_tokens += was_open
            return ((shown, was_open),)

        cause = self._cause(markers, lexicon.vocab.pieces, token)
        self.held.append(shown)
        match scan.advance(markers, token):
            case Marker.START:
                before = self._release(False, keep=len(markers.start))
                self._blank(len(markers.start))
                return before + self._release(True)
            case Marker.END:
                self.reasoning_end = cause
                self._blank(len(markers.end))
                return self._release(True)
            case Marker.TOOL:
                if was_open:
                    self.reasoning_end = "tool_call"
                return self._release(was_open, keep=len(markers.tool)) + self._release(False)
            case Marker.REPEATED_START:
                self._blank(len(markers.start))
        return self._release(was_open, keep=self._undecided(markers))

    def finish(self, *, cut: bool) -> Sorted:
        """Release what is held. If the output was `cut`, that is taken for the start of a marker."""
        if cut:
            self._blank(len(self.held))
        return self._release(self.scan.is_open)

    def forces_wording(self, lexicon: Lexicon) -> bool:
        """Whether the next token is forced, and precedes the natural end that the phrase ends with."""
        markers = lexicon.markers
        assert markers is not None
        index = self.scan.forced_index(markers, self._limits(), lexicon.vocab.pieces)
        return index is not None and index < len(markers.force) - len(markers.end)

    def _limits(self) -> ThinkingParams:
        return msgspec.structs.replace(self.params, close_at=min(self.params.close_at, self.requested_at))

    def _cause(self, markers: Markers, pieces: Sequence[bytes], token: int) -> ReasoningEnd:
        """Why the block would close, if `token` came next and closed it."""
        if token != markers.end[-1]:
            return "natural"
        params = self._limits()
        if self.scan.forced_token(markers, params, pieces) != token:
            return "natural"
        return "requested" if self.scan.overdue(params) > self.scan.overdue(self.params) else "budget"

    def _undecided(self, markers: Markers) -> int:
        """How many of the latest tokens could begin a marker that would change where they belong."""
        if self.scan.in_tool_call:
            return 0
        live = (markers.start, markers.end, markers.tool) if self.scan.is_open else (markers.start,)
        ends_with = self.scan.ends_with
        return max((n for marker in live for n in range(len(marker)) if ends_with(marker[:n])), default=0)

    def _blank(self, count: int) -> None:
        # A marker that began in the prompt has fewer tokens here than its length.
        count = min(count, len(self.held))
        self.held[len(self.held) - count :] = [BLANK] * count

    def _release(self, is_reasoning: bool, keep: int = 0) -> list[tuple[int, bool]]:
        count = max(len(self.held) - keep, 0)
        released = [(token, is_reasoning) for token in self.held[:count]]
        del self.held[:count]
        self.reasoning_tokens += count * is_reasoning
        return released
