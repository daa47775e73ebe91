"""What a tool format defines. Its parser reads back every call that its grammar allows."""

import json
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Function = Mapping[str, Any]
"""OpenAI's function object: a `name`, and optionally the schema of its `parameters`."""
Call = tuple[str, Any]
"""A function's name, and its arguments."""
Spell = Callable[[str], str]
"""Writes an opener or closer in Lark: as a quoted string, or as `<[id]>` if it is an added token."""

NAME_START = string.ascii_letters + "_"
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class Thinking(NamedTuple):
    """How a family delimits its thinking, as text."""

    start: str
    end: str
    channels: bool = False
    """A turn is a series of messages. `end` closes any of them, and a block may open after it."""


class ToolFormat(ABC):
    """A call is a JSON object with a name and arguments. The attributes drive `parser.CallParser`."""

    thinking: Thinking = Thinking("<think>", "</think>")
    opener: str
    closer: str = ""
    lead: str = "{"
    """The characters that can follow the opener in a call, past line breaks. Any other makes it a mention."""
    stops: tuple[str, ...] = ()
    """Tokens that end a turn, whether or not the model's config names them."""
    call: str
    """A call as the template writes it, with NAME and ARGUMENTS in their places."""
    begin: str = ""
    between: str = ""
    end: str = ""
    """What the template writes before the first call, between calls and after the last."""
    separator: str = ""
    """A character that may stand between calls, besides white space."""
    opener_optional: bool = False
    """Whether an answer may begin with a call's bare object."""
    arguments_key: str = "arguments"

    @abstractmethod
    def detect(self, chat_template: str) -> bool:
        """Whether the template teaches the model this format."""

    def write(self, calls: Sequence[Call]) -> str:
        """Calls as the model writes them, for a template that has no place for them."""
        return self.begin + self.between.join(self.write_call(*call) for call in calls) + self.end

    def write_call(self, name: str, arguments: Any) -> str:
        return self.call.replace("NAME", name, 1).replace("ARGUMENTS", self.write_arguments(arguments), 1)

    def write_arguments(self, arguments: Any) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def layout(self, parallel: bool, spell: Spell) -> str:
        """A Lark expression for one call, or for several if `parallel`. The rule `call` is one object."""
        raise NotImplementedError

    def grammar(self, functions: Sequence[Function], parallel: bool, spell: Spell) -> str:
        """An llguidance Lark grammar for an answer that is nothing but calls to `functions`."""
        # Models like a blank line after their thinking.
        return self._with_calls([rf"start: /\n\n?/? {self.layout(parallel, spell)}"], functions)

    def grammar_amid_text(self, functions: Sequence[Function], spell: Spell) -> str:
        """A grammar for any text in which each opener begins such a call. The opener must not be optional."""

        def spell_after_text(tag: str) -> str:
            return "opening" if tag == self.opener else spell(tag)

        opener = json.dumps(self.opener, ensure_ascii=False)
        rules = [
            f"start: ({self.layout(False, spell_after_text)})* TEXT",
            # A special token is not text to a grammar, but the parser takes its spelling for it too.
            "opening: spelled" + (f" | TEXT {spell(self.opener)}" if spell(self.opener) != opener else ""),
            f"spelled[lazy]: TEXT {opener}",
            r"TEXT: /(.|\n)*/",
        ]
        return self._with_calls(rules, functions)

    def _with_calls(self, rules: list[str], functions: Sequence[Function]) -> str:
        rules = [*rules, "call: " + " | ".join(f"call_{index}" for index in range(len(functions)))]
        for index, function in enumerate(functions):
            name = json.dumps(function["name"], ensure_ascii=False)
            # Lexemes as JSON has them: one long literal would outrun a JSON answer that begins alike.
            lexemes = ("{", '"name"', ": ", name, ", ", f'"{self.arguments_key}"', ": ")
            head = " ".join(json.dumps(lexeme, ensure_ascii=False) for lexeme in lexemes)
            schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
            rules.append(f'call_{index}: {head} arguments_{index} "}}"')
            rules.append(f"arguments_{index}: %json {json.dumps(schema)}")
        return "\n".join(rules) + "\n"
