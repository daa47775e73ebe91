"""Reads a caller's JSON schema, in any draft, down to the keywords that a grammar can enforce.

`prepare` drops what rules nothing out. Any other keyword that cannot be enforced is an error in a strict
schema, and is skipped in the rest. The result is a `Schema`, which `LarkBuilder` turns into Lark.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any
from urllib.parse import unquote, urljoin

from llguidance import LLMatcher

Node = dict[str, Any]
"""A prepared schema, in the spelling of draft 2020-12. It has no `oneOf`, and an `enum` has only scalars."""

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
NUMERIC = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
TEXTUAL = ("minLength", "maxLength", "format", "pattern")
SCALAR_KEYWORDS = {"integer": NUMERIC, "number": NUMERIC, "string": TEXTUAL}
ONLY_FOR = {
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"), "array"),
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties", "propertyNames"), "object"),
    **dict.fromkeys(("required", "minProperties", "maxProperties"), "object"),
}
NOTHING: Node = {"enum": []}
FREE_FORMATS = ("binary", "password")
NO_PARAMETERS = {"additionalProperties": False}
MAX_BOUND = 9 * 10**18
"""As far as llguidance can count. Wider bounds, such as int64's, are drawn in to this."""
MAX_STEPS = 200_000
"""Unions multiply under `allOf`, so a small schema could otherwise take any amount of time."""
PROBE_STEPS = 15
"""The steps that a question to llguidance counts for. The largest grammar can afford one a leaf."""


class SchemaError(ValueError):
    """A schema cannot be served."""


def prepare(source: Mapping[str, Any], strict: bool) -> "Schema":
    return _Reader(dict(source), strict).read()


def prepare_arguments(function: Mapping[str, Any]) -> "Schema":
    """The schema of a call's arguments, from OpenAI's function object. It admits only objects."""
    source = function.get("parameters") or NO_PARAMETERS
    return prepare({**source, "type": "object"}, bool(function.get("strict")))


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
                types = set(TYPES).intersection(*map(_types, parts))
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
        enums = [[value for value in enum if self.type in _types_of(value)] for enum in self.each("enum")]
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


def _types_of(value: Any) -> set[str]:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return {"integer", "number"} if value % 1 == 0 else {"number"}
    return {"null" if value is None else "boolean" if isinstance(value, bool) else "string"}


def _types(node: Node) -> set[str]:
    types = set(node.get("type", TYPES))
    return types | {"integer"} if "number" in types else types


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0


def _is_plain_range(node: Node) -> bool:
    """Whether a scalar has only whole bounds, in order. Most do, and llguidance takes 1 ms to ask."""
    low, high = ("minLength", "maxLength") if node.get("type") == "string" else ("minimum", "maximum")
    floor, ceiling = (0, 2**31) if low == "minLength" else (-MAX_BOUND, MAX_BOUND)
    least, most = node.get(low, floor), node.get(high, ceiling)
    whole = type(least) is int and type(most) is int
    return node.keys() <= {"type", low, high} and whole and floor <= least <= most <= ceiling


def _exactly(values: list[Any]) -> Node:
    """An `enum`. Its arrays and objects are spelled out as schemas, so that any syntax can write them."""
    scalars = [value for value in values if not isinstance(value, list | dict)]
    branches: list[Node] = [{"enum": scalars}] if scalars else []
    for value in values:
        if isinstance(value, list):
            items = {"prefixItems": [_exactly([each]) for each in value]} if value else {}
            branches.append({"type": ["array"], "minItems": len(value), "maxItems": len(value)} | items)
        elif isinstance(value, dict):
            members = {key: _exactly([each]) for key, each in value.items()}
            closed = {"required": list(value), "additionalProperties": NOTHING}
            branches.append({"type": ["object"], "properties": members} | closed)
    return {"enum": scalars} if len(scalars) == len(values) else {"anyOf": branches}


def _modern(source: Node) -> Node:
    """With the spellings of drafts 4 to 7 replaced."""
    source = dict(source)
    if isinstance(source.get("items"), list):
        source["prefixItems"], source["items"] = source["items"], source.get("additionalItems", True)
    elif "prefixItems" in source:
        source.setdefault("items", source.get("additionalItems", True))
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(source.get(exclusive), bool) and source.pop(exclusive) and bound in source:
            source[exclusive] = source.pop(bound)
    return source


def _drop_contradictions(node: Node) -> None:
    """Removes what no value could meet beside the rest of `node`: the slips of schemas written by hand."""
    if "enum" in node and not any(_types_of(value) & _types(node) for value in node["enum"]):
        del node["enum"]
    if node.get("additionalProperties") == NOTHING and "patternProperties" not in node and "required" in node:
        node["required"] = [key for key in node["required"] if key in node.get("properties", {})]
    for noun in ("Items", "Properties"):
        if node.get(f"min{noun}", 0) > node.get(f"max{noun}", math.inf):
            del node[f"max{noun}"]


class _Reader:
    def __init__(self, source: Node, strict: bool) -> None:
        self._source = source
        self._document = Document(strict)
        self._id_keyword = "id" if "draft-04" in str(source.get("$schema")) else "$id"
        self._resources: dict[str, Any] = {"": source}
        """Schemas by their `$id` or anchor."""
        self._bases: dict[int, str] = {}
        """The URI that a schema's `$ref` is relative to, by the schema's `id()`."""
        self._refs: dict[int, str] = {}
        self._unread: list[tuple[str, Any, str]] = []
        self._one_ofs: list[tuple[Node, Node, str]] = []
        self._leaves: dict[str, Node] = {}

    def read(self) -> Schema:
        document = self._document
        self._index(self._source, "")
        document.root = self._node(self._source, "#")
        while self._unread:
            ref, source, path = self._unread.pop()
            document.targets[ref] = self._node(source, path)
        checked: set[str] = set()
        for ref, target in document.targets.items():
            self._cut_loops(target, (ref,), checked)
        for node, union, path in self._one_ofs:
            if document.strict and self._overlap(node, union):
                document.refuse_if_strict("oneOf", f"at {path}, whose branches may overlap,")
        return document.all_of([document.root])

    def _node(self, source: Any, path: str) -> Node:
        self._document.spend()
        if not isinstance(source, dict):
            if not isinstance(source, bool) and self._document.strict:
                raise SchemaError(f"{path} is not a schema")
            return NOTHING if source is False else {}
        base, source, node = self._bases[id(source)], _modern(source), dict[str, Any]()
        for keyword in sorted(source, key=lambda keyword: keyword != "type"):
            if not self._take(node, keyword, source, path, base):
                self._document.refuse_if_strict(keyword, f"at {path}")
        for kind, keywords in (("string", TEXTUAL), ("integer", NUMERIC)):
            if kind in _types(node):
                kind = "number" if kind == "integer" and "number" in _types(node) else kind
                node |= self._scalar_keywords(kind, {k: source[k] for k in keywords if k in source}, path)
        if not self._document.strict:
            _drop_contradictions(node)
        if node.keys() <= {"type", "enum", *TEXTUAL, *NUMERIC}:  # Equal leaves share their rules.
            return self._leaves.setdefault(json.dumps(node), node)
        return node

    def _take(self, node: Node, keyword: str, source: Node, path: str, base: str) -> bool:
        """Adds a keyword to `node`, if it rules anything out. False if it is malformed or unenforceable."""
        value, here = source[keyword], f"{path}/{keyword}"
        if keyword in ONLY_FOR and ONLY_FOR[keyword] not in _types(node):
            return True
        match keyword:
            case "type":
                names = value if isinstance(value, list) else [value]
                if not names or not all(name in TYPES for name in names):
                    return False
                node[keyword] = names
            case "const" | "enum":
                values = [value] if keyword == "const" else value
                if not isinstance(values, list):
                    return False
                exact = _exactly(values)
                if "enum" in exact and "enum" not in node:
                    node |= exact
                else:
                    node.setdefault("allOf", []).append(exact)
            case "$ref":
                if not isinstance(value, str) or (ref := self._ref(value, base)) is None:
                    return False
                node[keyword] = ref
            case "allOf" | "anyOf" | "oneOf" | "prefixItems":
                if not isinstance(value, list):
                    return False
                if keyword in ("anyOf", "oneOf"):  # zod 3 writes `undefined` as a branch that nothing fits.
                    value = [False if each == {"not": {}} else each for each in value]
                if not (nodes := [self._node(each, f"{here}/{index}") for index, each in enumerate(value)]):
                    return keyword in ("allOf", "prefixItems")
                if keyword == "oneOf":
                    self._one_ofs.append((node, union := {"anyOf": nodes}, path))
                    node.setdefault("allOf", []).append(union)
                else:
                    node.setdefault(keyword, []).extend(nodes)
            case "items" | "additionalProperties":
                node[keyword] = self._node(value, here)
            case "properties" | "patternProperties":
                if not isinstance(value, dict):
                    return False
                node[keyword] = {key: self._node(each, f"{here}/{key}") for key, each in value.items()}
                if keyword == "patternProperties":
                    return self._drop_bad_patterns(node, source)
            case "required":
                if not isinstance(value, list) or not all(isinstance(key, str) for key in value):
                    return False
                node[keyword] = value
            case "minItems" | "maxItems" | "minProperties" | "maxProperties":
                if not _is_count(value):
                    return False
                node[keyword] = int(value)
            case "discriminator":  # OpenAPI's. pydantic needs the tag even where the tag has a default.
                tag = value.get("propertyName") if isinstance(value, dict) else None
                if isinstance(tag, str) and "oneOf" in source:
                    node.setdefault("allOf", []).append({"required": [tag]})
            case "uniqueItems":
                return not value or source.get("maxItems") in (0, 1)
            case "propertyNames":
                return self._node(value, here) in ({"type": ["string"]}, {})
            case "contains":
                return source.get("minContains") == 0 and "maxContains" not in source
            case "if":
                return all(source.get(branch, True) in (True, {}) for branch in ("then", "else"))
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return isinstance(value, dict) and all(each in (True, {}, []) for each in value.values())
            case "unevaluatedItems":
                return value in (True, {}) or "items" in source
            case "unevaluatedProperties":
                return value in (True, {}) or "additionalProperties" in source
            case "not":
                return value is False
            case "$dynamicRef" | "$recursiveRef":
                return False
        return True

    def _drop_bad_patterns(self, node: Node, source: Node) -> bool:
        """True if there were none. A dropped pattern's keys look like additional ones, so any are allowed."""
        patterns = node["patternProperties"]
        bad = [pattern for pattern in patterns if self._document.json_error({"pattern": pattern})]
        for pattern in bad:
            del patterns[pattern]
            node["additionalProperties"], source["additionalProperties"] = {}, True
        return not bad

    def _scalar_keywords(self, kind: str, given: Node, path: str) -> Node:
        """The keywords of `given` that llguidance takes. Unless the schema is strict, they must all agree."""
        for keyword, value in list(given.items()):
            if keyword == "format" and value in FREE_FORMATS:
                del given[keyword]
            elif keyword.lower().endswith("maximum") and type(value) in (int, float):
                given[keyword] = min(value, MAX_BOUND)
            elif keyword.lower().endswith("minimum") and type(value) in (int, float):
                given[keyword] = max(value, -MAX_BOUND)
            elif keyword.endswith("Length") and _is_count(value):
                given[keyword] = int(value)

        def compiles(keywords: Node) -> bool:
            error = self._document.json_error({"type": kind} | keywords)
            return not error or (self._document.strict and "Unsatisfiable" in error)

        if not given or compiles(given):
            return given
        kept: Node = {}
        for keyword, value in given.items():
            if compiles(kept | {keyword: value}):
                kept[keyword] = value
            elif keyword != "format" or "pattern" not in given:  # zod 4 names each pattern with a format.
                self._document.refuse_if_strict(keyword, f"at {path}")
        return kept

    def _index(self, source: Any, base: str) -> None:
        if isinstance(source, dict):
            if isinstance(name := source.get(self._id_keyword), str):
                uri, _, anchor = name.partition("#")
                with suppress(ValueError):
                    base = urljoin(base, uri)
                self._resources.setdefault(f"{base}#{anchor}" if anchor else base, source)
            if isinstance(name := source.get("$anchor", source.get("$dynamicAnchor")), str):
                self._resources[f"{base}#{name}"] = source
            self._bases[id(source)] = base
        for each in source.values() if isinstance(source, dict) else source:
            if isinstance(each, dict | list):
                self._index(each, base)

    def _ref(self, reference: str, base: str) -> str | None:
        """The prepared spelling of a `$ref`. None if it leads nowhere, or out of the schema."""
        uri, _, fragment = reference.partition("#")
        anchor, *steps = unquote(fragment).split("/")
        try:
            target = self._resources[urljoin(base, uri) + (f"#{anchor}" if anchor else "")]
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        if id(target) not in self._refs:
            self._refs[id(target)] = f"#/$defs/{len(self._refs)}"
            self._unread.append((self._refs[id(target)], target, reference))
        return self._refs[id(target)]

    def _cut_loops(self, node: Node, trail: tuple[str, ...], checked: set[str]) -> None:
        """Removes each `$ref` that leads back to itself without entering an array or an object."""
        if (ref := node.get("$ref")) in trail:
            self._document.refuse_if_strict("$ref", "that is defined by itself")
            del node["$ref"]
        elif ref is not None and ref not in checked:
            self._cut_loops(self._document.targets[ref], (*trail, ref), checked)
            checked.add(ref)
        for branch in (*node.get("allOf", ()), *node.get("anyOf", ())):
            self._cut_loops(branch, trail, checked)

    def _overlap(self, node: Node, union: Node) -> bool:
        """Whether a value of `node` might fit two branches of its `oneOf`."""
        rest = node | {"allOf": [each for each in node["allOf"] if each is not union]}
        branches = [self._document.all_of([rest, branch]) for branch in union["anyOf"]]
        # Constants and tagged objects can be told apart without trying every pair.
        shapes = [shape for branch in branches for shape in branch.shapes]
        if _distinct(shapes):
            return False
        if all(shape.type == "object" for shape in shapes) and union_tag(shapes) is not None:
            return False
        return any(self._document.all_of(a.nodes + b.nodes).possible() for a, b in combinations(branches, 2))


def union_tag(objects: list[Shape]) -> str | None:
    """A key that all of `objects` require, and whose constant tells them apart."""
    for key in objects[0].required:
        if all(key in shape.required for shape in objects) and _distinct(
            [each for shape in objects for each in shape.member(key).shapes]
        ):
            return key
    return None


def _distinct(shapes: list[Shape]) -> bool:
    """Whether each shape is a list of constants, and no constant is in two of them."""
    values = [(isinstance(value, bool), value) for shape in shapes for value in shape.values or ()]
    return all(shape.values for shape in shapes) and len(set(values)) == len(values)
