"""From a request's body to a typed value that the bus can carry, or to a 4xx that says what is wrong.

`json.loads` reads the bytes, in any Unicode encoding. A byte of JSON can become fifty in memory, so a
body's size is bounded before it is decoded. Msgpack has no lone surrogates and JSON has no NaN, and neither
gets past here.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
from msgspec import inspect
from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.errors import ApiError, invalid, missing, refusal
from tokenbus.gateway.http.uploads import SHARE, read_body
from tokenbus.gateway.limits import MAX_CONTAINERS, MAX_DEPTH, MAX_VALUES
from tokenbus.schemas.codec import UNREADABLE
from tokenbus.schemas.params import MAX_GRAMMAR_LENGTH

T = TypeVar("T")
Json = dict[str, Any]

IDEMPOTENCY_KEY = "idempotency-key"

_LOCATED = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_SUBSCRIPTS = re.compile(r"(\[[^\[\]]*\])+$")


BYTES_PER_VALUE, BYTES_PER_CONTAINER = 64, 256
"""Roughly what each takes in memory, once decoded."""
NARROW_COPIES, WIDE_COPIES = 4, 10
"""Text is held as bytes, as a string and as a message, in buffers with room to grow. One emoji gives a whole
string four bytes a character, and encoding that string takes as much again.
"""
EXCERPT = 24

_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},:'))
_SURROGATE = re.compile("[\ud800-\udfff]")
SHELL_HINT = "A shell may have changed its quotes. Send it from a file."
_MISTAKES = {
    r"\Z": "It is empty.",
    r"@": "It looks like a file's name. Send the file itself, as `curl --data-binary @FILE` does.",
    r"--|[\w.%\[\]]+=": "It looks like a form, and this server takes JSON.",
    r"'\{|\{\s*(?:\w|\\\")": SHELL_HINT,
}
"""Hints for common mistakes, by how the body begins."""


async def read_fields(http: Request) -> dict[str, Any]:
    """The body's JSON object, whatever its content type. A null field counts as absent, and 5.0 as 5."""
    share = SHARE.get()
    body = await read_body(http, share)
    if share.is_large:  # On a thread, so that the loop waits only for single calls into C.
        bound, copies = await share.uploads.work_aside(_measure, body)
        await share.grow_to(copies * len(body) + bound.memory)
        fields = await share.uploads.work_aside(_decode_large, body, bound)
    else:
        bound, copies = _measure(body)
        await share.grow_to(copies * len(body) + bound.memory)
        fields = decode(body, may_be_too_large=bound.excess is not None)
    if not isinstance(fields, dict):
        raise refusal("The request body must be a JSON object.")
    fields = present(fields)
    if not isinstance(store := fields.get("store", True), bool):
        raise invalid("store", "expected `true` or `false`")
    http.state.may_store = store  # Every API takes it, and `submit` acts on it.
    if IDEMPOTENCY_KEY in http.headers:  # Of the fields, since a client may write them in another order.
        http.state.body_digest = hashlib.sha256(msgspec.json.encode(fields, order="sorted")).digest()
    return fields


def _measure(body: bytearray) -> tuple["Size", int]:
    """A bound on the body's values, and how many times its length the text takes on its way to the bus."""
    is_narrow = body.isascii() and b"\\u" not in body
    return Size.of(body.translate(None, _NOT_MARKS)), NARROW_COPIES if is_narrow else WIDE_COPIES


def _decode_large(body: bytearray, bound: "Size") -> object:
    """msgspec needs no copy of the whole text, but it reads only UTF-8, and explains less."""
    if bound.excess is None:
        with suppress(*UNREADABLE):
            return _sanitized(msgspec.json.decode(body), "", 0)
    return decode(body, may_be_too_large=bound.excess is not None)


def decode(body: bytes | bytearray, *, may_be_too_large: bool = True) -> object:
    try:
        return _sanitized(json.loads(body, cls=_BoundedDecoder if may_be_too_large else None), "", 0)
    except UnicodeDecodeError as error:
        raise _badly_encoded(error) from None
    except json.JSONDecodeError as error:
        raise _malformed(error) from None
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        raise refusal("The request body has a number with too many digits.") from None


def present(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }


def parse(fields: dict[str, Any], shape: type[T], *, within: str = "") -> T:
    """Convert `fields` to `shape`. `within` names the field that holds them, unless that is the body."""
    try:
        return msgspec.convert(fields, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise _field_error(str(error), shape, within) from None


def portable(value: T, param: str) -> T:
    """Check a value of no fixed shape, which goes on the bus as it came."""
    try:
        msgspec.msgpack.encode(value)
    except OverflowError:
        raise invalid(param, "it holds an integer that does not fit in 64 bits") from None
    return value


def json_text(value: object) -> str:
    """Clients send either JSON text or the value itself."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def json_source(value: object, param: str) -> str:
    """A schema, a pattern or a grammar, as text."""
    if len(source := json_text(value)) > MAX_GRAMMAR_LENGTH:
        raise invalid(param, f"it has over {MAX_GRAMMAR_LENGTH:,} characters")
    return source


def _field_error(complaint: str, shape: type, within: str) -> ApiError:
    located = _LOCATED.fullmatch(complaint)
    assert located is not None
    problem, path = located["problem"], ".".join(filter(None, (within, located["path"])))
    if absent := _MISSING.fullmatch(problem):
        return missing(f"{path}.{absent[1]}".removeprefix("."))
    problem = problem[:200]  # It may quote the client's value. Our own list of values is never cut.
    if problem.startswith("Invalid enum value") and (values := literals_at(shape, located["path"] or "")):
        problem = f"expected one of {', '.join(f'`{one}`' for one in values)}"
    return invalid(_SUBSCRIPTS.sub("", path), problem[0].lower() + problem[1:])


def literals_at(shape: type, path: str) -> list[object]:
    """The values allowed at `path`, such as `tools[0].type`. msgspec's own error does not list them."""
    names = re.findall(r"\w+", re.sub(r"\[[^\]]*\]", "", path))
    return list(dict.fromkeys(_literals(inspect.type_info(shape), names)))


def _literals(kind: inspect.Type, names: Sequence[str]) -> Iterator[object]:
    match kind:
        case inspect.LiteralType() if not names:
            yield from kind.values
        case inspect.BoolType() if not names:
            yield from ("true", "false")
        case inspect.UnionType():
            for member in kind.types:
                yield from _literals(member, names)
        case inspect.ListType():
            yield from _literals(kind.item_type, names)
        case inspect.StructType() if names:
            for field in kind.fields:
                if field.encode_name == names[0]:
                    yield from _literals(field.type, names[1:])


class Size(NamedTuple):
    values: int
    containers: int

    @classmethod
    def of(cls, marks: bytes | bytearray) -> Self:
        """By counting punctuation. It is an upper bound, unless `marks` leaves out what is in strings."""
        containers = marks.count(b"[") + marks.count(b"{")
        return cls(marks.count(b",") + marks.count(b":") + containers, containers)

    @property
    def memory(self) -> int:
        """The bytes that the decoded value takes, beside its text. A body past the limits is not decoded."""
        values, containers = min(self.values, MAX_VALUES), min(self.containers, MAX_CONTAINERS)
        return BYTES_PER_VALUE * values + BYTES_PER_CONTAINER * containers

    @property
    def excess(self) -> str | None:
        if self.values > MAX_VALUES:
            return f"{MAX_VALUES:,} keys and values"
        return f"{MAX_CONTAINERS:,} arrays and objects" if self.containers > MAX_CONTAINERS else None


class _BoundedDecoder(json.JSONDecoder):
    """Refuses a text that is past the limits. Punctuation inside strings does not count."""

    def decode(self, s: str, *args: Any) -> Any:
        unescaped = s.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
        in_string = np.logical_xor.accumulate(marks == ord('"'))
        if excess := Size.of(marks[~in_string].tobytes()).excess:
            raise refusal(f"The request body has over {excess}.", status=413)
        return super().decode(s, *args)


def _sanitized(value: object, param: str, depth: int) -> object:
    """Replaces lone surrogates, and refuses NaN and deep nesting. `param` is the top-level field."""
    if isinstance(value, str):
        return _encodable(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid(param or "body", "numbers must be finite, and JSON has no NaN or Infinity")
    if not isinstance(value, list | dict):
        return value
    if depth == MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, list):
        if value and isinstance(value[0], int | float) and _are_finite_numbers(value):
            return value
        return [_sanitized(item, param, depth + 1) for item in value]
    return {
        key: _sanitized(item, param or key[:100], depth + 1)
        for key, item in zip(map(_encodable, value), value.values(), strict=True)
    }


def _are_finite_numbers(items: list[Any]) -> bool:
    """A quick way to pass a long list of token ids, or a vector. False decides nothing."""
    try:
        return math.isfinite(sum(items))
    except (TypeError, OverflowError):
        return False


def _encodable(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()  # Several times faster than a search for surrogates.
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def _too_deep() -> ApiError:
    return refusal(f"The request body is nested more than {MAX_DEPTH} levels deep.")


def _badly_encoded(error: UnicodeDecodeError) -> ApiError:
    where = f"byte {error.start} is 0x{error.object[error.start]:02x}"
    return refusal(f"The request body is not valid {error.encoding.upper()}: {where}. Send it as UTF-8.")


def _malformed(error: json.JSONDecodeError) -> ApiError:
    start = error.doc[:256].lstrip()
    hint = next((hint for pattern, hint in _MISTAKES.items() if re.match(pattern, start)), "")
    near = repr(error.doc[error.pos : error.pos + EXCERPT]) if error.pos < len(error.doc) else "its end"
    problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}, before {near}"
    return refusal(f"The request body is not valid JSON: {problem}. {hint}".rstrip())


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)
