"""The model families: how each marks its thinking and writes its tool calls. A family is one file."""

from tokenbus.infra.errors import StartupError
from tokenbus.stages.formats.base import ToolFormat
from tokenbus.stages.formats.deepseek import DeepSeekV3, DeepSeekV31
from tokenbus.stages.formats.gemma4 import Gemma4
from tokenbus.stages.formats.glm import Glm45, Glm47
from tokenbus.stages.formats.harmony import Harmony
from tokenbus.stages.formats.hermes import Hermes
from tokenbus.stages.formats.llama3_json import Llama3Json
from tokenbus.stages.formats.mistral import Mistral, MistralList
from tokenbus.stages.formats.qwen3_coder import Qwen3Coder

__all__ = ["FORMATS", "ToolFormat", "choose", "detect"]

FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "llama3_json": Llama3Json(),
    "qwen3_coder": Qwen3Coder(),
    "glm45": Glm45(),
    "glm47": Glm47(),
    "deepseek_v3": DeepSeekV3(),
    "deepseek_v31": DeepSeekV31(),
    "mistral": Mistral(),
    "mistral_list": MistralList(),
    "gemma4": Gemma4(),
    "harmony": Harmony(),
}
"""In order: a chat template has the first format that detects it."""


def detect(chat_template: str) -> str | None:
    """The name of the format that a template teaches, if we know it."""
    return next((name for name, form in FORMATS.items() if form.detect(chat_template)), None)


def choose(flag: str | None, chat_template: str) -> str | None:
    """The format to serve with, given `--tool-call-parser`. None if the template has one that we lack."""
    detected = detect(chat_template)
    if flag is None:
        # A template that knows no tools is taught Hermes's format by the tokenizer stage.
        return detected or (None if "tool" in chat_template else "hermes")
    named = [name for name, form in FORMATS.items() if flag == name or flag in form.aliases]
    if not named:
        raise StartupError(f"--tool-call-parser must be one of {', '.join(FORMATS)}, not {flag!r}.")
    # Other servers have one name for all of a family's generations.
    return detected if detected in named else flag if flag in FORMATS else named[0]
