"""Cuts the images of one request into tiles, within bounds on the work and on the result."""

import hashlib
from typing import NamedTuple

from tokenbus.schemas.images import ImageFile, Vision
from tokenbus.stages.images.decode import BadImage, as_shown, open_image
from tokenbus.stages.images.families import tiler_of

LARGEST_IMAGES = 4
"""A request may have as many pixels as this many images at the limit. Others wait while it is decoded."""
MAX_TILE_BYTES = 256 * 2**20
"""Over all of a request's jobs: a quarter of the Object Store."""


class Pieces(NamedTuple):
    tiles: list[tuple[str, bytes]]
    """Each one's digest and pixels."""
    text: str


class Cutter:
    def __init__(self, vision: Vision, max_pixels: int) -> None:
        self._tiler = tiler_of(vision)
        self._max_pixels = max_pixels
        self._done: dict[tuple[bytes, bool], Pieces] = {}
        self._pixels = self._bytes = 0

    def cut(self, file: ImageFile) -> Pieces:
        """Raises BadImage."""
        key = file.data, file.low_detail
        if key not in self._done:
            self._done[key] = self._cut(file)
        self._bytes += len(self._done[key].tiles) * self._tiler.vision.tile_bytes
        if self._bytes > MAX_TILE_BYTES:
            raise BadImage(f"brings the request's tiles to over {MAX_TILE_BYTES // 2**20} MiB")
        return self._done[key]

    def _cut(self, file: ImageFile) -> Pieces:
        image = open_image(file.data, self._max_pixels)
        self._pixels += image.width * image.height
        if self._pixels > (most := LARGEST_IMAGES * self._max_pixels):
            raise BadImage(f"brings the request's images to over {most:,} pixels")
        tiles, text = self._tiler.cut(as_shown(image, self._max_pixels), low_detail=file.low_detail)
        pixels = [tile.tobytes() for tile in tiles]
        return Pieces([(hashlib.sha256(one).hexdigest(), one) for one in pixels], text)
