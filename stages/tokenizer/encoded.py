"""A prompt as ids, with what the rest of the stage needs to know of it."""

from dataclasses import dataclass, field

from tokenbus.schemas.images import Tile


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    ids: list[int]
    text: str | None = None
    scan_from: int = 0
    placeholders: list[int] | None = None
    """Which of its image placeholders stand for images, counted from 0. None: all."""
    tiles: list[Tile] = field(default_factory=list)
