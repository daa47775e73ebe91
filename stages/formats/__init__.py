"""The model families: how each marks its thinking and writes its tool calls. A family is one file."""

from tokenbus.stages.formats.deepseek import DeepSeekV3, DeepSeekV31
from tokenbus.stages.formats.format import ToolFormat
from tokenbus.stages.formats.gemma4 import Gemma4
from tokenbus.stages.formats.glm import Glm45, Glm47
from tokenbus.stages.formats.harmony import Harmony
from tokenbus.stages.formats.hermes import Hermes
from tokenbus.stages.formats.llama3_json import Llama3Json
from tokenbus.stages.formats.mistral import Mistral, MistralList
from tokenbus.stages.formats.qwen3_coder import Qwen3Coder

__all__ = ["FORMATS", "ToolFormat", "detect"]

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
"""The first that detects a template is its format."""


def detect(chat_template: str) -> str | None:
    """The name of the format that a template teaches, if we know it."""
    return next((name for name, form in FORMATS.items() if form.detect(chat_template)), None)
