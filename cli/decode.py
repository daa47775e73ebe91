"""`tokenbus decode`. It knows no schema, so it reads any version, and imports little, so it starts fast."""

import json
import math
import sys

import msgpack


def decode() -> None:
    """Read one msgpack message on standard input, and write it as JSON."""
    try:
        message = msgpack.unpackb(sys.stdin.buffer.read(), strict_map_key=False)
        text = json.dumps(_plain(message), ensure_ascii=False)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        sys.exit(f"Standard input is not one msgpack message ({str(error) or type(error).__name__}).")
    # JSON escapes the C0 controls. A terminal acts on these too.
    controls = {code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)}
    sys.stdout.buffer.write(text.translate(controls).encode() + b"\n")


def _plain(value: object) -> object:
    """What JSON has no form for becomes text. Bytes that are not UTF-8 are shown as \\xNN."""
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value)
