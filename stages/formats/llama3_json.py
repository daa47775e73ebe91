"""Llama 3.1 to 3.3: `{"name": …, "parameters": {…}}`, at the start or after `<|python_tag|>`."""

import regex

from tokenbus.stages.formats.base import Spell, ToolFormat
from tokenbus.stages.formats.json_arguments import ObjectCall


class Llama3Json(ToolFormat):
    aliases = ("llama3", "llama4_json")
    opener = "<|python_tag|>"
    call = '{"name": "NAME", "parameters": ARGUMENTS}'
    between = "; "
    head = regex.compile(r"<\|python_tag\|>\s*(?P<object>\{)")
    first_head = follow_up = r"(?P<bare>\{)"
    separator = ";"
    reader = ObjectCall
    ends = (opener, separator)

    def detect(self, chat_template: str) -> bool:
        return "<|start_header_id|>" in chat_template and '"parameters"' in chat_template

    def calls(self, parallel: bool, spell: Spell) -> str:
        return f"({spell(self.opener)})? {super().calls(parallel, spell)}"

    def free_answer(self, spell: Spell) -> None:
        return None
