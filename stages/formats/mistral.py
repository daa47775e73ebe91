"""Mistral: `[TOOL_CALLS]NAME[ARGS]{…}`, or in older models a JSON list of calls."""

from tokenbus.stages.formats.format import NAME_START, Thinking, ToolFormat


class Mistral(ToolFormat):
    thinking = Thinking("[THINK]", "[/THINK]")
    opener = "[TOOL_CALLS]"
    lead = NAME_START
    call = "[TOOL_CALLS]NAME[ARGS]ARGUMENTS"

    def detect(self, chat_template: str) -> bool:
        return self.opener in chat_template and "[ARGS]" in chat_template


class MistralList(Mistral):
    """Mistral 7B v0.3, Nemo and others whose tokenizer has no `[ARGS]`."""

    lead = "[ "
    begin = "[TOOL_CALLS]["
    call = '{"name": "NAME", "arguments": ARGUMENTS}'
    between = ", "
    end = "]"

    def detect(self, chat_template: str) -> bool:
        return self.opener in chat_template and "[ARGS]" not in chat_template
