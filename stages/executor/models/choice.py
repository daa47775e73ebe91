"""Chooses whose definition of a model runs: ours where we have one, and else transformers'."""

from pathlib import Path

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.models.architecture import Architecture, NotDefinedHere, read_architecture
from tokenbus.stages.executor.models.generic.definition import Definition

OURS_ONLY = ("enable_lora", "quantization")
"""Settings that replace our decoder's linear layers."""


def choose_definition(settings: Settings, folder: Path, max_len: int) -> Architecture | Definition:
    """Needs no weights. Raises StartupError."""
    if settings.model_impl != "transformers":
        try:
            return read_architecture(folder, max_len)
        except NotDefinedHere as lack:
            if settings.model_impl != "auto":
                raise StartupError(
                    f"{lack} Leave out --model-impl to use transformers' definition."
                ) from None
    from tokenbus.stages.executor.models.generic.config import read_definition  # slow to import

    definition = read_definition(settings, folder, max_len)
    for name in OURS_ONLY:
        if getattr(settings, name, None):
            flag = "--" + name.replace("_", "-")
            raise StartupError(f"{definition.name} runs from its transformers definition. Leave out {flag}.")
    return definition
