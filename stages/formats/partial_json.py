"""Passes on a JSON value as a model writes it, and repairs it if it is slightly wrong.

What has been sent cannot be taken back, so text is sent only once it is sure to stay. A comma or a closing
quote waits for what follows it. After a flaw, everything waits for the end, where json-repair reads it.
"""

import enum
import json
from contextlib import suppress
from typing import Self

import json_repair
import msgspec
import regex

SPACE = " \t\r\n"
MAX_HELD = 1 << 16
"""The most characters that may wait for what follows them."""
MAX_REPAIR_LENGTH = 4096
"""The longest text to repair, in characters. A well-formed string or number counts for only a few."""
MAX_REPAIR_MARKS = 64
"""The most opening brackets and stray quotes. json-repair may read the rest of the text again for each."""
MAX_REPAIR_WORK = 1 << 16
"""The limit on the length times the marks."""

_CLOSERS = {"{": "}", "[": "]"}
_ESCAPE = regex.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_STRING_PART = regex.compile(rf"""({_ESCAPE.pattern})|\\?(')|["\\\x00-\x1f]""")
_SCALAR = regex.compile(
    r"""[{\[,:]\s*+\K"""
    r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?)"""
    r"""(?=\s*+(?:[,:}\]]|\Z))""",
    regex.DOTALL,
)
_PLACEHOLDER = regex.compile(r'(?<!\\)"_[0-9]+_"')
_PUNCTUATION = regex.compile(r"""\\[nrt]|[\s{}\[\](),:"'\\]""")


class JsonScanner(msgspec.Struct):
    """Follows the strings and brackets of JSON, valid or not."""

    brackets: str = ""
    """The brackets that are open."""
    quote: str = ""
    """The quote that began the open string."""
    escaped: bool = False
    last: str = ""
    """The latest character outside strings that is not white space."""

    def ends_with(self, char: str) -> bool:
        """Take a character, and say whether it closes the outermost bracket or string."""
        if self.escaped:
            self.escaped = False
        elif self.quote:
            self.escaped = char == "\\"
            if char == self.quote:
                self.quote = ""
                return not self.brackets
        elif char not in SPACE:
            if char == '"' or (char == "'" and self.last in "{[,:"):
                self.quote = char
            elif char in "{[":
                self.brackets += char
            elif char in "}]":
                self.brackets = self.brackets[:-1]
            self.last = char
            return char in "}]" and not self.brackets
        return False


class _State(enum.IntEnum):
    VALID = enum.auto()
    FLAWED = enum.auto()
    UNREADABLE = enum.auto()


class JsonStream(msgspec.Struct, kw_only=True):
    repairs: bool
    """If false, an object is passed on as it is."""
    openers: str = "{"
    """The brackets that the value may begin with."""
    scan: JsonScanner = msgspec.field(default_factory=JsonScanner)
    state: _State = _State.VALID
    held: str = ""
    sent_brackets: str = ""
    sent_last: str = ""
    """Where the sent text stands: after a bracket, a colon or a whole value (`]`), or in a string (`"`)."""
    done: bool = False

    @classmethod
    def unreadable(cls, in_object: bool) -> Self:
        """Passes on an object as it is, or the rest of one, and is never whole."""
        scan = JsonScanner(brackets="{" * in_object, last="{")
        return cls(repairs=False, scan=scan, state=_State.UNREADABLE)

    @property
    def whole(self) -> bool:
        return self.done and self.state is _State.VALID

    def push(self, char: str) -> str:
        """Take a character, and return the text that can be sent."""
        scan = self.scan
        if not scan.last and char not in self.openers:
            if char in SPACE:
                return ""
            self.state = _State.FLAWED
        was_quoted, before = scan.quote, scan.last
        closes = scan.ends_with(char)
        if self.state is _State.UNREADABLE or (self.state is _State.VALID and not self.repairs):
            self.done = closes
            return char
        self.held += char
        text = ""
        if self.state is _State.FLAWED:
            pass
        elif was_quoted:
            text = self._send_string() if scan.quote and self.sent_last == '"' and self.held[0] != '"' else ""
        elif char in "{[}]:," or (char == '"' and (before == ":" or scan.brackets[-1] == "[")):
            text = self._send_if_valid(char)
        if closes:
            self.done = True
            return text if self.state is _State.VALID else self.close(ended=True)
        if len(self.held) > MAX_HELD:
            self.state = _State.UNREADABLE
            return self._take()
        return text

    def close(self, *, ended: bool) -> str:
        """The rest of the value. It is repaired only if the model `ended` it, and was not cut short."""
        self.done, text = True, self._take()
        may_repair = ended and not self.scan.quote and self.state is not _State.UNREADABLE
        rest = self._repaired(text) if may_repair else None
        self.state = _State.UNREADABLE if rest is None else _State.VALID
        return text if rest is None else rest

    def _take(self) -> str:
        text, self.held = self.held, ""
        return text

    def _send_string(self) -> str:
        """A raw line break or an unknown escape has only one meaning, so the stream need not stop for it."""
        held = self.held
        if held[0] != "\\":
            return self._take() if held >= " " else escape(self._take())
        match = _ESCAPE.fullmatch(held, partial=True)
        return "" if match and match.partial else _string_body(self._take())

    def _send_if_valid(self, char: str) -> str:
        """At a punctuation mark, a JSON parser judges what is held, between a stub and an ending."""
        if self.sent_brackets:
            bracket = self.sent_brackets[-1]
            text = _stub(bracket, self.sent_last) + self.held
            if char == ",":
                text = text[:-1]
            if char not in "}]":
                text += {"{": "}", "[": "]", ":": "0", '"': '"', ",": ""}[char] + _CLOSERS[bracket]
            lacks_value = char == "," and self.sent_last in "{[" and self.held.lstrip(SPACE) == ","
            if lacks_value or not is_json(text):
                self.state = _State.FLAWED
                return ""
        self.sent_brackets, self.sent_last = self.scan.brackets, "]" if char in "}," else char
        text = self._take()
        if char == ",":
            text, self.held = text[:-1], ","
        return text

    def _repaired(self, held: str) -> str | None:
        if not self.scan.last or (held[:1] in ('"', "'") and not self.sent_brackets):
            # Some models quote their arguments, or leave them out.
            inner = (unquote(held) or "").strip(SPACE) if held else ""
            if not inner:
                return None if held[2:].strip(SPACE) else "{}"
            if inner[0] in self.openers and is_json(inner):
                return inner
            held = inner
        if not self.repairs:
            return None
        stub = _stub(self.sent_brackets, self.sent_last)
        text = repair(stub + held)
        if text is None or not text.startswith(stub) or text[0] not in self.openers:
            return None
        return text[len(stub) :]


def _stub(brackets: str, last: str) -> str:
    """A short text that leaves a parser where the sent text does."""
    nested = brackets.replace("{", '{"k":')
    return nested.removesuffix('"k":') if last == "{" else nested + {'"': '"x', "]": "[]"}.get(last, "")


def repair(text: str) -> str | None:
    """Compact JSON with the same keys and values, or None if json-repair would lose or invent any.

    The library also trims and rewrites strings that are right, so it sees those only as placeholders.
    """
    scalars: dict[str, str] = {}

    def set_aside(match: regex.Match[str]) -> str:
        scalar, placeholder = match[0], f'"_{len(scalars)}_"'
        scalars[placeholder] = f'"{_string_body(scalar[1:-1])}"' if scalar[0] in "\"'" else scalar
        return placeholder

    outline = _SCALAR.sub(set_aside, text)
    length, marks = len(outline), sum(map(outline.count, "{[(\"'\u201c\u201d")) - 2 * len(scalars)
    if length > MAX_REPAIR_LENGTH or marks > MAX_REPAIR_MARKS or length * marks > MAX_REPAIR_WORK:
        return None
    try:
        repaired = msgspec.json.encode(json_repair.loads(outline, skip_json_loads=True)).decode()
    except Exception:  # json-repair promises nothing narrower.
        return None
    invents = regex.search(r'[:\[,]""[,\]}]', repaired)
    if invents or _substance(repaired) != _substance(outline):
        return None
    if _PLACEHOLDER.findall(repaired) != list(scalars):  # What looked like a scalar was part of a string.
        return None
    restored: str = _PLACEHOLDER.sub(lambda match: scalars[match[0]], repaired)
    return restored if is_json(restored) else None  # A number may have been taken for a key.


def _substance(text: str) -> str:
    return str(_PUNCTUATION.sub("", text)).lower().replace("none", "null")


def _string_body(text: str) -> str:
    """What stood between quotes of either kind, as JSON has it between double quotes."""
    return str(_STRING_PART.sub(lambda match: match[1] or match[2] or escape(match[0]), text))


def unquote(text: str) -> str | None:
    """The string that `text` spells, in quotes of either kind."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(f'"{_string_body(text[1:-1])}"', type=str)
    return None


def escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
