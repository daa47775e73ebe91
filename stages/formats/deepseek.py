"""DeepSeek: a group of calls, each with a name and a JSON object between special tokens."""
# ruff: noqa: RUF001

from tokenbus.stages.formats.format import ToolFormat

CALL, SEP, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class DeepSeekV31(ToolFormat):
    opener = begin = "<｜tool▁calls▁begin｜>"
    closer = end = "<｜tool▁calls▁end｜>"
    lead = "<"
    call = f"{CALL}NAME{SEP}ARGUMENTS{CALL_END}"

    def detect(self, chat_template: str) -> bool:
        # From V3.2 on, calls are in DSML.
        return self.opener in chat_template and SEP in chat_template and "DSML" not in chat_template


class DeepSeekV3(DeepSeekV31):
    """V3, R1 and its distils put the arguments in a code fence."""

    call = f"{CALL}function{SEP}NAME\n```json\nARGUMENTS\n```{CALL_END}"
    between = "\n"

    def detect(self, chat_template: str) -> bool:
        return super().detect(chat_template) and "```json" in chat_template
