"""Qwen3-Coder, and Qwen3.5 and later: a tag for the function, and one for each parameter."""

import regex

from tokenbus.stages.formats.base import NAME
from tokenbus.stages.formats.xml_arguments import XmlFormat

_KEY = r"<parameter=(?P<key>[^>\n]*)>"


class Qwen3Coder(XmlFormat):
    aliases = ("qwen3_xml",)
    stops = ("<|im_end|>",)
    opener = "<tool_call>"
    closer = "</tool_call>"
    lead = "<"
    value_tags = ("<parameter=", "</parameter>")
    call = "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>"
    between = "\n"
    alt_opener = "<function="
    head = regex.compile(
        rf"<tool_call>\s*<function={NAME}>|<function={NAME}>\s*(?P<rest><parameter=|</function>)"
    )
    follow_up = "</function>|</tool_call>"
    ends = ("</function>", closer)

    member = "<parameter=KEY>\nVALUE\n</parameter>\n"
    first_tags = regex.compile(rf"\s*(?:{_KEY}|{follow_up})")
    next_tags = regex.compile(
        rf"\n?</parameter>{first_tags.pattern}|(?P<unclosed>\n)(?:{_KEY}|</function>\s*</tool_call>)"
    )
    value_closer = "</parameter>"
    reserved = ("\n<parameter=", closer)
    padding = "\n"
    writes_python = True

    def detect(self, chat_template: str) -> bool:
        return all(tag in chat_template for tag in (self.opener, "<function=", "<parameter="))
