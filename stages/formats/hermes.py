"""Hermes, Qwen and SmolLM3: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, anywhere."""

from tokenbus.stages.formats.format import Spell, ToolFormat


class Hermes(ToolFormat):
    opener = "<tool_call>"
    closer = "</tool_call>"
    call = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
    between = "\n"

    def detect(self, chat_template: str) -> bool:
        # Qwen3-Coder and GLM put XML between the same tags.
        is_xml = "<function=" in chat_template or "<arg_key>" in chat_template
        return self.opener in chat_template and not is_xml

    def layout(self, parallel: bool, spell: Spell) -> str:
        one = rf'{spell(self.opener)} "\n" call "\n" {spell(self.closer)}'
        return rf'{one} ("\n" {one})*' if parallel else one
