"""`image_data`: an image or a list of them for one prompt, and for a batch a list with those of each."""

import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from tokenbus.gateway.errors import invalid
from tokenbus.gateway.inbound.body import parse
from tokenbus.gateway.sglang.spread import Spread
from tokenbus.schemas.images import ImageFile
from tokenbus.schemas.requests import EmbedsPrompt, Prompt

PARAM = "image_data"


class _Described(Struct):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class _OfPrompt(Struct):
    image_data: list[str | _Described | None]


def with_images(prompts: list[Prompt], given: Any, *, batch: bool) -> list[Prompt]:
    if given in (None, "", []):
        return prompts
    if isinstance(given, list) and (batch or len(given) == 1):
        each = [*map(_files, Spread(len(prompts)).listed(PARAM, given))]
    else:
        each = [_files(given)] * len(prompts)  # One copy, however many prompts there are.
    return [_with(prompt, files) if files else prompt for prompt, files in zip(prompts, each, strict=True)]


def _with(prompt: Prompt, files: list[ImageFile]) -> Prompt:
    if isinstance(prompt, EmbedsPrompt):
        raise invalid(PARAM, "it cannot be combined with `input_embeds`")
    return replace(prompt, images=files)


def _files(given: Any) -> list[ImageFile]:
    listed = parse({PARAM: given if isinstance(given, list) else [given]}, _OfPrompt).image_data
    return [_file(_Described(one) if isinstance(one, str) else one) for one in listed if one]


def _file(image: _Described) -> ImageFile:
    bare = re.fullmatch(r"[\w+/=\s-]+", image.url[:256])  # base64, and neither a URL nor a file's name
    url = f"data:;base64,{image.url}" if bare else image.url
    return ImageFile(param=PARAM, url=url, low_detail=image.detail == "low")
