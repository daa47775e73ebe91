"""Gemma 4: like JSON, but keys are bare, and strings stand unescaped between two special tokens."""

from tokenbus.stages.formats.format import Thinking, ToolFormat

QUOTE = '<|"|>'


class Gemma4(ToolFormat):
    thinking = Thinking("<|channel>thought", "<channel|>")
    opener = "<|tool_call>"
    closer = "<tool_call|>"
    lead = "c"
    stops = ("<turn|>", "<|tool_response>")
    call = "<|tool_call>call:NAMEARGUMENTS<tool_call|>"

    def detect(self, chat_template: str) -> bool:
        return self.opener in chat_template and QUOTE in chat_template
