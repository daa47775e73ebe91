"""A debugging command's standard output. Whatever came from the bus goes through `plain` or `print_json`."""

import math

import msgspec
from rich.console import Console
from rich.text import Text

from tokenbus.cli.debug.escape import escaped, json_line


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
