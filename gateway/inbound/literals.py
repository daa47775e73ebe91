"""The values that a field of a body may have. msgspec says only that the one given is not among them."""

import re
from collections.abc import Iterator, Sequence

from msgspec import inspect


def literals_at(shape: type, path: str) -> list[object]:
    """`path` is as msgspec spells it, such as `tools[0].type`."""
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
