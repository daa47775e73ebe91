"""From a request's body to a typed value that the bus can carry, or to a 4xx that names the field."""

import re
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from tokenbus.gateway.errors import ApiError, invalid, missing, refusal
from tokenbus.gateway.inbound.document import Document
from tokenbus.gateway.inbound.literals import literals_at
from tokenbus.gateway.inbound.uploads import SHARE, read_body
from tokenbus.schemas.params import MAX_GRAMMAR_LENGTH

T = TypeVar("T")

_LOCATED = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_SUBSCRIPTS = re.compile(r"(\[[^\[\]]*\])+$")


async def read_fields(http: Request) -> dict[str, Any]:
    """The body's JSON object, whatever its content type. A null field counts as absent, and 5.0 as 5."""
    share = SHARE.get()
    document = Document(body := await read_body(http, share))
    await share.grow_to(len(body) + document.weight)
    fields = document.decode()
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


def _blame(complaint: str, shape: type, within: str) -> ApiError:
    located = _LOCATED.fullmatch(complaint)
    assert located is not None
    problem, path = located["problem"], ".".join(filter(None, (within, located["path"])))
    if absent := _MISSING.fullmatch(problem):
        return missing(f"{path}.{absent[1]}".removeprefix("."))
    problem = problem[:200]  # It may quote the client's value. Our own list of values is never cut.
    if problem.startswith("Invalid enum value") and (values := literals_at(shape, located["path"] or "")):
        problem = f"expected one of {', '.join(f'`{one}`' for one in values)}"
    return invalid(_SUBSCRIPTS.sub("", path), problem[0].lower() + problem[1:])
