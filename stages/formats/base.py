"""What a model family defines: its markers, and how its calls are written, read and enforced.

`tool_parser` reads calls by these definitions, and `tool_grammar` enforces them. The parser must read back
every call that the grammar allows.
"""

import json
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import regex

from tokenbus.stages.formats.json_arguments import CallReader, JsonArguments
from tokenbus.stages.formats.partial_json import escape
from tokenbus.stages.structured_output.lark_builder import LarkBuilder, quoted
from tokenbus.stages.structured_output.schema import Schema

Call = tuple[str, Any]
"""A function's name, and its arguments."""
Function = Mapping[str, Any]
"""OpenAI's function object: a `name`, and optionally the schema of its `parameters`."""
Spell = Callable[[str], str]
"""Writes a tag in Lark: as a quoted string, or as `<[id]>` if it must be that token."""

NAME = r'(?P<name>[^\s\x00-\x1f<>\[\]{}"\\]{1,256}+)'
"""A function's name where it has no quotes."""
NAME_START = string.ascii_letters + "_"
MAX_TAGS_LENGTH = 512
"""The most characters that one of a format's patterns can match."""
_AFTER_JSON = r"""[}\]]|(?P<overrun>\{|,?\s*(?:"[^"\n]{1,64}"|'[^'\n]{1,64}')\s*:|,\s*\w{1,64}:)"""
"""A bracket too many, or arguments that go on although their object has closed."""


class Thinking(NamedTuple):
    """How a family delimits its thinking, as text."""

    start: str
    end: str
    channels: bool = False
    """A turn is a series of messages. `end` closes any of them, and a block may open after it."""


class ToolFormat(ABC):
    aliases: tuple[str, ...] = ()
    """vLLM's and SGLang's values of `--tool-call-parser`."""
    thinking: Thinking = Thinking("<think>", "</think>")
    efforts: Mapping[str, str] = {}
    """For each `reasoning_effort`, the value that the chat template's variable of that name takes."""
    stops: tuple[str, ...] = ()
    """Tokens that end a turn, whether or not the model's config names them."""

    opener: str
    closer: str = ""
    inner_tags: tuple[str, ...] = ()
    """The other parts of the syntax that a tokenizer may have as special tokens."""
    lead: str = "{"
    """The characters that can follow the opener in a call, past line breaks. Any other makes it a mention."""
    value_tags = ('"', '"')
    """What opens and closes free text in a call. Prose outside them ends a draft."""

    call: str
    """A call as the template writes it, with NAME and ARGUMENTS as placeholders."""
    begin: str = ""
    between: str = ""
    end: str = ""
    """What the template writes before the first call, between calls and after the last."""

    head: regex.Pattern[str]
    """What begins a call, anywhere in the answer. It has the group `name`, or an `object` that holds the
    name. The `reader` goes on from its end, or from the group `rest`. A match with neither is dropped."""
    alt_opener: str = ""
    """A tag that also begins a `head`, since models forget the opener. Grammars keep it out of free text."""
    first_head: str = ""
    """A pattern that counts as a `head` too, but only at the start of the answer."""
    follow_up: str = ""
    """A pattern that counts as a `head` only right after a call: the call's last tags, or the next head."""
    separator: str = ""
    """A character that may stand between calls, besides white space."""
    stray_tags: regex.Pattern[str] | None = None
    """Syntax that is never content, even where it does not belong."""
    reader: type[CallReader] = JsonArguments
    ends: tuple[str, ...]
    """What follows a call's JSON, and so ends it even if a bracket is open."""

    @abstractmethod
    def detect(self, chat_template: str) -> bool:
        """Whether the template teaches the model this format."""

    @cached_property
    def tags(self) -> tuple[str, ...]:
        """The format's tags, which all begin with the same character."""
        return tuple(filter(None, (self.opener, self.closer, *self.inner_tags)))

    @cached_property
    def at_start(self) -> regex.Pattern[str]:
        return regex.compile("|".join(filter(None, (self.head.pattern, self.first_head))))

    @cached_property
    def after_call(self) -> regex.Pattern[str]:
        return regex.compile("|".join(filter(None, (self.head.pattern, self.follow_up))))

    @cached_property
    def after_json(self) -> regex.Pattern[str]:
        return regex.compile(f"{self.after_call.pattern}|{_AFTER_JSON}")

    def is_built_in(self, header: str) -> bool:
        """With channels: whether a message's recipient is a built-in tool, and not a function."""
        return False

    def is_aside(self, header: str) -> bool:
        """With channels: whether a message is not meant for the user."""
        return False

    def call_id(self, digest: str, index: int) -> str:
        return f"call_{digest}{index:x}"

    def types(self, function: Function) -> dict[str, int]:
        """The function's entry in `TextParams.tool_types`. Empty if the syntax shows each value's type."""
        return {}

    def check_name(self, name: str) -> None:
        if '"NAME"' not in self.call and not regex.fullmatch(NAME, name):
            raise ValueError(f"this model's calls cannot spell the name {name[:100]!r}")

    def write(self, calls: Sequence[Call]) -> str:
        """Calls as the model writes them, for a template that cannot show them."""
        before, between, after = regex.split("NAME|ARGUMENTS", self.call)
        texts = (before + escape(name) + between + self.write_arguments(each) + after for name, each in calls)
        return self.begin + self.between.join(texts) + self.end

    def write_arguments(self, arguments: Any) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def arguments(self, schema: Schema, rules: LarkBuilder, spell: Spell) -> str:
        """A Lark expression for arguments that fit `schema`."""
        return rules.value(schema)

    def one_call(self, name: str, arguments: str, spell: Spell) -> str:
        """A Lark expression for a call of one function, given the one for its arguments."""
        return self.lark(self.call, spell, name, arguments)

    def calls(self, parallel: bool, spell: Spell) -> str:
        """A Lark expression for one call, or for several if `parallel`. The rule `call` is any one."""
        more = f"({self.lark(self.between, spell)} call)*" if parallel else ""
        return f"{self.lark(self.begin, spell)} call {more} {self.lark(self.end, spell)}"

    def free_answer(self, spell: Spell) -> str | None:
        """A Lark expression for text with calls, or None if no grammar can tell where they begin.

        `TEXT` is any text, and `spell` lets any text precede the opener.
        """
        return f"({self.calls(self.opener in self.begin, spell)})* TEXT"

    def answer_header(self, spell: Spell) -> str:
        """A Lark expression for what must precede an answer's text."""
        return ""

    def lark(self, text: str, spell: Spell, name: str = "", arguments: str = "") -> str:
        """A Lark expression for a text such as `call`."""

        def parts() -> Iterator[str]:
            # Lexemes as JSON has them: one long literal would outrun a JSON answer that begins alike.
            for part in regex.split(r'(\L<tags>|ARGUMENTS|"\w+"|[:,] |[{}])', text, tags=self.tags):
                if part == "ARGUMENTS":
                    yield f"({arguments})"
                elif part:
                    yield spell(part) if part in self.tags else quoted(part.replace("NAME", escape(name)))

        return " ".join(parts())
