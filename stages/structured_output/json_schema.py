"""Reads a caller's JSON schema, in any draft, down to the keywords that a grammar can enforce.

`prepare` drops what rules nothing out. Any other keyword that cannot be enforced is an error in a strict
schema, and is skipped in the rest. The result is a `Schema`, which `LarkBuilder` turns into Lark.
"""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations
from typing import Any
from urllib.parse import unquote, urljoin

from tokenbus.stages.structured_output.schema import (
    MAX_BOUND,
    NOTHING,
    NUMERIC,
    TEXTUAL,
    TYPES,
    Document,
    Node,
    Schema,
    SchemaError,
    allowed_types,
    are_distinct,
    types_of,
    union_tag,
)

ONLY_FOR = {
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"), "array"),
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties", "propertyNames"), "object"),
    **dict.fromkeys(("required", "minProperties", "maxProperties"), "object"),
}
FREE_FORMATS = ("binary", "password")
NO_PARAMETERS = {"additionalProperties": False}


def prepare(source: Mapping[str, Any], strict: bool) -> Schema:
    return _Reader(dict(source), strict).read()


def prepare_arguments(function: Mapping[str, Any]) -> Schema:
    """The schema of a call's arguments, from OpenAI's function object. It admits only objects."""
    source = function.get("parameters") or NO_PARAMETERS
    return prepare({**source, "type": "object"}, bool(function.get("strict")))


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0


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
    if "enum" in node and not any(types_of(value) & allowed_types(node) for value in node["enum"]):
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
            if kind in allowed_types(node):
                kind = "number" if kind == "integer" and "number" in allowed_types(node) else kind
                node |= self._scalar_keywords(kind, {k: source[k] for k in keywords if k in source}, path)
        if not self._document.strict:
            _drop_contradictions(node)
        if node.keys() <= {"type", "enum", *TEXTUAL, *NUMERIC}:  # Equal leaves share their rules.
            return self._leaves.setdefault(json.dumps(node), node)
        return node

    def _take(self, node: Node, keyword: str, source: Node, path: str, base: str) -> bool:
        """Adds a keyword to `node`, if it rules anything out. False if it is malformed or unenforceable."""
        value, here = source[keyword], f"{path}/{keyword}"
        if keyword in ONLY_FOR and ONLY_FOR[keyword] not in allowed_types(node):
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
        if are_distinct(shapes):
            return False
        if all(shape.type == "object" for shape in shapes) and union_tag(shapes) is not None:
            return False
        return any(self._document.all_of(a.nodes + b.nodes).possible() for a, b in combinations(branches, 2))
