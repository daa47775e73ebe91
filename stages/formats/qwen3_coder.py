"""Qwen3-Coder, and Qwen3.5 and later: a tag for the function, and one for each parameter."""

from tokenbus.stages.formats.format import ToolFormat


class Qwen3Coder(ToolFormat):
    opener = "<tool_call>"
    closer = "</tool_call>"
    lead = "<"
    stops = ("<|im_end|>",)
    call = "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>"
    between = "\n"

    def detect(self, chat_template: str) -> bool:
        return all(tag in chat_template for tag in (self.opener, "<function=", "<parameter="))
