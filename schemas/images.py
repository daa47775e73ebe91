"""Images in prompts: a file on its way to the tokenizer, and tiles on their way to an executor."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from tokenbus.schemas.base import Record


class Vision(Record, frozen=True, kw_only=True):
    """How a model takes images: as square tiles, each of which fills a fixed number of positions."""

    family: str
    tile_size: int
    tile_tokens: int
    most_tiles: int
    """The most tiles that one image is cut into."""
    longest_edge: int
    """The length that an image's longer side is scaled to before it is cut."""
    splits: bool
    resample: int
    """A value of Pillow's `Image.Resampling`."""
    placeholder: str
    """The token that stands for an image in a prompt, and then for each position of its tiles."""

    @property
    def tile_bytes(self) -> int:
        return 3 * self.tile_size**2


class ImageFile(Record, frozen=True, kw_only=True):
    param: str
    """The request field to blame when the image is invalid."""
    url: str = ""
    """Set only inside a gateway, which replaces it with `data` and `name`."""
    data: bytes = b""
    name: str = ""
    """How logs refer to the image."""
    low_detail: bool = False
    """Scale the image down to a single tile."""


class Tile(Record, frozen=True, kw_only=True):
    start: int
    end: int
    """The positions of the prompt that take the tile's vectors."""
    digest: str
    """SHA-256 of `pixels`."""
    pixels: bytes = b""
    """8-bit RGB, row by row. The prompts log leaves them out, as they follow from the request's files."""


def tiles_within(tiles: list[Tile], start: int, end: int) -> list[Tile]:
    first = bisect_right(tiles, start, key=attrgetter("end"))
    return tiles[first : bisect_left(tiles, end, first, key=attrgetter("start"))]


def named_texts(messages: Sequence[dict[str, Any]], images: Sequence[ImageFile]) -> Iterator[str]:
    """Each message's content for people to read, with names in place of its images."""
    names = (f"[{image.name}]" for image in images)
    for message in messages:
        if isinstance(content := message.get("content") or "", str):
            yield content
        else:
            yield " ".join(part["text"] if "text" in part else next(names, "[image]") for part in content)
