"""What a dialect renders: a sample as far as it has arrived, what is new for it, and the counts."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenbus.schemas.outputs import Extras, Finish, PositionLogprobs, SampleStats, ToolCallDelta
from tokenbus.schemas.timeline import Stamps

NO_STAMPS = Stamps()

Mark = tuple[int, int, int, int, Literal[0, 1, 2]] | None
"""How much of a sample a client has: tokens, reasoning tokens, cached tokens, memo, and 1 if that
includes its finish or 2 if its abort. None for nothing."""


@dataclass(slots=True)
class Sample:
    """One choice of one prompt, as far as it has arrived."""

    rid: str
    index: int
    """Prompt * n + choice."""
    tokens: int = 0
    reasoning_tokens: int = 0
    prompt_logprobs: list[PositionLogprobs] = field(default_factory=list)
    """Complete before the sample's first delta."""
    stats: SampleStats | None = None
    cached_tokens: int = 0
    memo: int = 0
    """The renderer's."""
    finish: Finish | None = None
    first_token_time: float = 0.0
    last_token_time: float = 0.0
    stamps: Stamps = NO_STAMPS
    pooled: tuple[bytes, list[int]] | None = None
    """Of a group of inputs: their vectors, and their lengths."""

    def mark(self) -> Mark:
        end: Literal[0, 1, 2] = 0
        if self.finish is not None and self.finish.failure is None:  # A failure is read from the log again.
            end = 2 if self.finish.reason == "abort" else 1
        return self.tokens, self.reasoning_tokens, self.cached_tokens, self.memo, end

    def skip_to(self, mark: Mark) -> None:
        if mark is not None:
            self.tokens, self.reasoning_tokens, self.cached_tokens, self.memo, end = mark
            if end:
                self.finish = Finish(reason="abort" if end == 2 else "stop")


class RowExtras(NamedTuple):
    number: int
    """Which of a delta's `texts` came with them."""
    reasoning_tokens: int
    extras: Extras


@dataclass(slots=True)
class Delta:
    """What is new for a sample. It has a token or the finish, so only the first has offset 0."""

    sample: Sample
    position: int
    """In the text log, of the first row that it draws on."""
    offset: int
    token_ids: list[int]
    texts: list[str]
    reasonings: list[str]
    logprobs: list[PositionLogprobs]
    tool_calls: list[ToolCallDelta]
    finish: Finish | None = None
    extras: list[RowExtras] | None = None
    """With `texts` and `reasonings`, which have an entry a row, they undo the merging."""


@dataclass(slots=True, frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
