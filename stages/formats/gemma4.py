"""Gemma 4: like JSON, but keys are bare, and strings stand unescaped between two special tokens."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from tokenbus.stages.formats.base import NAME, Spell, Thinking, ToolFormat
from tokenbus.stages.formats.json_arguments import JsonArguments
from tokenbus.stages.formats.partial_json import MAX_HELD, SPACE, escape, is_json
from tokenbus.stages.formats.xml_arguments import PYTHON_LITERALS
from tokenbus.stages.structured_output.lark_builder import LarkBuilder, Syntax, quoted
from tokenbus.stages.structured_output.schema import Schema

QUOTE = '<|"|>'
_KEY_PART = r"""[^\s:,{}\[\]<"']+"""
_KEY_WORD = r"""[^\s:{}<"]+"""
_SYNTAX = Syntax(QUOTE, f"{_KEY_PART}( *{_KEY_WORD})*", f"{_KEY_PART}( +{_KEY_PART})*")
"""Keys as `GemmaArguments` reads them. A comma or a bracket would end the value that follows a colon."""


class GemmaArguments(JsonArguments, kw_only=True, tag="GemmaArguments"):
    """Translates to JSON, which is then read as any other format's is."""

    in_string: bool = False
    word: str = ""
    """In a string, what could be its closing quote. Elsewhere, the text since the last punctuation."""

    def read(self, form: ToolFormat, char: str) -> str:
        return self._pass_on(form, self._translate(form, char))

    def close(self, form: ToolFormat, *, ended: bool) -> str:
        is_cut = not ended or self.in_string or "<" in self.word
        text = self._pass_on(form, escape(self.word) if is_cut else self._take_word())
        return text + super().close(form, ended=not is_cut)

    def _pass_on(self, form: ToolFormat, text: str) -> str:
        return "".join([JsonArguments.read(self, form, char) for char in text])

    def _translate(self, form: ToolFormat, char: str) -> str:
        before, word = self.word, self.word + char
        if self.in_string:
            self.word = next(word[at:] for at in range(len(word) + 1) if QUOTE.startswith(word[at:]))
            if word == QUOTE:
                self.in_string, self.word = False, ""
                return '"'
            return escape(word.removesuffix(self.word))
        if self.stream is None or self.stream.scan.quote:  # The first brace, or a string in JSON's quotes.
            return char
        if word.endswith((QUOTE, form.closer)):
            self.in_string = word.endswith(QUOTE)
            self.word = word.removesuffix(QUOTE if self.in_string else form.closer)
            return self._take_word() + ('"' if self.in_string else form.closer)
        # A key may have punctuation of its own, as `filter[name]` does.
        begins_value = char in "{[\"'" and before.rstrip(SPACE)[-1:] in ("", ":")
        ends_value = char in ",}]" and not (self._in_object() and before.strip(SPACE) and ":" not in before)
        if begins_value or ends_value or len(word) > MAX_HELD:
            return self._take_word() + char
        self.word = word
        return ""

    def _in_object(self) -> bool:
        return self.stream is not None and self.stream.scan.brackets.endswith("{")

    def _take_word(self) -> str:
        """A key and its colon, a bare value, or both."""
        key, colon, value = "", "", self.word
        if self._in_object():
            key, colon, value = self.word.rpartition(":")
            if _literal(value) is None:  # A string that lacks its quotes may have colons too.
                key, colon, value = self.word.partition(":")
        self.word, key, literal = "", key.strip(SPACE), _literal(value)
        return (key and quoted(key)) + colon + (quoted(value.strip(SPACE)) if literal is None else literal)


def _literal(word: str) -> str | None:
    word = word.strip(SPACE)
    return PYTHON_LITERALS.get(word, word if not word or is_json(word) else None)


class Gemma4(ToolFormat):
    thinking = Thinking("<|channel>thought", "<channel|>")
    stops = ("<turn|>", "<|tool_response>")
    opener = "<|tool_call>"
    closer = "<tool_call|>"
    inner_tags = (QUOTE,)
    lead = "c"
    value_tags = (QUOTE, QUOTE)
    call = "<|tool_call>call:NAMEARGUMENTS<tool_call|>"
    head = regex.compile(rf"<\|tool_call>\s*call:{NAME}\s*(?P<rest>\{{)")
    follow_up = r"<tool_call\|>"
    reader = GemmaArguments
    ends = (closer,)

    def detect(self, chat_template: str) -> bool:
        return self.opener in chat_template and QUOTE in chat_template

    def write_arguments(self, arguments: Any) -> str:
        if isinstance(arguments, Mapping):
            return (
                "{" + ",".join(f"{key}:{self.write_arguments(each)}" for key, each in arguments.items()) + "}"
            )
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write_arguments, arguments)) + "]"
        return QUOTE + arguments + QUOTE if isinstance(arguments, str) else json.dumps(arguments)

    def arguments(self, schema: Schema, rules: LarkBuilder, spell: Spell) -> str:
        return rules.value(schema, _SYNTAX)
