"""The prompts log has a request's image files but not their tiles' pixels, so those are made again."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import MOST_PIXELS
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import TokenizedGenerateReqInput as Job
from tokenbus.schemas.requests import images_of
from tokenbus.stages.multimodal.processor import BadImage, ImageProcessor

CHANGED = "Cannot regenerate: this request's images do not give the tiles that they gave when it was served."


def with_pixels(jobs: list[Job], prompts: Sequence[object], card: ModelCard) -> list[Job]:
    """Raises StartupError. A recording may come from anywhere, and an executor trusts its jobs."""
    if not any(job.tiles for job in jobs):
        return jobs
    if (vision := card.vision) is None:
        raise StartupError(CHANGED)
    processor = ImageProcessor(vision, MOST_PIXELS)
    try:
        pixels = dict(
            tile for one in prompts for file in images_of(one) for tile in processor.cut(file).tiles
        )
    except BadImage:
        raise StartupError(CHANGED) from None
    for job in jobs:
        bounds = [0, *(bound for tile in job.tiles for bound in (tile.start, tile.end)), len(job.input_ids)]
        known = all(one.digest in pixels and one.end - one.start == vision.tile_tokens for one in job.tiles)
        if not known or any(first > second for first, second in pairwise(bounds)):
            raise StartupError(CHANGED)
    return [
        replace(job, tiles=[replace(one, pixels=pixels[one.digest]) for one in job.tiles]) for job in jobs
    ]
