"""Calls whose keys and values stand between XML-like tags. Only the function's schema types a value."""

import enum
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import compress
from operator import or_
from typing import Any

import msgspec
import regex

from tokenbus.stages.formats.base import MAX_TAGS_LENGTH, Function, Spell, ToolFormat
from tokenbus.stages.formats.json_arguments import CallReader, JsonArguments
from tokenbus.stages.formats.partial_json import MAX_HELD, SPACE, JsonStream, escape, is_json
from tokenbus.stages.structured_output.json_schema import prepare_arguments
from tokenbus.stages.structured_output.lark_builder import LarkBuilder, Syntax
from tokenbus.stages.structured_output.schema import Schema, SchemaError, Shape


class Type(enum.IntFlag):
    STRING = 1
    INTEGER = 2
    FRACTION = 4
    BOOLEAN = 8
    NULL = 16
    OBJECT = 32
    ARRAY = 64
    NUMBER = INTEGER | FRACTION
    ANY = 127


OTHER_KEYS = "*"
"""In a table of types, this key stands for the keys that are not listed."""
GIVEN = "\0"
"""In a table of types, KEY + GIVEN + CLUE has the fewer types that are left to KEY in a call with that clue.

A clue is `+KEY` if an argument is present, `-KEY` if it is absent, and `=KEY=TEXT` if it is that constant.
"""
MAX_CONSTANT_LENGTH = 256
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_KEYS = Syntax(bare_key=r"[^\n<>]+", max_key_length=MAX_TAGS_LENGTH // 2)
_LITERALS = {"true": Type.BOOLEAN, "false": Type.BOOLEAN, "null": Type.NULL}
_BRACKETS = {"{": Type.OBJECT, "[": Type.ARRAY}
_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]{0,400})(?P<fraction>(?:\.[0-9]{1,400})?(?:[eE][-+]?[0-9]{1,3})?)")


class _Value(msgspec.Struct, kw_only=True):
    """One argument's value. Its text is held only while it could be of some type other than string."""

    key: str
    types: int
    python: bool
    repairs: bool
    start: str = ""
    """Enough of the text to tell which constant it is."""
    after: str = ""
    """The JSON that follows this value, while the value waits for a clue to its type."""
    held: str = ""
    is_string: bool = False
    stream: JsonStream | None = None
    spoiled: bool = False

    @property
    def in_json_string(self) -> bool:
        return self.stream is not None and bool(self.stream.scan.quote)

    @property
    def is_ambiguous(self) -> bool:
        """Whether the whole text could be a string, and also a value of another type."""
        return bool(self.types & Type.STRING and self.held and self._as_other())

    def push(self, char: str) -> str:
        if len(self.start) <= MAX_CONSTANT_LENGTH:
            self.start += char
        if self.is_string:
            return escape(char)
        if (stream := self.stream) is not None:
            if not stream.done:
                return stream.push(char)
            self.spoiled |= char not in SPACE
            return char if self.spoiled else ""
        held = self.held = self.held + char
        may_be_string = self.types & Type.STRING
        if held[0] in _BRACKETS and (len(held) > MAX_HELD or not may_be_string):
            self.stream, self.held = JsonStream(repairs=self.repairs, openers="{["), ""
            return "".join(map(self.push, held))
        if not may_be_string:
            self.held = held.lstrip(SPACE)
        if len(held) > MAX_HELD or (may_be_string and not self._may_be_other()):
            self.is_string, self.held = True, ""
            return '"' + escape(held)
        return ""

    def close(self) -> str:
        if (stream := self.stream) is not None:
            text = "" if stream.done else stream.close(ended=True)
            self.spoiled |= not stream.whole
            return text
        return '"' if self.is_string else self._as_other() or f'"{escape(self.held)}"'

    def cut(self) -> str:
        if self.stream is not None and not self.stream.done:
            return self.stream.close(ended=False)
        return self.held

    def _may_be_other(self) -> bool:
        held = self.held
        if held[0] in _BRACKETS:
            return bool(self.types & _BRACKETS[held[0]])
        if self.types & Type.NUMBER and _NUMBER.fullmatch(held, partial=True):
            return True
        words = _LITERALS | {word: _LITERALS[same] for word, same in PYTHON_LITERALS.items() if self.python}
        return any(word.startswith(held) and self.types & kind for word, kind in words.items())

    def _as_other(self) -> str | None:
        """What fits none of the schema's types is passed on as what it looks like, for the tool to refuse."""
        is_last_resort = not self.types & Type.STRING
        text = self.held.rstrip(SPACE) if is_last_resort else self.held
        if self.python or is_last_resort:
            text = PYTHON_LITERALS.get(text, text)
        if is_last_resort:
            return text if is_json(text) else None
        if number := _NUMBER.fullmatch(text):
            kind = Type.FRACTION if number["fraction"] else Type.INTEGER
        else:
            kind = _LITERALS.get(text) or _BRACKETS.get(text[:1], Type(0))
        return text if self.types & kind and is_json(text) else None


class XmlArguments(CallReader, kw_only=True, tag="TaggedArguments"):
    types: dict[str, int] = {}
    held: str = ""
    """Text that could be the tags that follow a value."""
    value: _Value | None = None
    clues: list[str] = []
    waiting: list[_Value] = []
    """Values that have ended, from the first whose type a later argument may decide."""
    at_value_start: bool = False
    spoiled: bool = False
    untagged: JsonArguments | None = None
    """The model has written something else in place of the first key. It may be JSON."""

    def expect(self, types: dict[str, int]) -> None:
        self.types = types

    def read(self, form: ToolFormat, char: str) -> str:
        assert isinstance(form, XmlFormat)
        if self.untagged is not None:
            return self._follow(self.untagged, self.untagged.read(form, char))
        if self.at_value_start:
            self.at_value_start = False
            if char == form.padding:
                return ""
        if self.value is not None and self.value.in_json_string and not self.held:
            return self._send(self.value.push(char))
        held, text = self.held + char, ""
        tags = form.first_tags if self.value is None else form.next_tags
        while held and not (match := self._match(tags, held)):
            if self.value is None:
                self.untagged, self.held = JsonArguments(repairs=self.repairs), ""
                return "".join(self.read(form, again) for again in held)
            text += self._send(self.value.push(held[0]))
            held = held[1:]
        self.held = held
        if not held or match is None or match.partial:
            return text
        return text + (self._end() if match["key"] is None else self._begin_value(form, match["key"]))

    def close(self, form: ToolFormat, *, ended: bool) -> str:
        assert isinstance(form, XmlFormat)
        if self.untagged is not None:
            return self._follow(self.untagged, self.untagged.close(form, ended=ended))
        if ended and self.held.strip(SPACE) == ("" if self.value is None else form.value_closer):
            return self._end()
        self.done = True
        return "" if self.value is None else self._release(at_once=True) + self.value.cut()

    def _match(self, tags: regex.Pattern[str], text: str) -> regex.Match[str] | None:
        """Where the closer is missing, only a key that is still to come ends a value. Any other is text."""
        match = tags.fullmatch(text, partial=True) if len(text) <= MAX_TAGS_LENGTH else None
        if match is None or match.partial or match["key"] is None or not match.groupdict().get("unclosed"):
            return match
        is_known = match["key"] in self.types or self.types.keys() <= {OTHER_KEYS}
        return match if is_known and f"+{match['key']}" not in self.clues else None

    def _follow(self, reader: CallReader, text: str) -> str:
        self.done, self.whole, self.unread = reader.done, reader.whole, reader.unread
        return text

    def _end_value(self) -> str:
        assert self.value is not None
        self.clues.append(_constant_clue(self.value.key, self.value.start))
        self.waiting.append(self.value)
        return self._release(at_once=False)

    def _send(self, text: str) -> str:
        """Returns JSON that can be sent now, and keeps what must follow a waiting value."""
        if not self.waiting:
            return text
        self.waiting[-1].after += text
        return self._release(at_once=True) if len(self.waiting[-1].after) > MAX_HELD else ""

    def _release(self, *, at_once: bool) -> str:
        """The JSON of the waiting values. Unless `at_once`, it stops at one that a clue may yet decide."""
        text = ""
        while self.waiting:
            self._narrow(value := self.waiting[0])
            clued = (entry.startswith(value.key + GIVEN) for entry in self.types)
            if not at_once and value.is_ambiguous and any(clued):
                break
            text += self.waiting.pop(0).close() + value.after
            self.spoiled |= value.spoiled
        return text

    def _narrow(self, value: _Value) -> None:
        for clue in self.clues:
            value.types = value.types & self.types.get(value.key + GIVEN + clue, 0) or value.types

    def _begin_value(self, form: "XmlFormat", key: str) -> str:
        before = "{" if self.value is None else self._end_value() + self._send(", ")
        types = self.types.get(key, self.types.get(OTHER_KEYS, Type.ANY))
        self.value = _Value(key=key, types=int(types), python=form.writes_python, repairs=self.repairs)
        self.clues.append(f"+{key}")
        self._narrow(self.value)
        self.held, self.at_value_start = "", True
        return before + self._send(f'"{escape(key)}": ')

    def _end(self) -> str:
        text = "{" if self.value is None else self._end_value()
        if self.waiting:
            self.clues += [
                f"-{key}" for key in self.types if GIVEN not in key and f"+{key}" not in self.clues
            ]
            text += self._release(at_once=True)
        self.done, self.whole = True, not self.spoiled
        return text if self.spoiled else text + "}"


class XmlFormat(ToolFormat):
    reader = XmlArguments
    member: str
    """One argument as the template writes it, with KEY and VALUE as placeholders."""
    first_tags: regex.Pattern[str]
    """What follows the head: the tags before the value of a `key`, or those that end the call."""
    next_tags: regex.Pattern[str]
    """What follows a value: its closer, and then the same as `first_tags`. If the closer may be missing,
    the group `unclosed` matches in its place."""
    value_closer: str
    reserved: tuple[str, ...] = ()
    """Other tags that end a value if the model forgets its closer. A grammar keeps them out of strings."""
    padding: str = ""
    """A character that stands on each side of a value, and is no part of it."""
    writes_python: bool = False
    """Whether `True`, `False` and `None` are the model's usual spellings."""

    def write_arguments(self, arguments: Any) -> str:
        if not isinstance(arguments, Mapping):
            return str(arguments)
        before, between, after = regex.split("KEY|VALUE", self.member)
        return "".join(before + key + between + _text(value) + after for key, value in arguments.items())

    def arguments(self, schema: Schema, rules: LarkBuilder, spell: Spell) -> str:
        closer = self.padding + self.value_closer
        parts = regex.split("KEY|VALUE" + regex.escape(closer), self.member)
        before, between, after = (part and rules.named(self.lark(part, spell)) for part in parts)

        def member(key: str, value: Schema) -> str:
            closed_value = rules.raw(value, closer, self.writes_python, self.reserved)
            return f"{before} {key} {between} {closed_value} {after}"

        return rules.members(schema, member, syntax=_KEYS)

    def types(self, function: Function) -> dict[str, int]:
        table: dict[str, int] = {}
        with suppress(SchemaError, RecursionError):  # Values are then typed by their looks.
            branches = prepare_arguments({**function, "strict": False}).shapes
            for shape in branches:
                members = [(key, shape.member(key)) for key in shape.keys]
                members += [(OTHER_KEYS, shape.unlisted(pattern)) for pattern in (None, *shape.patterns)]
                for key, schema in members:
                    if types := _types(schema.shapes):
                        table[key] = table.get(key, 0) | types
            table |= dict(_narrowed(table, branches))
        return table


def _narrowed(table: dict[str, int], branches: list[Shape]) -> Iterator[tuple[str, int]]:
    """The entries for clues. Only a key that may be a string, or else another type, needs any."""
    keys = [key for key in table if key != OTHER_KEYS]
    mixed = [key for key in keys if table[key] & Type.STRING and table[key] != Type.STRING]
    by_clue = {key: _types_by_clue(key, branches) for key in (keys if mixed and branches[1:] else mixed)}
    # A clue can narrow the types of another key only by ruling out a branch.
    clues = {clue: row for rows in by_clue.values() for clue, row in rows.items() if not all(row)}
    for key in mixed:
        branches[0].document.spend(len(clues))
        present = by_clue[key][f"+{key}"]
        rows = {clue: list(compress(present, row)) for clue, row in clues.items()} | by_clue[key]
        for clue, row in rows.items():
            if (types := reduce(or_, row, 0) & table[key]) not in (0, table[key]):
                yield key + GIVEN + clue, types


def _types_by_clue(key: str, branches: list[Shape]) -> dict[str, list[int]]:
    """For each clue that `key` can give, the types that it has in each branch. 0 rules the branch out."""
    members = [branch.member(key).shapes for branch in branches]
    free = [_types(shape for shape in shapes if shape.values is None) for shapes in members]
    rows = {f"+{key}": list(map(_types, members))}
    rows[f"-{key}"] = [0 if key in branch.required else Type.ANY.value for branch in branches]
    for index, shapes in enumerate(members):
        for shape in shapes:
            for value in shape.values or ():
                rows.setdefault(_constant_clue(key, _text(value)), [*free])[index] |= _types([shape])
    return rows


def _types(shapes: Iterable[Shape]) -> int:
    return reduce(or_, (Type[shape.type.upper()].value for shape in shapes), 0)


def _constant_clue(key: str, text: str) -> str:
    return f"={key}={PYTHON_LITERALS.get(text, text)}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
