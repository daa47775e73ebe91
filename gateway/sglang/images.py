"""`image_data`: an image or a list of them for one prompt, and for a batch a list with those of each."""

import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from tokenbus.gateway.body import parse
from tokenbus.gateway.errors import invalid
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
    if not batch and isinstance(given, list) and len(given) == 1:
        given = given[0]
    each = Spread(len(prompts))(PARAM, given) if batch else [given]
    return [_with(prompt, its) for prompt, its in zip(prompts, each, strict=True)]


def _with(prompt: Prompt, given: Any) -> Prompt:
    listed = parse({PARAM: given if isinstance(given, list) else [given]}, _OfPrompt).image_data
    if not (images := [_file(_Described(one) if isinstance(one, str) else one) for one in listed if one]):
        return prompt
    if isinstance(prompt, EmbedsPrompt):
        raise invalid(PARAM, "it cannot be combined with `input_embeds`")
    return replace(prompt, images=images)


def _file(image: _Described) -> ImageFile:
    bare = re.fullmatch(r"[\w+/=\s-]+", image.url[:256])  # base64, and neither a URL nor a file's name
    url = f"data:;base64,{image.url}" if bare else image.url
    return ImageFile(param=PARAM, url=url, low_detail=image.detail == "low")
