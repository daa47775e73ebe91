"""The tool parser: finds the calls in a streamed answer, and hands each to its format's reader.

It reads a character at a time, so chunking cannot change the result. Text that may begin a call is
held until the call is announced, and comes back as content if it never is. Nothing is dropped but
the syntax of a call, even one that is cut short, and the white space next to it.
"""

from dataclasses import dataclass, field
from typing import Literal

import msgspec
import regex

from tokenbus.schemas.outputs import ToolCallDelta
from tokenbus.stages.formats.base import MAX_TAGS_LENGTH, ToolFormat
from tokenbus.stages.formats.gemma4 import GemmaArguments
from tokenbus.stages.formats.json_arguments import JsonArguments, ObjectCall
from tokenbus.stages.formats.partial_json import MAX_HELD, SPACE
from tokenbus.stages.formats.xml_arguments import XmlArguments

MAX_GAP = 64
"""The most white space that is dropped next to a call."""

AnyReader = ObjectCall | JsonArguments | XmlArguments | GemmaArguments
Ending = Literal["turn", "stop", "cut"]
"""The model ended its turn, or met one of the caller's stops, or was cut by a limit or an abort."""


@dataclass(slots=True)
class Parsed:
    """What some text yielded: at most one delta for each call."""

    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class ToolParser(msgspec.Struct, kw_only=True):
    digest: str = ""
    """Hexadecimal digits that make the calls' ids unique."""
    finds_calls: bool = True
    """If false, the parser only removes the headers of a format that has channels."""
    parallel: bool = True
    """If false, calls after the first are read and left out."""
    repairs: bool = False
    types: dict[str, dict[str, int]] = {}
    count: int = 0
    """How many calls have been announced."""
    whole_count: int = 0
    """How many of them have arguments that can be read."""
    reader: AnyReader | None = None
    announced: bool = False
    """The current call's name has been sent."""
    unsent: str = ""
    """Arguments that have come before the function's name."""
    held: str = ""
    at_start: bool = True
    after_call: bool = False

    @property
    def complete(self) -> bool:
        """After `finish`: there are calls, and all of their arguments can be read."""
        return self.whole_count > 0 and self.whole_count == (self.count if self.parallel else 1)

    def inside(self, form: ToolFormat) -> bool:
        """From a call's opener until other text follows the call."""
        if self.reader is not None or self.after_call:
            return True
        return bool(form.opener) and self.held.lstrip(SPACE).startswith(form.opener)

    def in_header(self, form: ToolFormat) -> bool:
        """For a format with channels: whether what is held begins the header of a message."""
        return bool(self.held) and (self.at_start or self.held.lstrip(SPACE).startswith(form.tags))

    def covers(self, form: ToolFormat, char: str) -> bool:
        """Take a character, and say only whether it is inside a call."""
        was_inside = self.inside(form)
        self._read(form, char, Parsed())
        return was_inside and self.inside(form)

    def feed(self, form: ToolFormat, text: str, ending: Ending | None = None) -> Parsed:
        out = Parsed()
        if self._is_plain(form, text):
            out.content = text
        else:
            for char in text:
                self._read(form, char, out)
        if ending is not None:
            self._finish(form, ending, out)
        return out

    def _is_plain(self, form: ToolFormat, text: str) -> bool:
        """Most tokens are text that can begin nothing."""
        if self.held or self.at_start or self.after_call or self.reader is not None:
            return False
        return form.tags[0][0] not in text and text[-1:] not in SPACE

    def _finish(self, form: ToolFormat, ending: Ending, out: Parsed) -> None:
        """If the text was cut, what could be the beginning of a call is taken for one."""
        if ending == "cut" and (not self.reader.bare if self.reader else self.held.strip(SPACE)):
            self.held = ""
        if (reader := self.reader) is not None:
            self._send(form, reader, reader.close(form, ended=ending == "turn"), out)
            self._end_call(form, reader, out)
        if not (self.after_call and form.closer.startswith(self.held.lstrip(SPACE + form.separator))):
            out.content += form.stray_tags.sub("", self.held) if form.stray_tags else self.held
        self.held = ""

    def _read(self, form: ToolFormat, char: str, out: Parsed) -> None:
        if (reader := self.reader) is None:
            self._read_text(form, char, out)
            return
        if not self.announced:
            self.held += char
        self._send(form, reader, reader.read(form, char), out)
        if reader.done or len(self.held) >= MAX_HELD:
            self._end_call(form, reader, out)

    def _read_text(self, form: ToolFormat, char: str, out: Parsed) -> None:
        held = self.held = self.held + char
        body = held.lstrip(SPACE + form.separator if self.after_call else SPACE)
        if not body:
            if len(held) > MAX_GAP:
                out.content += held[0]
                self.held = held[1:]
            return
        pattern = form.after_call if self.after_call else form.at_start if self.at_start else form.head
        match = pattern.fullmatch(body, partial=True) if len(body) <= MAX_TAGS_LENGTH else None
        if match is None:
            stray_tags = form.stray_tags and form.stray_tags.match(body)
            out.content += held[: len(held) - len(body)] + ("" if stray_tags else body[0])
            self.held, self.at_start, self.after_call = "", False, False
            for again in body[stray_tags.end() if stray_tags else 1 :]:
                self._read(form, again, out)
        elif not match.partial:
            self._begin_call(form, match, out)

    def _begin_call(self, form: ToolFormat, head: regex.Match[str], out: Parsed) -> None:
        groups = head.groupdict()
        name, bare = groups.get("name"), groups.get("bare") is not None
        self.at_start = False
        if not self.finds_calls or not (name or bare or groups.get("object")):
            self.held = ""  # It was syntax that begins no call.
            return
        reader = form.reader(repairs=self.repairs, name=name, bare=bare)
        assert isinstance(reader, AnyReader)
        reader.expect(self.types.get(name or "", {}))
        self.reader = reader
        self._send(form, reader, "", out)
        for again in groups.get("rest") or "":
            self._read(form, again, out)

    def _send(self, form: ToolFormat, reader: AnyReader, arguments: str, out: Parsed) -> None:
        """Announce the call once it is surely one, and from then on pass its arguments as they come."""
        if self.announced:
            if not arguments or (self.count > 1 and not self.parallel):
                return
            if out.calls:
                latest = out.calls[-1]
                out.calls[-1] = msgspec.structs.replace(latest, arguments=latest.arguments + arguments)
            else:
                out.calls.append(ToolCallDelta(index=self.count - 1, arguments=arguments))
            return
        self.unsent += arguments
        if reader.name and (self.unsent or not reader.bare):
            index = self.count
            if index == 0 or self.parallel:
                call_id = form.call_id(self.digest, index)
                out.calls.append(
                    ToolCallDelta(index=index, id=call_id, name=reader.name, arguments=self.unsent)
                )
            self.count, self.announced, self.unsent, self.held = index + 1, True, "", ""

    def _end_call(self, form: ToolFormat, reader: AnyReader, out: Parsed) -> None:
        unread = reader.unread if reader.done else ""
        if not self.announced:
            out.content += self.held.removesuffix(unread)
        elif self.parallel or self.count == 1:
            self.whole_count += reader.whole
        self.after_call = self.announced
        self.reader, self.announced, self.unsent, self.held = None, False, "", ""
        for again in unread:
            self._read(form, again, out)
