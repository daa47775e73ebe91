"""Llama 3.1 to 3.3: `{"name": …, "parameters": {…}}`, at the start or after `<|python_tag|>`."""

from tokenbus.stages.formats.format import Spell, ToolFormat


class Llama3Json(ToolFormat):
    opener = "<|python_tag|>"
    call = '{"name": "NAME", "parameters": ARGUMENTS}'
    between = "; "
    separator = ";"
    opener_optional = True
    arguments_key = "parameters"

    def detect(self, chat_template: str) -> bool:
        return "<|start_header_id|>" in chat_template and '"parameters"' in chat_template

    def layout(self, parallel: bool, spell: Spell) -> str:
        first = f"({spell(self.opener)})? call"
        return f'{first} ("; " call)*' if parallel else first
