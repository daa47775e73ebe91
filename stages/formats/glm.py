"""GLM from 4.5 on: the name, then a pair of tags for each key and each value."""

import re

from tokenbus.stages.formats.format import NAME_START, ToolFormat


class Glm47(ToolFormat):
    opener = "<tool_call>"
    closer = "</tool_call>"
    lead = NAME_START
    stops = ("<|user|>", "<|observation|>")
    call = "<tool_call>NAMEARGUMENTS</tool_call>"

    def detect(self, chat_template: str) -> bool:
        # Hunyuan has the same pairs, in a group of calls.
        return all(tag in chat_template for tag in (self.opener, "<arg_key>")) and (
            "<tool_calls>" not in chat_template
        )


class Glm45(Glm47):
    """Before 4.7, each part has a line of its own."""

    call = "<tool_call>NAME\nARGUMENTS</tool_call>"
    between = "\n"

    def detect(self, chat_template: str) -> bool:
        return super().detect(chat_template) and bool(re.search(r"</arg_key>(\n|\\n)<", chat_template))
