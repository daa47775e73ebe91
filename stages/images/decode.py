"""From a file that anyone may have sent to the picture that a viewer would show, in 8-bit RGB."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tokenbus.stages.images.containers import bounded

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
"""Pillow has dozens more, some of which run other programs."""
MAX_SIDE = 65535
"""Resizing takes memory by the length of a side, however thin the image."""


class BadImage(Exception):
    """Its text goes on from "The image"."""


def open_image(data: bytes, max_pixels: int) -> Image.Image:
    """Reads only the header. Of an animation, it is the first frame."""
    with _blaming_the_file(max_pixels):
        image = Image.open(io.BytesIO(bounded(data)), formats=FORMATS)
    if image.width * image.height > max_pixels or max(image.size) > MAX_SIDE:
        raise BadImage(
            f"has {image.width} by {image.height} pixels. "
            f"The limit is {max_pixels:,} (--max-image-pixels), and {MAX_SIDE:,} on a side"
        )
    if any(part[0] == "bmp_rle" for part in image.tile):  # Pillow decodes these in Python, pixel by pixel.
        raise BadImage("is a run-length encoded BMP, which is not read. Send it as a PNG")
    return image


def as_shown(image: Image.Image, max_pixels: int) -> Image.Image:
    """Upright, and on white where it is transparent."""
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
