"""From a body's bytes to its JSON value, or to a refusal that says what is wrong with them.

A byte of JSON can become fifty in memory, so a document is measured before it is decoded. Msgpack has no
lone surrogates and JSON has no NaN, and neither gets past here.
"""

import json
import math
import re

import msgspec
import numpy as np

from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.limits import MAX_CONTAINERS, MAX_DEPTH, MAX_VALUES

BYTES_PER_VALUE, BYTES_PER_CONTAINER = 64, 256
"""Roughly, once decoded."""
EXCERPT = 24

_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},:'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MISTAKES = {
    r"\Z": "It is empty.",
    r"@": "It looks like a file's name. Send the file itself, as `curl --data-binary @FILE` does.",
    r"--|[\w.%\[\]]+=": "It looks like a form, and this server takes JSON.",
    r"'\{|\{\s*(?:\w|\\\")": "A shell may have changed its quotes. Send it from a file.",
}
"""By how a body begins."""


class Document:
    """Raises ApiError, when it is made and when it is decoded."""

    def __init__(self, body: bytes | bytearray) -> None:
        self._text = _as_utf8(body)
        marks = _marks(self._text)
        containers = marks.count(b"[") + marks.count(b"{")
        values = marks.count(b",") + marks.count(b":") + containers
        if values > MAX_VALUES:
            raise refusal(f"The request body has over {MAX_VALUES:,} keys and values.", status=413)
        if containers > MAX_CONTAINERS:
            raise refusal(f"The request body has over {MAX_CONTAINERS:,} arrays and objects.", status=413)
        if containers > MAX_DEPTH and _depth(marks[: MAX_VALUES + MAX_CONTAINERS]) > MAX_DEPTH:
            raise refusal(f"The request body is nested more than {MAX_DEPTH} levels deep.")
        self.weight = BYTES_PER_VALUE * values + BYTES_PER_CONTAINER * containers
        """The memory that its value will take, beside its text."""

    def decode(self) -> object:
        try:
            return msgspec.json.decode(self._text)
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass  # The slower parser takes lone surrogates and NaN, and explains errors better.
        try:
            return _mend(json.loads(self._text.decode(errors="surrogatepass")), "")
        except UnicodeDecodeError as error:
            raise _badly_encoded(error) from None
        except json.JSONDecodeError as error:
            raise _malformed(error) from None
        except ValueError:
            raise refusal("The request body has a number with too many digits.") from None


def _as_utf8(body: bytes | bytearray) -> bytes | bytearray:
    if (encoding := json.detect_encoding(body)) == "utf-8":
        return body
    try:
        return body.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise _badly_encoded(error) from None


def _marks(text: bytes | bytearray) -> bytes:
    """The brackets, commas and colons that are outside strings."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b'\\"' in text else text
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    hidden = marks == ord('"')
    hidden |= np.logical_xor.accumulate(hidden)
    return bytes(marks[~hidden].data)


def _depth(marks: bytes) -> int:
    return int(np.frombuffer(marks.translate(_STEPS, b",:"), np.int8).cumsum(dtype=np.int32).max())


def _mend(value: object, param: str) -> object:
    """Replace lone surrogates and refuse NaN. `param` is the top-level field that holds `value`."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [item if isinstance(item, int) else _mend(item, param) for item in value]
    if isinstance(value, dict):
        keys = [_mend(key, param) for key in value]
        return {
            key: _mend(item, param or f"{key!s:.100}") for key, item in zip(keys, value.values(), strict=True)
        }
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid(param or "body", "numbers must be finite, and JSON has no NaN or Infinity")
    return value


def _badly_encoded(error: UnicodeDecodeError) -> ApiError:
    where = f"byte {error.start} is 0x{error.object[error.start]:02x}"
    return refusal(f"The request body is not valid {error.encoding.upper()}: {where}. Send it as UTF-8.")


def _malformed(error: json.JSONDecodeError) -> ApiError:
    start = error.doc[:256].lstrip()
    hint = next((hint for pattern, hint in _MISTAKES.items() if re.match(pattern, start)), "")
    near = repr(error.doc[error.pos : error.pos + EXCERPT]) if error.pos < len(error.doc) else "its end"
    problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}, before {near}"
    return refusal(f"The request body is not valid JSON: {problem}. {hint}".rstrip())
