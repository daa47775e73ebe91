"""What the commands that read the bus print. Text from the bus goes through `plain` or `print_json`."""

import math
from datetime import datetime
from typing import TypeVar, cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console
from rich.text import Text

from tokenbus.cli.escape import escaped, json_line
from tokenbus.schemas.records import PromptRecord
from tokenbus.schemas.requests import GenerateReqInput, TokenizedGenerateReqInput, TokenizeReqInput, images_of

T = TypeVar("T")


def terminal() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    """Untrusted text for any rich widget. Neither its escapes nor its markup take effect."""
    return Text(escaped(text), style)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def print_json(value: object) -> None:
    """One line of strict JSON. `value` may hold structs, whose bytes are given in base64."""
    print(json_line(_finite(msgspec.to_builtins(value, str_keys=True))), flush=True)


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def clock(moment: float, *, precise: bool = False) -> str:
    """Local time, with the date unless that is today."""
    local = datetime.fromtimestamp(moment)
    text = local.isoformat(" ", "milliseconds" if precise else "seconds")
    return text.partition(" ")[2] if local.date() == datetime.now().date() else text


def without_image_bytes(value: T) -> T:
    """A message or prompt whose images have only their names, and its tiles only their digests."""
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
