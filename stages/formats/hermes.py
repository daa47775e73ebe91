"""Hermes, Qwen and SmolLM3: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, anywhere."""

import regex

from tokenbus.stages.formats.base import ToolFormat
from tokenbus.stages.formats.json_arguments import ObjectCall

# Other families put XML, Python, or a name and then JSON between the same tags.
_LAYOUT = r"""(?:\\[nt]|[\s'"~+-]|\{\{|\}\}|\{%.*?%\})*"""
_OBJECT = r"""\{\s*\\?["'](?:name|arguments|id)\b|[\w.\[\]'"]+\s*\|\s*tojson"""
_TAUGHT = regex.compile(f"<tool_call>{_LAYOUT}(?:{_OBJECT})")
_FILLED = regex.compile("<tool_call>(?!</tool_call>).+?</tool_call>", regex.DOTALL)


class Hermes(ToolFormat):
    aliases = ("qwen", "qwen25")
    opener = "<tool_call>"
    closer = "</tool_call>"
    call = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
    between = "\n"
    head = regex.compile(r"<tool_call>\s*(?P<object>\{)")
    follow_up = r"</tool_call>|\}"
    reader = ObjectCall
    ends = (closer, opener)

    def detect(self, chat_template: str) -> bool:
        only_names_tags = self.opener in chat_template and not _FILLED.search(chat_template)
        return only_names_tags or _TAUGHT.search(chat_template) is not None
