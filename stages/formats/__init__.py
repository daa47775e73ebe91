"""The ways in which models write tool calls. A format is one file, and one entry here."""

from tokenbus.stages.formats.format import ToolFormat
from tokenbus.stages.formats.hermes import Hermes
from tokenbus.stages.formats.llama3_json import Llama3Json

__all__ = ["FORMATS", "ToolFormat", "detect"]

FORMATS: dict[str, ToolFormat] = {"hermes": Hermes(), "llama3_json": Llama3Json()}


def detect(chat_template: str) -> str | None:
    """The name of the format that a template teaches, if we know it."""
    return next((name for name, form in FORMATS.items() if form.detect(chat_template)), None)
