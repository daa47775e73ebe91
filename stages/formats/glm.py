"""GLM from 4.5 on: the name, then a pair of tags for each key and each value."""

import regex

from tokenbus.stages.formats.base import NAME, NAME_START
from tokenbus.stages.formats.xml_arguments import XmlFormat


class Glm47(XmlFormat):
    aliases = ("glm", "glm45", "glm47")
    efforts = dict.fromkeys(("minimal", "low", "medium", "high"), "high")  # The default is the most.
    stops = ("<|user|>", "<|observation|>")
    opener = "<tool_call>"
    closer = "</tool_call>"
    inner_tags = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    lead = NAME_START
    value_tags = ("<arg_key>", "</arg_value>")
    call = "<tool_call>NAMEARGUMENTS</tool_call>"
    head = regex.compile(rf"<tool_call>\n*{NAME}\s*(?P<rest><arg_key>|</tool_call>|\{{)")
    follow_up = closer
    ends = (closer, opener)

    member = "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
    first_tags = regex.compile(r"\s*(?:<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>|</tool_call>)")
    next_tags = regex.compile(f"</arg_value>{first_tags.pattern}")
    value_closer = "</arg_value>"

    def detect(self, chat_template: str) -> bool:
        is_grouped = "<tool_calls>" in chat_template  # Hunyuan has the same pairs, in other surroundings.
        return self.opener in chat_template and "<arg_key>" in chat_template and not is_grouped


class Glm45(Glm47):
    """Before 4.7, each part has a line of its own."""

    call = "<tool_call>NAME\nARGUMENTS</tool_call>"
    between = "\n"
    member = "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"

    def detect(self, chat_template: str) -> bool:
        return super().detect(chat_template) and bool(regex.search(r"</arg_key>(\n|\\n)<", chat_template))
