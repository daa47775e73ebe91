"""gpt-oss: a turn is a series of messages, each with a header that names its channel and recipient.

A message to a function is a call. One to the user is content, and any other is reasoning.
"""

import regex

from tokenbus.stages.formats.base import NAME, Spell, Thinking, ToolFormat

_NEXT = "<|end|><|start|>assistant"
_RECIPIENT = rf"to=(?:functions\.)?{NAME}"
_REST_OF_HEADER = rf"(?:{_RECIPIENT}|[^<]|<\|channel\|>|<\|constrain\|>)*+<\|message\|>"
_NEW_MESSAGE = rf"(?:<\|call\|>|<\|end\|>)?<\|start\|>{_REST_OF_HEADER}"


class Harmony(ToolFormat):
    aliases = ("openai", "gpt-oss")
    thinking = Thinking("<|channel|>analysis<|message|>", _NEXT, channels=True)
    efforts = dict.fromkeys(("none", "minimal", "low"), "low") | {"medium": "medium"}
    efforts |= dict.fromkeys(("high", "xhigh", "max"), "high")
    stops = ("<|return|>", "<|call|>")
    opener = ""
    inner_tags = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
    call = "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS"
    between = _NEXT
    head = regex.compile(rf"{_NEW_MESSAGE}|<\|(?:channel|constrain)\|>{_REST_OF_HEADER}|<\|message\|>")
    first_head = _RECIPIENT + _REST_OF_HEADER
    stray_tags = regex.compile(
        r"<\|start\|>(?:assistant)?|<\|channel\|>(?:analysis|commentary|final)?|<\|(?:end|constrain)\|>"
    )
    ends = ("<|end|>", "<|start|>", "<|call|>")

    def detect(self, chat_template: str) -> bool:
        return all(tag in chat_template for tag in ("<|start|>", "<|channel|>", "<|message|>", "commentary"))

    def is_built_in(self, header: str) -> bool:
        return "to=functions." not in header

    def is_aside(self, header: str) -> bool:
        return "<|channel|>final" not in header and ("to=" in header or "<|channel|>analysis" in header)

    def one_call(self, name: str, arguments: str, spell: Spell) -> str:
        """The model names the recipient after the channel, and its template names it before."""
        other = " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS"
        return f"{super().one_call(name, arguments, spell)} | {self.lark(other, spell, name, arguments)}"

    def free_answer(self, spell: Spell) -> str | None:
        if spell("<|message|>").startswith('"'):  # Only a special token can end `TEXT`.
            return None
        preamble = f"{self.lark('<|channel|>commentary<|message|>', spell)} TEXT {self.lark(_NEXT, spell)}"
        return f"({preamble})* ({self.answer_header(spell)} TEXT | {self.calls(True, spell)})"

    def answer_header(self, spell: Spell) -> str:
        constraint = self.lark(" <|constrain|>json", spell)
        return f"{self.lark('<|channel|>final', spell)} ({constraint})? {spell('<|message|>')}"
