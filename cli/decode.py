"""`tokenbus decode`. It knows no schema, so it reads any version, and imports little, so it starts fast."""

import math
import sys

import msgpack

from tokenbus.cli.escape import json_line


def decode() -> None:
    """Read one msgpack message on standard input, and write it as JSON."""
    try:
        message = msgpack.unpackb(sys.stdin.buffer.read(), strict_map_key=False)
        text = json_line(plain_data(message))
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        sys.exit(f"Standard input is not one msgpack message ({str(error) or type(error).__name__}).")
    sys.stdout.buffer.write(text.encode() + b"\n")


def plain_data(value: object) -> object:
    """What JSON has no form for becomes text. Bytes that are not UTF-8 are shown as \\xNN."""
    if isinstance(value, dict):
        return {str(plain_data(key)): plain_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_data(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value)
