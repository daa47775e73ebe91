"""A prompt as ids, with what the rest of the stage needs to know of it."""

from dataclasses import dataclass, field

from tokenbus.schemas.images import Tile
from tokenbus.schemas.params import INT32_MAX


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    ids: list[int]
    text: str | None = None
    scan_from: int = 0
    answer_from: int = INT32_MAX
    """Both are as in `ThinkingParams`."""
    placeholders: list[int] | None = None
    """Which of its image placeholders stand for images, counted from 0. None: all."""
    tiles: list[Tile] = field(default_factory=list)
