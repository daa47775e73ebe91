"""Decodes the images of one request, which anyone may have sent, and cuts them into tiles.

The work and the result are bounded. A file's parts are walked before Pillow sees them, since otherwise a
small file could hold a tokenizer, and every request behind it, for minutes.
"""

import hashlib
import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tokenbus.schemas.images import ImageFile, Vision
from tokenbus.stages.multimodal.registry import TILERS

LARGEST_IMAGES = 4
"""A request may have as many pixels as this many images at the limit. Others wait while they are decoded."""
MAX_TILE_BYTES = 256 * 2**20
"""The limit over all of a request's jobs: a quarter of the Object Store."""
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
"""Pillow has dozens more, some of which run other programs."""
MAX_SIDE = 65535
"""Resizing takes memory by the length of a side, however thin the image."""
MAX_JPEG_SCANS = 64
"""Each scan is a pass over all the pixels, and may take a few bytes. A progressive photo has about ten."""
MAX_JPEG_SEGMENTS = 2048

_PNG = b"\x89PNG\r\n\x1a\n"
_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_CHUNK_HEADER, _CHECKSUM_BYTES = struct.Struct(">I4s"), 4
_JPEG, _SCAN, _END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\xc0-\xc7\xc9-\xcf\xd9-\xef\xfe]")
"""The end marker, and the markers that a length follows."""


class BadImage(Exception):
    """The message is the rest of a sentence that begins "The image"."""


class ProcessedImage(NamedTuple):
    tiles: list[tuple[str, bytes]]
    """Each tile's digest and pixels."""
    text: str
    """What stands for the image in the prompt."""


class ImageProcessor:
    def __init__(self, vision: Vision, max_pixels: int) -> None:
        self._vision, self._tiler = vision, TILERS[vision.family]
        self._max_pixels = max_pixels
        self._done: dict[tuple[bytes, bool], ProcessedImage] = {}
        self._pixels = self._bytes = 0

    def cut(self, file: ImageFile) -> ProcessedImage:
        """Raises BadImage."""
        key = file.data, file.low_detail
        if key not in self._done:
            self._done[key] = self._cut(file)
        self._bytes += len(self._done[key].tiles) * self._vision.tile_bytes
        if self._bytes > MAX_TILE_BYTES:
            raise BadImage(f"brings the request's tiles to over {MAX_TILE_BYTES // 2**20} MiB")
        return self._done[key]

    def _cut(self, file: ImageFile) -> ProcessedImage:
        image = open_image(file.data, self._max_pixels)
        self._pixels += image.width * image.height
        if self._pixels > (most := LARGEST_IMAGES * self._max_pixels):
            raise BadImage(f"brings the request's images to over {most:,} pixels")
        tiles, text = self._tiler.cut(
            self._vision, as_shown(image, self._max_pixels), low_detail=file.low_detail
        )
        pixels = [tile.tobytes() for tile in tiles]
        return ProcessedImage([(hashlib.sha256(one).hexdigest(), one) for one in pixels], text)


def open_image(data: bytes, max_pixels: int) -> Image.Image:
    """Reads only the header. An animation gives its first frame."""
    with _blaming_the_file(max_pixels):
        image = Image.open(io.BytesIO(_without_hazards(data)), formats=FORMATS)
    if image.width * image.height > max_pixels or max(image.size) > MAX_SIDE:
        raise BadImage(
            f"has {image.width} by {image.height} pixels. "
            f"The limit is {max_pixels:,} (--max-image-pixels), and {MAX_SIDE:,} on a side"
        )
    if any(part[0] == "bmp_rle" for part in image.tile):  # Pillow decodes these in Python, pixel by pixel.
        raise BadImage("is a run-length encoded BMP, which is not read. Send it as a PNG")
    return image


def as_shown(image: Image.Image, max_pixels: int) -> Image.Image:
    """The picture as a viewer shows it, in 8-bit RGB: upright, and on white where it is transparent."""
    with _blaming_the_file(max_pixels):
        image.load()
        with suppress(Exception):  # Viewers show a picture whose EXIF is damaged.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
            grey = np.asarray(image)
            clear = grey == image.info.get("transparency", -1)
            image = Image.fromarray(np.where(clear, 255, grey >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _blaming_the_file(max_pixels: int) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnidentifiedImageError:
        raise BadImage("is damaged, or is not a PNG, JPEG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError:
        raise BadImage(f"has too many pixels. The limit is {max_pixels:,} (--max-image-pixels)") from None
    except Exception as error:  # Each decoder has kinds of its own.
        raise BadImage(f"is damaged ({str(error)[:200] or type(error).__name__})") from None


def _without_hazards(data: bytes) -> bytes:
    """A file with the same picture that is cheap to decode. Raises ValueError if there is none."""
    if data.startswith(_JPEG):
        _check_jpeg(data)
    return _png_without_metadata(data) if data.startswith(_PNG) else data


def _png_without_metadata(data: bytes) -> bytes:
    """Pillow inflates every text and profile, and refuses a sound picture if one is large or damaged."""
    kept, start = [_PNG], len(_PNG)
    while start + _CHUNK_HEADER.size <= len(data):
        length, kind = _CHUNK_HEADER.unpack_from(data, start)
        end = start + _CHUNK_HEADER.size + length + _CHECKSUM_BYTES
        if kind in _PICTURE_CHUNKS:
            kept.append(data[start:end])
        start = end
    return b"".join(kept)


def _check_jpeg(data: bytes) -> None:
    """Only the first picture counts: a phone puts others, or a video, behind it."""
    scans, start = 0, len(_JPEG)
    for _ in range(MAX_JPEG_SEGMENTS):
        marker = _MARKER.search(data, start)
        if marker is None or (marker[0] == _END and scans):
            return
        scans += marker[0] == _SCAN
        if scans > MAX_JPEG_SCANS:
            raise ValueError(f"over {MAX_JPEG_SCANS} scans")
        start = marker.end()
        if marker[0] != _END:
            start += max(int.from_bytes(data[start : start + 2]), 2)
    raise ValueError(f"over {MAX_JPEG_SEGMENTS:,} segments")
