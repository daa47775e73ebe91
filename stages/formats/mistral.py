"""Mistral: `[TOOL_CALLS]NAME[ARGS]{…}`, or in older models a JSON list of calls."""

import string

import regex

from tokenbus.stages.formats.base import NAME, NAME_START, Spell, Thinking, ToolFormat
from tokenbus.stages.formats.json_arguments import ObjectCall

_ID_CHARACTERS = string.ascii_letters + string.digits


class Mistral(ToolFormat):
    aliases = ("mistral",)
    thinking = Thinking("[THINK]", "[/THINK]")
    opener = "[TOOL_CALLS]"
    inner_tags = ("[CALL_ID]", "[ARGS]")
    lead = NAME_START
    call = "[TOOL_CALLS]NAME[ARGS]ARGUMENTS"
    head = regex.compile(rf"\[TOOL_CALLS\]\s*{NAME}\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?P<rest>\{{))")
    ends = (opener,)

    def detect(self, chat_template: str) -> bool:
        return self.opener in chat_template and "[ARGS]" in chat_template

    def call_id(self, digest: str, index: int) -> str:
        """Mistral's templates refuse any id but one of nine letters and digits."""
        number, base = int(digest or "0", 16) + index, len(_ID_CHARACTERS)
        return "".join(_ID_CHARACTERS[number // base**digit % base] for digit in range(9))


class MistralList(Mistral):
    """Mistral 7B v0.3, Nemo and others whose tokenizer has no `[ARGS]`."""

    lead = "[ "
    call = '{"name": "NAME", "arguments": ARGUMENTS}'
    begin = "[TOOL_CALLS]["
    between = ", "
    end = "]"
    head = regex.compile(r"\[TOOL_CALLS\]\s*\[?\s*(?P<object>\{)")
    follow_up = r"(?P<object>\{)|\]"
    separator = ","
    reader = ObjectCall

    def detect(self, chat_template: str) -> bool:
        return self.opener in chat_template and "[ARGS]" not in chat_template

    def calls(self, parallel: bool, spell: Spell) -> str:
        more = '(", " call)*' if parallel else ""
        return f'{spell(self.opener)} " "? "[" call {more} "]"'  # SentencePiece models write the space.
