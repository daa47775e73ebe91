"""Idefics3 and SmolVLM see an image as a grid of tiles, and then whole, in one more.

Each resize and each rounding here is one that transformers' processor makes, so the pixels are the same.
"""

import math
from typing import Any

from PIL import Image

from tokenbus.schemas.images import Vision

MAX_EDGE = 4096
BORDER = "<fake_token_around_image>"
WHOLE = "<global-img>"


class Idefics3Tiler:
    def describe(self, family: str, config: dict[str, Any], processor: dict[str, Any]) -> Vision:
        tower = config["vision_config"]
        size = processor.get("max_image_size", {}).get("longest_edge", 364)
        edge = processor.get("size", {"longest_edge": 4 * 364})["longest_edge"]
        splits = processor.get("do_image_splitting", True)
        if not (isinstance(edge, int) and 0 < edge <= MAX_EDGE and isinstance(splits, bool)):
            raise ValueError(f"longest_edge is from 1 to {MAX_EDGE}, and do_image_splitting is true or false")
        if not processor.get("do_resize", True):
            raise ValueError("without do_resize, an image has no bound on its tiles")
        side = size // tower.get("patch_size", 32) // config.get("scale_factor", 2)
        return Vision(
            family=family,
            tile_size=size,
            tile_tokens=side**2,
            most_tiles=math.ceil(edge / size) ** 2 + 1 if splits and edge > size else 1,
            longest_edge=edge,
            splits=splits,
            resample=Image.Resampling(processor.get("resample", Image.Resampling.LANCZOS)).value,
            placeholder="<image>",
        )

    def cut(self, vision: Vision, image: Image.Image, *, low_detail: bool) -> tuple[list[Image.Image], str]:
        size = vision.tile_size
        slots = vision.placeholder * vision.tile_tokens
        image = _scaled(image, vision.longest_edge, 2, vision.resample)
        tiles, text = [], ""
        if vision.splits and not low_detail and max(image.size) > size:
            image = _scaled(image, _round_up(max(image.size), size), size, vision.resample)
            for row, top in enumerate(range(0, image.height, size), 1):
                for column, left in enumerate(range(0, image.width, size), 1):
                    tiles.append(image.crop((left, top, left + size, top + size)))
                    text += f"{BORDER}<row_{row}_col_{column}>{slots}"
                text += "\n"
            text += "\n"
        whole = image.resize((size, size), vision.resample)
        return [*tiles, whole], f"{text}{BORDER}{WHOLE}{slots}{BORDER}"


def _scaled(image: Image.Image, longer: int, multiple: int, resample: int) -> Image.Image:
    """Scales the longer side to `longer`, and rounds the shorter up to a `multiple`."""
    ratio, wide = image.width / image.height, image.width >= image.height
    shorter = max(_round_up(int(longer / ratio if wide else longer * ratio), multiple), 1)
    return image.resize((longer, shorter) if wide else (shorter, longer), resample)


def _round_up(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple
