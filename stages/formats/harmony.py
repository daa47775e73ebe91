"""gpt-oss: a turn is a series of messages, each with a header that names its channel and recipient."""

from tokenbus.stages.formats.format import Thinking, ToolFormat

NEXT = "<|end|><|start|>assistant"


class Harmony(ToolFormat):
    thinking = Thinking("<|channel|>analysis<|message|>", NEXT, channels=True)
    opener = ""
    stops = ("<|return|>", "<|call|>")
    call = "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS"
    between = NEXT

    def detect(self, chat_template: str) -> bool:
        return all(tag in chat_template for tag in ("<|start|>", "<|channel|>", "<|message|>"))
