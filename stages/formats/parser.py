"""Finds tool calls in a streamed answer.

It reads a character at a time, so chunking cannot change the result. Text that may begin a call is
held until the call is announced, and comes back as content if it never is. Nothing is dropped but
the syntax of a call, even one that is cut short, and the white space next to it.
"""

import enum
from dataclasses import dataclass, field

import msgspec

from tokenbus.schemas.outputs import ToolCallDelta
from tokenbus.stages.formats.format import ToolFormat

MAX_HELD = 1 << 16
"""Characters. Arguments that come before their name have to wait for it, but no longer than this."""
MAX_GAP = 64
_SPACE = " \t\r\n"
_ARGUMENTS_KEYS = ("arguments", "parameters")
_BARE_KEYS = ("name", "type", *_ARGUMENTS_KEYS)


class _Expect(enum.IntEnum):
    OBJECT = enum.auto()
    KEY = enum.auto()
    COLON = enum.auto()
    VALUE = enum.auto()


@dataclass(slots=True)
class Parsed:
    """What some text yielded: at most one delta for each call."""

    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class _Value(msgspec.Struct):
    """A JSON key or value being read. It finds the end, and does not validate."""

    text: str = ""
    depth: int = 0
    in_string: bool = False
    escaped: bool = False
    streamed: bool = False

    def ends_with(self, char: str) -> bool:
        if self.escaped:
            self.escaped = False
        elif self.in_string:
            self.escaped, self.in_string = char == "\\", char != '"'
        elif char == '"':
            self.in_string = True
        else:
            self.depth += (char in "{[") - (char in "}]")
        return char in '"}]' and not self.in_string and self.depth <= 0

    def string(self) -> str | None:
        try:
            return msgspec.json.decode(self.text, type=str)
        except msgspec.DecodeError:
            return None


class _Call(msgspec.Struct):
    bare: bool
    """It had no opener, so it may be an answer that happens to be JSON."""
    key: str = ""
    value: _Value | None = None
    name: str | None = None
    has_arguments: bool = False
    unsent: str = ""
    announced: bool = False
    complete: bool = False


class CallParser(msgspec.Struct, kw_only=True):
    id_prefix: str
    parallel: bool = True
    """If not, calls after the first are read and left out."""
    count: int = 0
    complete: bool = False
    """There are calls, and the last one has all of its arguments."""
    expect: _Expect = _Expect.OBJECT
    call: _Call | None = None
    held: str = ""
    at_start: bool = True
    after_call: bool = False

    @property
    def inside(self) -> bool:
        """From a call's opener until other text follows the call."""
        return self.call is not None or self.after_call

    def covers(self, form: ToolFormat, char: str) -> bool:
        """Take a character, and say only whether it is inside a call."""
        was_inside = self.inside
        self._read(form, char, Parsed())
        return was_inside and self.inside

    def feed(self, form: ToolFormat, text: str, *, last: bool = False, cut: bool = False) -> Parsed:
        """If the `last` text was `cut`, what could be the beginning of a call is taken for one."""
        out = Parsed()
        for char in text:
            self._read(form, char, out)
        if last:
            if cut and (not self.call.bare if self.call else self.held.strip(_SPACE)):
                self.held = ""
            if self.call is not None:
                self._end_call(out)
            if not (self.after_call and form.closer.startswith(self.held.lstrip(_SPACE + form.separator))):
                out.content += self.held
            self.held = ""
        return out

    def _read(self, form: ToolFormat, char: str, out: Parsed) -> None:
        call = self.call
        if call is None:
            self._read_text(form, char, out)
        elif len(self.held) >= MAX_HELD or not self._read_call(call, char, out):
            self._end_call(out)
            self._read_text(form, char, out)

    def _read_text(self, form: ToolFormat, char: str, out: Parsed) -> None:
        held = self.held = self.held + char
        body = held.lstrip(_SPACE + form.separator if self.after_call else _SPACE)
        closer = form.closer if self.after_call else ""
        if not body:
            if len(held) > MAX_GAP:
                out.content += held[0]
                self.held = held[1:]
        elif body == form.opener:
            self.call, self.expect = _Call(bare=False), _Expect.OBJECT
        elif body == "{" and form.opener_optional and (self.at_start or self.after_call):
            self.call, self.expect = _Call(bare=True), _Expect.KEY
        elif body == closer:
            self.held = ""
        elif not form.opener.startswith(body) and not closer.startswith(body):
            out.content += held[: len(held) - len(body) + 1]
            self.held, self.at_start, self.after_call = "", False, False
            for again in body[1:]:
                self._read(form, again, out)

    def _read_call(self, call: _Call, char: str, out: Parsed) -> bool:
        """Take a character of a call's object, or return False if it cannot be one."""
        value = call.value
        if value is not None and not value.in_string:
            if char == "<":  # the closer, after too few brackets
                return False
            if value.depth == 0 and char in ",}":  # the end of a number, true, false or null
                call.value, self.expect, value = None, _Expect.KEY, None
        if value is None and char not in _SPACE:
            match self.expect, char:
                case (_Expect.OBJECT, "{") | (_Expect.KEY, ","):
                    self.expect = _Expect.KEY
                case _Expect.COLON, ":":
                    self.expect = _Expect.VALUE
                case _Expect.KEY, "}":
                    self.held += char
                    self._close_object(call, out)
                    return True
                case _Expect.KEY, '"':
                    value = call.value = _Value()
                case _Expect.VALUE, _ if char not in "<,}]":
                    value = call.value = _Value(streamed=char == "{" and self._wants_arguments(call))
                    call.has_arguments |= value.streamed
                case _:
                    return False
        self.held += char
        if value is not None:
            if value.streamed:
                call.unsent += char
            else:
                value.text += char
            if value.ends_with(char):
                self._end_value(call, value, out)
            if value.streamed or call.value is None:
                self._send(call, out)
        return True

    @staticmethod
    def _wants_arguments(call: _Call) -> bool:
        return call.key in _ARGUMENTS_KEYS and not call.has_arguments

    def _end_value(self, call: _Call, value: _Value, out: Parsed) -> None:
        call.value = None
        if self.expect is _Expect.KEY:
            call.key, self.expect = value.string() or "", _Expect.COLON
            if call.bare and not call.announced and call.key not in _BARE_KEYS:
                self._end_call(out)
            return
        self.expect = _Expect.KEY
        if value.streamed:
            call.complete = True
        elif call.key == "name":
            call.name = call.name or value.string()
        elif self._wants_arguments(call):  # some models quote their arguments
            call.unsent = value.string() or value.text
            call.has_arguments = call.complete = True

    def _close_object(self, call: _Call, out: Parsed) -> None:
        if call.announced:
            if not call.has_arguments:
                call.unsent, call.complete = "{}", True
            self._send(call, out)
        self._end_call(out)

    def _send(self, call: _Call, out: Parsed) -> None:
        """Announce the call once it is surely one, and from then on pass its arguments as they come."""
        if not call.name or (call.bare and not call.has_arguments):
            return
        is_new = not call.announced
        self.count += is_new
        index, arguments = self.count - 1, call.unsent
        call.announced, call.unsent, self.held = True, "", ""
        if index > 0 and not self.parallel:
            return
        self.complete = call.complete
        if is_new:
            call_id = f"{self.id_prefix}{index:x}"
            out.calls.append(ToolCallDelta(index=index, id=call_id, name=call.name, arguments=arguments))
        elif out.calls:
            latest = out.calls[-1]
            out.calls[-1] = msgspec.structs.replace(latest, arguments=latest.arguments + arguments)
        elif arguments:
            out.calls.append(ToolCallDelta(index=index, arguments=arguments))

    def _end_call(self, out: Parsed) -> None:
        self.after_call = self.call is not None and self.call.announced
        if not self.after_call or len(self.held) >= MAX_HELD:
            out.content += self.held
        self.call, self.held, self.at_start = None, "", False
