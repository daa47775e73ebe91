"""DeepSeek: a group of calls, each with a name and a JSON object between special tokens."""
# ruff: noqa: RUF001

import regex

from tokenbus.stages.formats.base import NAME, ToolFormat

CALLS, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEP, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_FENCE = r"(?:```(?:json)?\s*)?"
_V3_HEAD = rf"{CALL}\s*function{SEP}{NAME}\s*{_FENCE}(?P<rest>\{{)"
_V31_HEAD = rf"{CALL}\s*{NAME}\s*{SEP}"


class DeepSeekV31(ToolFormat):
    aliases: tuple[str, ...] = ("deepseekv31",)
    opener = begin = CALLS
    closer = end = CALLS_END
    inner_tags = (CALL, SEP, CALL_END)
    lead = "<"
    call = f"{CALL}NAME{SEP}ARGUMENTS{CALL_END}"
    head = regex.compile(rf"{CALLS}\s*{_V31_HEAD}")
    follow_up = f"{_V31_HEAD}|{CALL_END}|{CALLS_END}"
    ends: tuple[str, ...] = (CALL_END, CALLS_END)

    def detect(self, chat_template: str) -> bool:
        # From V3.2 on, calls are in DSML.
        return CALLS in chat_template and SEP in chat_template and "DSML" not in chat_template


class DeepSeekV3(DeepSeekV31):
    """V3, R1 and its distils put the arguments in a code fence."""

    aliases = ("deepseekv3",)
    call = f"{CALL}function{SEP}NAME\n```json\nARGUMENTS\n```{CALL_END}"
    between = "\n"
    head = regex.compile(rf"{CALLS}\s*{_V3_HEAD}")
    follow_up = f"{_V3_HEAD}|{_FENCE}(?:{CALL_END}|{CALLS_END})"
    ends = ("```", CALL_END, CALLS_END)

    def detect(self, chat_template: str) -> bool:
        return super().detect(chat_template) and "```json" in chat_template
