"""A prepared JSON schema, as the set of values that fit it: a union of shapes, each of one type.

`json_schema` prepares one from a caller's schema, and `LarkBuilder` turns it into Lark.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llguidance import LLMatcher

Node = dict[str, Any]
"""A prepared schema, in the spelling of draft 2020-12. It has no `oneOf`, and an `enum` has only scalars."""

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
NUMERIC = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
TEXTUAL = ("minLength", "maxLength", "format", "pattern")
SCALAR_KEYWORDS = {"integer": NUMERIC, "number": NUMERIC, "string": TEXTUAL}
NOTHING: Node = {"enum": []}
MAX_BOUND = 9 * 10**18
"""As far as llguidance can count. Wider bounds, such as int64's, are drawn in to this."""
MAX_STEPS = 200_000
"""Unions multiply under `allOf`, so a small schema could otherwise take any amount of time."""
PROBE_STEPS = 15
"""The steps that a question to llguidance counts for. The largest grammar can afford one a leaf."""


class SchemaError(ValueError):
    """A schema cannot be served."""


class Document:
    """What the sub-schemas of one schema share."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.root: Node = {}
        self.targets: dict[str, Node] = {}
        """By the value of `$ref`, which is `#/$defs/` and a number."""
        self._schemas: dict[tuple[int, ...], Schema] = {}
        self._errors: dict[str, str] = {}
        self._steps = 0

    def all_of(self, nodes: Iterable[Node]) -> "Schema":
        """The same nodes give the same object, which is how recursion is noticed."""
        unique = {id(node): node for node in nodes if node}
        return self._schemas.setdefault(tuple(unique), Schema(self, tuple(unique.values())))

    def error(self, expression: str) -> str:
        """What llguidance has against a Lark expression. Empty if it compiles."""
        if expression not in self._errors:
            self.spend(PROBE_STEPS)
            self._errors[expression] = LLMatcher.validate_grammar(f"start: {expression}").partition("\n")[0]
        return self._errors[expression]

    def json_error(self, node: Node) -> str:
        return "" if _is_plain_range(node) else self.error(f"%json {json.dumps(node)}")

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise SchemaError("the schema is too complex")

    def refuse_if_strict(self, keyword: str, where: str) -> None:
        if self.strict:
            raise SchemaError(f"`{keyword}` {where} cannot be enforced")


class Schema:
    """The values that fit all of `nodes`."""

    def __init__(self, document: Document, nodes: tuple[Node, ...]) -> None:
        self.document = document
        self.nodes = nodes
        self._possible: bool | None = None

    @cached_property
    def shapes(self) -> list["Shape"]:
        """The schema as a union. Shapes that nothing fits are left out."""
        return [shape for shape in self._candidates() if shape.possible()]

    def possible(self) -> bool:
        """False only if no value fits."""
        if self._possible is None:
            self._possible = True  # The answer while a recursive schema asks about itself.
            self._possible = any(shape.possible() for shape in self._candidates())
        return self._possible

    def _candidates(self) -> Iterator["Shape"]:
        stack: list[tuple[tuple[Node, ...], tuple[Node, ...]]] = [((), self.nodes)]
        while stack:
            parts, pending = stack.pop()
            self.document.spend(1 if pending else len(parts))
            if not pending:
                types = set(TYPES).intersection(*map(allowed_types, parts))
                types -= {"integer"} if "number" in types else set()
                yield from (Shape(self.document, kind, parts) for kind in TYPES if kind in types)
                continue
            node, *rest = pending
            target = [self.document.targets[node["$ref"]]] if "$ref" in node else []
            for branch in reversed(node.get("anyOf", [None])):
                chosen = [] if branch is None else [branch]
                stack.append(((*parts, node), (*target, *node.get("allOf", ()), *chosen, *rest)))


@dataclass(frozen=True)
class Shape:
    """The values of one type that fit all of `parts`. Each `$ref`, `allOf` and `anyOf` has been followed."""

    document: Document
    type: str
    parts: tuple[Node, ...]

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def limits(self, noun: str) -> tuple[int, int | None]:
        """The least and the most `Items`, `Properties` or `Length`."""
        return max(self.each(f"min{noun}"), default=0), min(self.each(f"max{noun}"), default=None)

    @cached_property
    def values(self) -> list[Any] | None:
        """What every `enum` allows. None if there is no `enum`."""
        enums = [[value for value in enum if self.type in types_of(value)] for enum in self.each("enum")]
        common = set(enums[0]).intersection(*enums) if enums else set()
        return [value for value in enums[0] if value in common] if enums else None

    @cached_property
    def scalar(self) -> Node:
        """A shape that is neither an array nor an object, as a JSON schema."""
        keywords = SCALAR_KEYWORDS.get(self.type, ())
        bounds = [{key: part[key] for key in keywords if key in part} for part in self.parts]
        node: Node = {"type": self.type} if self.values is None else {"enum": self.values}
        bounds = list(filter(None, bounds))
        return node | ({"allOf": bounds} if len(bounds) > 1 else bounds[0] if bounds else {})

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.each("required") for key in keys)

    @cached_property
    def keys(self) -> list[str]:
        """The keys that the schema lists, in its order."""
        return list({key: None for keys in self.each("properties") for key in keys} | self.required)

    @cached_property
    def patterns(self) -> list[str]:
        return list({pattern: None for patterns in self.each("patternProperties") for pattern in patterns})

    def member(self, key: str) -> Schema:
        matched = [p for p in self.patterns if not self.document.json_error({"const": key, "pattern": p})]
        return self._member(key, matched)

    def unlisted(self, pattern: str | None) -> Schema:
        """The value of a key that is not listed, and that matches only `pattern`, or none."""
        return self._member(None, [] if pattern is None else [pattern])

    def _member(self, key: str | None, patterns: list[str]) -> Schema:
        nodes = []
        for part in self.parts:
            named = [
                part.get("properties", {}).get(key),
                *map(part.get("patternProperties", {}).get, patterns),
            ]
            nodes += [node for node in named if node is not None] or [part.get("additionalProperties", {})]
        return self.document.all_of(nodes)

    @cached_property
    def prefix_length(self) -> int:
        return max(map(len, self.each("prefixItems")), default=0)

    def item(self, index: int) -> Schema:
        return self.document.all_of(
            part["prefixItems"][index] if index < len(part.get("prefixItems", ())) else part.get("items", {})
            for part in self.parts
        )

    def possible(self) -> bool:
        if self.values == []:
            return False
        if self.type == "object":
            least, most = self.limits("Properties")
            if most is not None and most < max(least, len(self.required)):
                return False
            closed = least and not any(self.unlisted(each).possible() for each in (None, *self.patterns))
            if closed and sum(self.member(key).possible() for key in self.keys) < least:
                return False
            return all(self.member(key).possible() for key in self.required)
        if self.type == "array":
            least, most = self.limits("Items")
            needed = range(min(least, self.prefix_length + 1))
            return (most is None or least <= most) and all(self.item(index).possible() for index in needed)
        return len(self.scalar) == 1 or "Unsatisfiable" not in self.document.json_error(self.scalar)


def types_of(value: Any) -> set[str]:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return {"integer", "number"} if value % 1 == 0 else {"number"}
    return {"null" if value is None else "boolean" if isinstance(value, bool) else "string"}


def allowed_types(node: Node) -> set[str]:
    types = set(node.get("type", TYPES))
    return types | {"integer"} if "number" in types else types


def _is_plain_range(node: Node) -> bool:
    """Whether a scalar has only whole bounds, in order. Most do, and llguidance takes 1 ms to ask."""
    low, high = ("minLength", "maxLength") if node.get("type") == "string" else ("minimum", "maximum")
    floor, ceiling = (0, 2**31) if low == "minLength" else (-MAX_BOUND, MAX_BOUND)
    least, most = node.get(low, floor), node.get(high, ceiling)
    whole = type(least) is int and type(most) is int
    return node.keys() <= {"type", low, high} and whole and floor <= least <= most <= ceiling


def union_tag(objects: list[Shape]) -> str | None:
    """A key that all of `objects` require, and whose constant tells them apart."""
    for key in objects[0].required:
        if all(key in shape.required for shape in objects) and are_distinct(
            [each for shape in objects for each in shape.member(key).shapes]
        ):
            return key
    return None


def are_distinct(shapes: list[Shape]) -> bool:
    """Whether each shape is a list of constants, and no constant is in two of them."""
    values = [(isinstance(value, bool), value) for shape in shapes for value in shape.values or ()]
    return all(shape.values for shape in shapes) and len(set(values)) == len(values)
