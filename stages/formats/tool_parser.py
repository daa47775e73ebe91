"""The tool parser: finds the calls in a streamed answer, and hands each to its format's reader.

It reads a character at a time, so chunking cannot change the result. Text that may begin a call is
held until the call is announced, and comes back as content if it never is. Nothing is dropped but
the syntax of a call, even one that is cut short, and the white space next to it.

A call in Markdown code, or of a function that was not offered, may be a quotation. It is held as a draft,
and is content if other text follows it.
"""

from dataclasses import dataclass, field
from typing import Literal

import msgspec
import regex

from tokenbus.schemas.outputs import ToolCallDelta
from tokenbus.stages.formats.base import MAX_TAGS_LENGTH, ToolFormat
from tokenbus.stages.formats.gemma4 import GemmaArguments
from tokenbus.stages.formats.json_arguments import JsonArguments, ObjectCall
from tokenbus.stages.formats.partial_json import MAX_HELD, SPACE, JsonStream
from tokenbus.stages.formats.xml_arguments import XmlArguments

MAX_GAP = 64
"""The most white space that is dropped next to a call."""
BETWEEN_MESSAGES = "\n\n"
FENCE_LENGTH = 3

AnyReader = ObjectCall | JsonArguments | XmlArguments | GemmaArguments
Ending = Literal["turn", "stop", "cut"]
"""The model ended its turn, or met one of the caller's stops, or was cut by a limit or an abort."""


@dataclass(slots=True)
class Parsed:
    """What some text yielded: at most one delta for each call."""

    content: str = ""
    reasoning: str = ""
    """For a format with channels: the messages that are neither for the user nor calls."""
    calls: list[ToolCallDelta] = field(default_factory=list)


class _Markdown(msgspec.Struct, omit_defaults=True):
    """Follows the inline code and the code fences of a streamed text."""

    opened_by: str = ""
    run: str = ""
    """The backticks or tildes that the text ends in."""

    def push(self, text: str) -> None:
        if not (self.opened_by or self.run or "`" in text or "~" in text):
            return
        for char in text:
            if char not in self.run:
                self._end_run()
            if char in "`~":
                self.run = self.run[:MAX_GAP] + char
            elif char == "\n" and len(self.opened_by) < FENCE_LENGTH:
                self.opened_by = ""

    def in_code(self) -> bool:
        """Whether a call that comes next stands in code."""
        self._end_run()
        return bool(self.opened_by)

    def _end_run(self) -> None:
        run, self.run = self.run, ""
        if self.opened_by:
            self.opened_by = "" if run.startswith(self.opened_by) else self.opened_by
        elif "`" in run or len(run) >= FENCE_LENGTH:
            self.opened_by = run


class _Draft(msgspec.Struct):
    """Calls that may be a quotation."""

    text: str
    count: int
    spoiled: bool
    """`count` and `spoiled` are the parser's, as they were before these calls."""
    calls: list[ToolCallDelta] = []


class ToolParser(msgspec.Struct, kw_only=True, omit_defaults=True):
    digest: str = ""
    """Hexadecimal digits that make the calls' ids unique."""
    finds_calls: bool = True
    """If false, the parser only removes the headers of a format that has channels."""
    parallel: bool = True
    """If false, calls after the first are read and left out."""
    repairs: bool = False
    types: dict[str, dict[str, int]] = {}
    """`TextParams.tool_types`. If it is empty, every name counts as offered."""
    count: int = 0
    """How many calls have been announced."""
    spoiled: bool = False
    """One of them has arguments that cannot be read."""
    reader: AnyReader | None = None
    announced: bool = False
    """The current call's name has been sent."""
    unsent: str = ""
    """Arguments that have come before the function's name."""
    held: str = ""
    draft: _Draft | None = None
    markdown: _Markdown = msgspec.field(default_factory=_Markdown)
    at_start: bool = True
    after_call: bool = False
    after_json: bool = False
    """A call's JSON has closed, and no tag has followed it yet."""
    aside: bool = False
    """The current message is not for the user."""
    has_content: bool = False
    gap: str = ""
    """What goes before the current message's first text."""

    @property
    def complete(self) -> bool:
        """After `finish`: there are calls, and all of their arguments can be read."""
        return self.count > 0 and not self.spoiled

    def inside(self, form: ToolFormat) -> bool:
        """From a call's opener until other text follows the call, or in a message that is not content."""
        if self.reader is not None or self.after_call or self.aside:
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
            self._say(text, out)
        else:
            self._read(form, text, out)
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
            self._read(form, self._end_call(reader, out), out)
        only_syntax = self.after_call and form.closer.startswith(
            self.held.lstrip(SPACE + form.separator + ",")
        )
        if not only_syntax or (self.draft and ending != "turn" and self.markdown.in_code()):
            self._quote_draft(out)
            self._say(form.stray_tags.sub("", self.held) if form.stray_tags else self.held, out)
        self._count_draft(out)
        self.held = ""

    def _read(self, form: ToolFormat, text: str, out: Parsed) -> None:
        unread = list(reversed(text))
        while unread:
            char = unread.pop()
            if self.draft is not None:
                self.draft.text += char
            reader = self.reader
            again = self._read_call(form, reader, char, out) if reader else self._read_text(form, char, out)
            unread += reversed(again)
            if self.draft is not None:
                self.draft.text = self.draft.text.removesuffix(again)
                if len(self.draft.text) > MAX_HELD:
                    self._count_draft(out)

    def _read_call(self, form: ToolFormat, reader: AnyReader, char: str, out: Parsed) -> str:
        """Like `_read_text`, it returns the characters that must be read again."""
        if not self.announced:
            self.held += char
        self._send(form, reader, reader.read(form, char), out)
        return self._end_call(reader, out) if reader.done or len(self.held) >= MAX_HELD else ""

    def _read_text(self, form: ToolFormat, char: str, out: Parsed) -> str:
        held = self.held = self.held + char
        body = held.lstrip(SPACE + form.separator if self.after_call else SPACE)
        if not body:
            if len(held) > MAX_GAP:
                self.held = held[1:]
                if self.draft is None:
                    self._say(held[0], out)
            return ""
        if self.after_call:
            pattern = form.after_json if self.after_json else form.after_call
        else:
            pattern = form.at_start if self.at_start else form.head
        match = pattern.fullmatch(body, partial=True) if len(body) <= MAX_TAGS_LENGTH else None
        if match is not None:
            return "" if match.partial else self._follow_head(form, match, out)
        stray_tags = form.stray_tags and form.stray_tags.match(body)
        self._quote_draft(out)
        self._say(held[: len(held) - len(body)] + ("" if stray_tags else body[0]), out)
        self.held, self.at_start, self.after_call = "", False, False
        return body[stray_tags.end() if stray_tags else 1 :]

    def _follow_head(self, form: ToolFormat, head: regex.Match[str], out: Parsed) -> str:
        groups = head.groupdict()
        name, bare = groups.get("name"), groups.get("bare") is not None
        self.at_start = False
        self.after_json &= head[0] == "}"
        if groups.get("overrun"):
            # The closing brace has been sent, so all that is left is to show that the call is broken.
            again, self.held, self.announced = self.held, "", True
            self.reader = JsonArguments(repairs=False, stream=JsonStream.unreadable(groups["overrun"] != "{"))
            return again
        is_call = self.finds_calls and bool(name or bare or groups.get("object"))
        if form.thinking.channels:
            is_call = is_call and (self._offers(name) or not form.is_built_in(head[0]))
            self.aside = not is_call and form.is_aside(head[0])
            self.gap = BETWEEN_MESSAGES if self.aside or self.has_content else ""
            self.after_call = False
        if not is_call:
            self.held = ""  # It was syntax that begins no call.
            return ""
        reader = form.reader(repairs=self.repairs, name=name, bare=bare)
        assert isinstance(reader, AnyReader)
        reader.expect(self.types.get(name or "", {}))
        self.reader = reader
        self._send(form, reader, "", out)
        return groups.get("rest") or ""

    def _offers(self, name: str | None) -> bool:
        return not self.types or name in self.types

    def _say(self, text: str, out: Parsed) -> None:
        if not text:
            return
        if self.aside:
            out.reasoning += self.gap + text
        else:
            out.content += self.gap + text
            self.has_content = True
            self.markdown.push(text)
        self.gap = ""

    def _send(self, form: ToolFormat, reader: AnyReader, arguments: str, out: Parsed) -> None:
        """Announce the call once it is surely one, and from then on pass its arguments as they come."""
        if not self.announced:
            self.unsent += arguments
            if reader.name and (self.unsent or not reader.bare):
                self._announce(form, reader.name, out)
        elif arguments and (self.parallel or self.count == 1):
            calls = (self.draft or out).calls
            if calls:
                calls[-1] = msgspec.structs.replace(calls[-1], arguments=calls[-1].arguments + arguments)
            else:
                calls.append(ToolCallDelta(index=self.count - 1, arguments=arguments))

    def _announce(self, form: ToolFormat, name: str, out: Parsed) -> None:
        # With channels, a call is a message of its own, which no text can quote.
        if form.thinking.channels or (self._offers(name) and not self.markdown.in_code()):
            self._count_draft(out)
        elif not self.after_call:  # Otherwise it shares the fate of the call before it.
            self.draft = _Draft(self.held, self.count, self.spoiled)
        index = self.count
        if index == 0 or self.parallel:
            call_id = form.call_id(self.digest, index)
            delta = ToolCallDelta(index=index, id=call_id, name=name, arguments=self.unsent)
            (self.draft or out).calls.append(delta)
        self.count, self.announced, self.unsent, self.held = index + 1, True, "", ""

    def _end_call(self, reader: AnyReader, out: Parsed) -> str:
        unread = reader.unread if reader.done else ""
        if not self.announced:
            self._quote_draft(out)
            self._say(self.held.removesuffix(unread), out)
        elif self.parallel or self.count == 1:
            self.spoiled |= not reader.whole
        self.after_call = self.announced
        self.after_json = not isinstance(reader, XmlArguments) or reader.untagged is not None
        self.reader, self.announced, self.unsent, self.held = None, False, "", ""
        return unread

    def _count_draft(self, out: Parsed) -> None:
        if self.draft is not None:
            out.calls += self.draft.calls
            self.draft = None

    def _quote_draft(self, out: Parsed) -> None:
        """The draft was text. What is held of it is left to the caller."""
        if (draft := self.draft) is not None:
            out.content += draft.text.removesuffix(self.held)
            self.draft, self.count, self.spoiled = None, draft.count, draft.spoiled
