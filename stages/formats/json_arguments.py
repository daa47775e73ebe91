"""The readers of a call whose arguments are JSON, and the base class of all readers.

A reader takes one call from the end of its head, and turns the arguments into JSON text as they come. It is
plain data. Where it stops never depends on whether it repairs.
"""

import enum
from typing import TYPE_CHECKING

import msgspec

from tokenbus.stages.formats.partial_json import SPACE, JsonScanner, JsonStream, escape, unquote

if TYPE_CHECKING:
    from tokenbus.stages.formats.base import ToolFormat

_ARGUMENTS_KEYS = ("arguments", "parameters")
_KEYS = ("name", "type", *_ARGUMENTS_KEYS)


class CallReader(msgspec.Struct, kw_only=True, tag="untagged"):
    repairs: bool
    name: str | None = None
    bare: bool = False
    """The call had no opener, so it may be an answer that happens to be JSON."""
    done: bool = False
    whole: bool = False
    """All of the call's arguments have been sent, and can be read."""
    unread: str = ""
    """Once `done`: the characters that the reader took, but that follow the call."""

    def read(self, form: "ToolFormat", char: str) -> str:
        """Take a character, and return the text of the arguments that can be sent."""
        raise NotImplementedError

    def close(self, form: "ToolFormat", *, ended: bool) -> str:
        """No text follows. The model has `ended` its turn, or else it was cut short."""
        raise NotImplementedError

    def expect(self, types: dict[str, int]) -> None:
        """Take the function's entry of `TextParams.tool_types`."""


class JsonArguments(CallReader, kw_only=True, tag="JsonArguments"):
    """A JSON object. If it lacks a bracket, it ends at one of the format's `ends`."""

    stream: JsonStream | None = None

    def read(self, form: "ToolFormat", char: str) -> str:
        stream = self.stream = self.stream or JsonStream(repairs=self.repairs)
        text = ""
        self.unread += char
        while self.unread and not stream.done:
            if not stream.scan.quote and any(tag.startswith(self.unread) for tag in form.ends):
                if self.unread in form.ends:
                    text += stream.close(ended=True)
                break
            text += stream.push(self.unread[0])
            self.unread = self.unread[1:]
        self.done, self.whole = stream.done, stream.whole
        return text

    def close(self, form: "ToolFormat", *, ended: bool) -> str:
        stream = self.stream or JsonStream(repairs=self.repairs)
        text = stream.close(ended=ended and not self.unread) + self.unread
        self.done, self.whole, self.unread = True, stream.whole, ""
        return text


class _Expect(enum.IntEnum):
    KEY = enum.auto()
    COLON = enum.auto()
    VALUE = enum.auto()
    EXTRA_BRACE = enum.auto()
    """The object has closed after stray members. One more brace shows that they were arguments."""


class ObjectCall(CallReader, kw_only=True, tag="ObjectCall"):
    """A JSON object that has the name and the arguments, in either order. Its first brace has been read."""

    next: _Expect = _Expect.KEY
    key: str = ""
    scan: JsonScanner | None = None
    text: str = ""
    """With `scan`: the key or value that is being read, unless it is the arguments."""
    arguments: JsonArguments | None = None
    strays: str = ""
    """Members that a call does not have. They may be what the model meant for arguments."""

    def read(self, form: "ToolFormat", char: str) -> str:
        if (arguments := self.arguments) is not None and not arguments.done:
            text = arguments.read(form, char)
            self.whole = arguments.whole
            if arguments.done and arguments.unread:
                self.done, self.unread = True, arguments.unread
            return text
        if (scan := self.scan) is not None:
            is_word_end = not scan.brackets and char in (",}" if self.next is _Expect.VALUE else ",}:")
            if scan.quote or not (is_word_end or char == "<"):
                self.text += char
                if scan.ends_with(char):
                    self._end_part()
                return ""
            self._end_part()
            if self.done:
                self.unread = char
                return ""
        return self._read_between(form, char)

    def close(self, form: "ToolFormat", *, ended: bool) -> str:
        self.done = True
        if self.arguments is None:
            return self._without_arguments() if ended and self._is_between_members() else self.strays
        if self.arguments.done:
            return ""
        text = self.arguments.close(form, ended=ended)
        self.whole = self.arguments.whole
        return text

    def _read_between(self, form: "ToolFormat", char: str) -> str:
        match self.next, char:
            case _Expect.EXTRA_BRACE, _ if char != "}":
                self.done, self.unread = True, char
            case _, _ if char in SPACE:
                pass
            case _Expect.EXTRA_BRACE, "}":
                self.done, self.whole = True, False
                return self.strays + char
            case _Expect.KEY, "}" if self.strays and self._has_both():
                self.next = _Expect.EXTRA_BRACE
            case _Expect.KEY, ",":
                pass
            case _Expect.COLON, ":":
                self.next = _Expect.VALUE
            case _Expect.VALUE, "{" | '"' | "'" if self.key in _ARGUMENTS_KEYS and self.arguments is None:
                self.next, self.arguments, self.strays = _Expect.KEY, JsonArguments(repairs=self.repairs), ""
                return self.read(form, char)
            case _Expect.VALUE, _ if char not in "<,}]":
                return self._begin_part(form, char)
            case _Expect.KEY, _ if char in "\"'" or (char.isalpha() and not self._has_both()):
                return self._begin_part(form, char)
            case _:
                self.unread = "" if (self.next, char) == (_Expect.KEY, "}") else char
                return self.close(form, ended=char in "}<" and not self.bare)
        return ""

    def _begin_part(self, form: "ToolFormat", char: str) -> str:
        self.scan = JsonScanner()
        return self.read(form, char)

    def _end_part(self) -> None:
        text, self.text, self.scan = self.text.rstrip(SPACE), "", None
        if self.next is _Expect.KEY:
            self.key, self.next = unquote(text) or text, _Expect.COLON
            self.done = self.bare and self.key not in _KEYS and not self._has_both()
            return
        self.next = _Expect.KEY
        if self.key == "name" and not self.name:
            self.name = unquote(text)
        elif self.key not in ("id", "type") and text not in ("null", "None"):
            self.strays += f', "{escape(self.key)}": {text}'

    def _has_both(self) -> bool:
        return bool(self.name) and self.arguments is not None

    def _is_between_members(self) -> bool:
        return self.next is _Expect.KEY and self.scan is None

    def _without_arguments(self) -> str:
        self.whole = not self.strays and not self.bare
        return "" if self.bare else self.strays.removeprefix(", ") or "{}"
