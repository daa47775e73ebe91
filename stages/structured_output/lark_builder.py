r"""Builds Lark rules for the values of a schema, with an object's members in any order.

llguidance's `%json` holds members to the schema's order, so a model that writes a later one first can
never go back for an optional earlier one. These rules keep a bit for each key that has been written.

One builder serves a whole grammar. Each method returns a Lark expression, to be used in a rule of yours,
and `lark` returns the definitions, to be appended to yours. Their names begin with `s_` or `S_`.

    rules = LarkBuilder(spell)
    schema = prepare_arguments(function)

    # {"city": "Oslo", "days": 2}
    arguments = rules.value(schema)

    # {city:<q>Oslo<q>,days:2}
    arguments = rules.value(schema, Syntax(quote="<q>", bare_key=r"[^\s:,{}]+"))

    # <key=city>Oslo</key>\n<key=days>2</key>
    def member(key: str, value: Schema) -> str:
        return f'"<key=" {key} ">" {rules.raw(value, "</key>")}'

    arguments = rules.members(schema, member, separator=r'"\n"', syntax=Syntax(bare_key=r"[^>\n]+"))

    grammar = f"start: {arguments}\n{rules.lark()}"

A method raises `SchemaError` if nothing fits its schema, or if a strict one cannot be enforced.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from tokenbus.stages.structured_output.schema import NOTHING, Node, Schema, SchemaError, Shape, union_tag

Member = Callable[[str, Schema], str]
"""Writes one member in Lark, given a Lark expression for its key and the schema of its value."""

# One optional space after a comma or colon, and no other, so JSON cannot run away in white space.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
COMMA, COLON = "S_COMMA", "S_COLON"
ANY_TEXT = "(?s:.*)"
ANY_BYTES = r"(~/[^\s\S]/)"
"""For use under `~`, where llguidance sees at once that no text is left. With `ANY_TEXT`, which is only
valid UTF-8, it would search every remaining length of a bounded string, and run out of fuel."""
PLAIN_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
CONSTANTS: dict[str, tuple[bool | None, ...]] = {"null": (None,), "boolean": (True, False)}
STATE_BITS = 64
"""The width of a Lark rule's parameter."""

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?([zZ]|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = r"[\da-fA-F]"
_URI_TEXT = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _hextets(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}", *(f"{_hextets(n)}::{_hextets(7 - n)}" for n in range(8))]
    ),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:(//\[[\da-fA-F:.]+\])?{_URI_TEXT}(#{_URI_TEXT})?",
}
"""For raw strings. llguidance offers its own only inside JSON's quotes."""


class Syntax(NamedTuple):
    """How keys and strings are written, at any depth. All else is as in JSON."""

    quote: str | None = None
    """The tag on both sides of a raw string, which has no escapes. None for JSON's strings."""
    bare_key: str | None = None
    """If keys have no quotes, a regex for one that the schema does not list. It must not match a colon."""
    key_part: str | None = None
    """A regex for what may follow each colon inside such a key, as in `og:title`."""
    max_key_length: int | None = None
    """For such a key too. Not beside `patternProperties`, where llguidance would search every length."""


JSON = Syntax()


def quoted(text: str) -> str:
    """A literal in Lark, which spells one as JSON does."""
    return json.dumps(text, ensure_ascii=False)


class LarkBuilder:
    def __init__(self, spell: Callable[[str], str] = quoted, any_order: bool = True) -> None:
        """Without `any_order`, JSON is left to `%json`. That is for schemas too large for these rules."""
        self._spell = spell
        self._any_order = any_order
        self._lines = [f"{COMMA}: /, ?/", f"{COLON}: /: ?/"]
        self._names: dict[Any, str] = {}
        self._unwritten: list[tuple[str, Schema, Syntax]] = []

    def value(self, schema: Schema, syntax: Syntax = JSON) -> str:
        """One value. A JSON object whose properties are all required keeps their order, except in a union."""
        if (schema, syntax) not in self._names:
            name = self._names[schema, syntax] = f"s_{len(self._names)}"
            self._unwritten.append((name, schema, syntax))
        return self._names[schema, syntax]

    def members(self, schema: Schema, member: Member, separator: str = "", *, syntax: Syntax) -> str:
        """An object's members in any order, with the Lark expression `separator` between them.

        The `bare_key` of `syntax` must not match the character that follows a key. The result matches the
        empty text if no member is required.

        A union's tag comes first. The lexer takes the longest match, so before the tag it would read
        one branch's number as another's raw string, and thereby choose the branch.
        """
        objects = [shape for shape in schema.shapes if shape.type == "object"]
        tag = union_tag(objects) if len(objects) > 1 else None
        return self._rule(_either([self._members(each, member, separator, syntax, tag) for each in objects]))

    def raw(
        self, schema: Schema, closer: str, python_literals: bool = False, reserved: Sequence[str] = ()
    ) -> str:
        """A value and then the tag `closer`. A string is raw text, and any other value is JSON.

        A string cannot contain the tag, with or without the white space that `closer` has around it,
        nor any of `reserved`.
        With `python_literals`, the whole value may also be `True`, `False` or `None`.
        """
        strings = [shape for shape in schema.shapes if shape.type == "string"]
        others = [shape for shape in schema.shapes if shape.type != "string"]
        options = self._shapes(others, JSON)
        for shape in others if python_literals else ():
            constants = CONSTANTS.get(shape.type, ())
            options += [f'"{each}"' for each in constants if shape.values is None or each in shape.values]
        closed = [f"{self._rule(_either(options))} {self._spell(closer)}"] if options else []
        return self._rule(_either(closed + ([self._text(strings, closer, reserved)] if strings else [])))

    def named(self, expression: str) -> str:
        """A short name for an expression that would otherwise be repeated."""
        return self._rule(expression)

    def lark(self) -> str:
        """The definitions of all that the other methods have returned."""
        while self._unwritten:
            name, schema, syntax = self._unwritten.pop()
            whole = self._as_json(schema) if syntax == JSON else None
            body = _json(whole) if whole is not None else _either(self._shapes(schema.shapes, syntax))
            self._lines.append(f"{name}: {body}")
        return "\n".join(self._lines) + "\n"

    def _rule(self, body: str, prefix: str = "s") -> str:
        if (prefix, body) not in self._names:
            name = self._names[prefix, body] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{name}: {body}")
        return self._names[prefix, body]

    def _terminal(self, body: str) -> str:
        return self._rule(body, "S")

    def _as_json(self, schema: Schema) -> Node | None:
        """The schema for `%json`, if that does as well. Only a root brings `$defs`, so none is repeated."""
        document = schema.document
        if len(schema.nodes) != 1:
            return None if schema.nodes else {}
        node = schema.nodes[0]
        if node is not document.root:
            return node if all(_keeps_order(each) and "$ref" not in each for each in _walk(node)) else None
        nodes = (each for top in (node, *document.targets.values()) for each in _walk(top))
        if self._any_order and not all(map(_keeps_order, nodes)):
            return None
        return node | {"$defs": {ref.rpartition("/")[2]: each for ref, each in document.targets.items()}}

    def _shapes(self, shapes: list[Shape], syntax: Syntax) -> list[str]:
        # In a union, a fixed order would let the first key that the model writes choose the branch.
        may_keep_order = syntax == JSON and sum(shape.type == "object" for shape in shapes) == 1
        options, scalars, strings = [], [], []
        for shape in shapes:
            if shape.type == "object":
                options.append(self._object(shape, syntax, may_keep_order))
            elif shape.type == "array":
                options.append(self._array(shape, syntax))
            elif shape.type == "string" and syntax.quote is not None:
                strings.append(shape)
            else:
                scalars.append(shape.scalar)
        if strings and syntax.quote is not None:
            options.append(f"{self._spell(syntax.quote)} {self._text(strings, syntax.quote)}")
        return options + ([self._rule(_json({"anyOf": scalars}))] if scalars else [])

    def _array(self, shape: Shape, syntax: Syntax) -> str:
        least, most = shape.limits("Items")
        items = []
        for index in range(shape.prefix_length + 1):
            if index == most or not shape.item(index).possible():
                most = index
                break
            items.append(self.value(shape.item(index), syntax))
        if not items:
            return '"[" "]"'
        tail = ""
        if len(items) > shape.prefix_length:  # The last of `items` repeats.
            count = len(items)
            tail = _repeat(f"{COMMA} {items[-1]}", max(least - count, 0), most and most - count)
        for index in reversed(range(len(items))):
            tail = f"{COMMA if index else ''} {items[index]} {tail}"
            tail = tail if index < least else self._rule(f'{tail} | ""')
        return f'"[" {tail} "]"'

    def _object(self, shape: Shape, syntax: Syntax, may_keep_order: bool) -> str:
        def member(key: str, schema: Schema) -> str:
            # Lexemes as `%json` has them. The lexer takes the longest, so others would outrun its objects.
            return f"{key} {COLON} {self.value(schema, syntax)}"

        if not (may_keep_order and 0 < len(shape.keys) == len(shape.required)):
            return f'"{{" {self._members(shape, member, COMMA, syntax)} "}}"'
        body = f" {COMMA} ".join(member(_key(key, syntax), shape.member(key)) for key in shape.keys)
        if other := self._other_member(shape, [], member, syntax):
            body += " " + _repeat(f"{COMMA} {other}", *_optional_limits(shape))
        return f'"{{" {body} "}}"'

    def _members(
        self, shape: Shape, member: Member, separator: str, syntax: Syntax, first: str | None = None
    ) -> str:
        """A rule whose parameter has a bit for each key, and a count of optional members if need be."""
        name = self._names[object()] = f"s_{len(self._names)}"
        least, most = _optional_limits(shape)
        width = STATE_BITS - max(least, most or 0).bit_length()
        count = f"[{width}:{STATE_BITS}]" if width < STATE_BITS else None
        required = [key for key in shape.keys if key in shape.required]
        required.sort(key=lambda key: key != first)
        optional = [key for key in shape.keys if key not in shape.required and shape.member(key).possible()]
        # Required keys that are too many for a bit each keep their order among themselves, by a counter.
        in_order = len(required) > width
        used = len(required).bit_length() if in_order else len(required)
        optional, untracked = optional[: width - used], optional[width - used :]
        other = None if most == 0 else self._other_member(shape, untracked, member, syntax)
        # A loop where nothing is counted. Each turn of a recursion would make every later mask slower.
        others = f"({separator} {other})*" if other and not count else ""
        others = others and self._rule(others)

        def step(key: str, update: str, condition: str) -> str:
            spelled = member(_key(key, syntax), shape.member(key))
            return f"{spelled} {others} {name}::{update} %if {condition}"

        musts = [
            step(key, f"incr([0:{used}])", f"eq([0:{used}], {index})")
            if in_order
            else step(key, f"set_bit({index})", f"bit_clear({index})")
            for index, key in enumerate(required)
        ]
        mays = [step(key, f"set_bit({bit})", f"bit_clear({bit})") for bit, key in enumerate(optional, used)]
        mays = [] if most == 0 else mays + ([f"{other} {name}::_"] if other and count else [])
        if not musts and not mays:
            return self._rule(f'"" | {other} {others}' if other else '""')

        complete = [f"ge({count}, {least})"] if least else []
        if required:
            complete.append(f"eq([0:{used}], {len(required)})" if in_order else f"is_ones([0:{used}])")
        for rule, lead in ((f"{name}_first", ""), (name, separator)):
            if first is not None and rule != name:
                self._lines.append(f"{rule}::_: {musts[0]}")
                continue
            options = [f"{lead} {each}" for each in mays]
            if options and count:
                self._lines.append(f"{rule}_counted::_: {_either(options)}")
                room = [] if most is None else [f"lt({count}, {most})"]
                options = [f"{rule}_counted::incr({count}){_provided(room)}"]
            options += [f"{lead} {each}" for each in musts]
            options += [f"{other} {others} {name}::_"] if others and rule != name else []
            self._lines.append(f'{rule}::_: ""{_provided(complete)} | {_either(options)}')
        return self._rule(f"{name}_first::0x0")

    def _other_member(self, shape: Shape, keys: list[str], member: Member, syntax: Syntax) -> str | None:
        """A member whose key has no bit: one of `keys`, or an unlisted one. None if there is no such member.

        Nothing stops such a key from being repeated. Only a fixed order could, and that would lose values.
        """
        by_schema: dict[Schema, list[str]] = {}
        for key in keys:
            by_schema.setdefault(shape.member(key), []).append(_key(key, syntax))
        options = [member(self._terminal(_either(each)), schema) for schema, each in by_schema.items()]
        options += self._unlisted(shape, member, syntax)
        return self._rule(_either(options)) if options else None

    def _unlisted(self, shape: Shape, member: Member, syntax: Syntax) -> list[str]:
        """Members whose keys the schema does not list. No such key may match two `patternProperties`."""
        # No key has two spellings, so none can pass for an unlisted one, or slip by a pattern.
        escape = "" if shape.patterns else r'|\\["\\bfnrt]'
        text = _regex(syntax.bare_key or f"({PLAIN_CHARACTER}{escape})*")
        quote = "" if syntax.bare_key else quoted('"')
        # A lexeme cannot tell a key's own colon from the one before its value, so each part is a lexeme.
        # Only the first part is compared with patterns and listed keys.
        parts = ""
        if syntax.key_part and not shape.patterns and not any(":" in key for key in shape.keys):
            parts = self._rule(f"({COLON} {self._terminal(_regex(syntax.key_part))})*")
        members = []
        for pattern in (None, *shape.patterns):
            if (schema := shape.unlisted(pattern)).possible():
                terms = [text]
                if syntax.max_key_length and not shape.patterns:
                    terms.append(f"/(?s:.){{0,{syntax.max_key_length}}}/")
                for each in shape.patterns:
                    terms += [("" if each == pattern else "~") + term for term in _search(shape, each)]
                key = f"{quote} ({' & '.join(terms)}) {quote}"
                if shape.keys:
                    key = f"({key}) & ~({_either([_key(each, syntax) for each in shape.keys])})"
                members.append(member(f"{self._terminal(key)} {parts}", schema))
        return members

    def _text(self, shapes: list[Shape], closer: str, reserved: Sequence[str] = ()) -> str:
        """A raw string of any of `shapes`, and its closing tag."""
        options = []
        for shape in shapes:
            least, most = shape.limits("Length")
            terms = [f"/(?s:.){{{least},{'' if most is None else most}}}/"]
            terms += [] if shape.values is None else [f"({_either(list(map(quoted, shape.values)))})"]
            terms += [_regex(STRING_FORMATS[name]) for name in shape.each("format") if name in STRING_FORMATS]
            terms += [term for pattern in shape.each("pattern") for term in _search(shape, pattern)]
            options.append(" & ".join(terms))
        tags = _either([quoted(tag) for tag in (closer.strip(), *reserved)])
        text = f"({_either(options)}) & ~({ANY_BYTES} ({tags}) {ANY_BYTES})"
        if (tag := self._spell(closer)) != quoted(closer):
            return f"{self._terminal(text)} {tag}"
        return self._terminal(f"({text}) {tag}")  # One lexeme, or the text would run on into the tag.


def _json(node: Node) -> str:
    schema = _briefly(node) | {"x-guidance": JSON_LAYOUT}
    return f"%json {json.dumps(schema, ensure_ascii=False, separators=(',', ':'))}"


def _briefly(node: Node) -> Node:
    """The same schema with few brackets, since they count toward the limit on a grammar's size."""

    def child(each: Node) -> Node | bool:
        return not each if each in ({}, NOTHING) else _briefly(each)

    brief = dict(node)
    for keyword, value in node.items():
        match keyword:
            case "type" if len(value) == 1:
                brief["type"] = value[0]
            case "enum" if len(value) == 1:
                brief["const"] = brief.pop("enum")[0]
            case "items" | "additionalProperties":
                brief[keyword] = child(value)
            case "allOf" | "anyOf" | "prefixItems":
                brief[keyword] = list(map(child, value))
            case "properties" | "patternProperties" | "$defs":
                brief[keyword] = {name: child(each) for name, each in value.items()}
    return brief


def _walk(node: Node) -> Iterator[Node]:
    yield node
    children = [node[keyword] for keyword in ("items", "additionalProperties") if keyword in node]
    children += [each for keyword in ("allOf", "anyOf", "prefixItems") for each in node.get(keyword, ())]
    for child in (*children, *node.get("properties", {}).values()):
        yield from _walk(child)


def _keeps_order(node: Node) -> bool:
    """Whether `%json` can write this node with nothing lost. It says nothing of the node's children."""
    objects = [
        each
        for each in node.get("anyOf", ())
        if "enum" not in each and "object" in each.get("type", ["object"])
    ]
    return (
        node.get("properties", {}).keys() <= set(node.get("required", ()))
        and len(objects) <= 1
        and not node.get("patternProperties")
        and "allOf" not in node  # llguidance cannot intersect every pair of schemas.
        and (len(node) == 1 or not node.keys() & {"$ref", "anyOf"})
    )


def _optional_limits(shape: Shape) -> tuple[int, int | None]:
    """How many members an object may have beside its required ones."""
    least, most = shape.limits("Properties")
    return max(least - len(shape.required), 0), None if most is None else most - len(shape.required)


def _key(key: str, syntax: Syntax) -> str:
    return quoted(key if syntax.bare_key else quoted(key))


def _either(options: list[str]) -> str:
    if not options:
        raise SchemaError("no value fits the schema")
    return " | ".join(options)


def _repeat(expression: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"({expression}){{{least},{'' if most is None else most}}}"


def _provided(conditions: list[str]) -> str:
    if len(conditions) == 2:
        return f" %if and({', '.join(conditions)})"
    return f" %if {conditions[0]}" if conditions else ""


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, use_ascii='dw')}/"


def _search(shape: Shape, pattern: str) -> list[str]:
    """A terminal for the texts in which `pattern` is found. Empty if the pattern has to be skipped."""
    terminal = _regex(_unanchored(pattern))
    if shape.document.error(terminal):
        shape.document.refuse_if_strict("pattern", quoted(pattern))
        return []
    return [terminal]


def _unanchored(pattern: str) -> str:
    """A regex that matches a whole text if `pattern` matches part of it."""
    branches: list[list[str]] = [[]]  # The atoms of each, with a group as one atom.
    depth = 0
    for piece in re.findall(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        if depth:
            branches[-1][-1] += piece
        elif piece == "|":
            branches.append([])
        else:
            branches[-1].append(piece)
        depth += (piece == "(") - (piece == ")")
    options = []
    for atoms in branches:
        flags = atoms.pop(0) if atoms and re.fullmatch(r"\(\?[a-z]+\)", atoms[0]) else ""
        if len(atoms) == 1 and (group := re.fullmatch(r"\((?:\?:|(?!\?))(.*)\)", atoms[0], re.DOTALL)):
            options.append(f"{flags}({_unanchored(group[1])})")
            continue
        atoms = atoms[1:] if atoms[:1] == ["^"] else [ANY_TEXT, *atoms]
        atoms = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, ANY_TEXT]
        options.append(flags + "".join(atoms))
    return "|".join(options)
