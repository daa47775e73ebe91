"""From a request's bytes to a typed value that the bus can carry, or to a 4xx that names the field.

Msgpack has no lone surrogates and no integers past 64 bits, and JSON has no NaN. None gets past here.
"""

import json
import math
import re
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.limits import MAX_BODY_BYTES, MAX_DEPTH
from tokenbus.gateway.literals import literals_at

T = TypeVar("T")

_SURROGATE = re.compile("[\ud800-\udfff]")
_LOCATED = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_SUBSCRIPTS = re.compile(r"(\[[^\[\]]*\])+$")


async def read_fields(request: Request) -> dict[str, Any]:
    """The body's JSON object, whatever its content type. A null field counts as absent, and 5.0 as 5."""
    try:
        fields = _decode(await _read(request))
    except RecursionError:
        raise refusal("The request body is nested too deeply.") from None
    if not isinstance(fields, dict):
        raise refusal("The request body must be a JSON object.")
    return present(fields)


def present(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }


def parse(fields: dict[str, Any], shape: type[T], *, within: str = "") -> T:
    """`within` is the field that holds them, unless that is the body."""
    try:
        return msgspec.convert(fields, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise _blame(str(error), shape, within) from None


def portable(value: T, param: str) -> T:
    """Check a value of no fixed shape, which goes on the bus as it came."""
    if any(isinstance(leaf, int) and not -(2**63) <= leaf < 2**64 for leaf in _leaves(value, param)):
        raise invalid(param, "it holds an integer that does not fit in 64 bits")
    return value


def json_source(value: object, param: str) -> str:
    """A schema as JSON text. Clients send either that or the value itself."""
    if isinstance(value, str):
        return value
    _leaves(value, param)
    return msgspec.json.encode(value).decode()


async def _read(request: Request) -> bytearray:
    body = bytearray()
    announced = int(request.headers.get("content-length", 0))
    try:
        if announced <= MAX_BODY_BYTES:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    break
    except ClientDisconnect:
        raise refusal("The request body was cut short.") from None
    if max(announced, len(body)) > MAX_BODY_BYTES:
        raise refusal(f"The request body is larger than {MAX_BODY_BYTES // 2**20} MiB.", status=413)
    return body


def _decode(body: bytearray) -> object:
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass  # The slower parser takes byte order marks, lone surrogates and NaN, and explains errors better.
    try:
        return _mend(json.loads(body), "")
    except ValueError as error:
        raise refusal(f"The request body is not valid JSON: {error}.") from None


def _mend(value: object, param: str) -> object:
    """Replace lone surrogates and refuse NaN. `param` is the top-level field that holds `value`."""
    match value:
        case str():
            return _SURROGATE.sub("\ufffd", value)
        case float() if not math.isfinite(value):
            raise invalid(param or "body", "numbers must be finite")
        case list():
            return [_mend(item, param) for item in value]
        case dict():
            keys = [_mend(key, param) for key in value]
            return {
                key: _mend(item, param or f"{key}") for key, item in zip(keys, value.values(), strict=True)
            }
    return value


def _leaves(value: object, param: str, depth: int = 0) -> list[object]:
    """Every scalar in `value`, which is refused if it is nested too deeply."""
    if not isinstance(value, dict | list):
        return [value]
    if depth == MAX_DEPTH:
        raise invalid(param, f"it is nested more than {MAX_DEPTH} levels deep")
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _leaves(item, param, depth + 1)]


def _blame(complaint: str, shape: type, within: str) -> ApiError:
    located = _LOCATED.fullmatch(complaint)
    assert located is not None
    problem, path = located["problem"], ".".join(filter(None, (within, located["path"])))
    if missing := _MISSING.fullmatch(problem):
        param = f"{path}.{missing[1]}".removeprefix(".")
        return refusal(f"`{param}` is required.", param=param, code="missing_required_parameter")
    if problem.startswith("Invalid enum value") and (values := literals_at(shape, located["path"] or "")):
        problem = f"expected one of {', '.join(f'`{one}`' for one in values)}"
    return invalid(_SUBSCRIPTS.sub("", path), problem[0].lower() + problem[1:200])
