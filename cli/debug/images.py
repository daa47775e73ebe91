"""Commands show an image by its name, and a tile by its digest."""

from typing import TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from tokenbus.schemas.records import PromptRecord
from tokenbus.schemas.requests import GenerateReqInput, TokenizedGenerateReqInput, TokenizeReqInput, images_of

T = TypeVar("T")


def without_image_bytes(value: T) -> T:
    """Of a message or a prompt. Anything else is returned as it is."""
    changes: dict[str, object]
    match value:
        case PromptRecord():
            changes = {"request": without_image_bytes(value.request)}
            changes["jobs"] = [*map(without_image_bytes, value.jobs)]
        case GenerateReqInput():
            changes = {"prompts": [*map(without_image_bytes, value.prompts)]}
        case TokenizeReqInput():
            changes = {"prompt": without_image_bytes(value.prompt)}
        case TokenizedGenerateReqInput():
            changes = {"tiles": [replace(tile, pixels=b"") for tile in value.tiles]}
        case _ if files := images_of(value):
            changes = {"images": [replace(file, data=b"") for file in files]}
        case _:
            return value
    return cast(T, replace(cast(Struct, value), **changes))
