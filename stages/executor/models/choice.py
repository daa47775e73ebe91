"""Chooses whose definition of a model runs: ours where we have one, and else transformers'."""

from dataclasses import replace
from pathlib import Path

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.models.architecture import (
    TEXT_MODELS,
    Architecture,
    NotDefinedHere,
    read_architecture,
)
from tokenbus.stages.executor.models.generic.definition import Definition
from tokenbus.stages.executor.models.quantization import Quantization


def choose_definition(settings: Settings, folder: Path, max_len: int) -> Architecture | Definition:
    """Needs no weights. Raises StartupError."""
    if settings.model_impl != "transformers":
        try:
            shape = read_architecture(folder, max_len)
        except NotDefinedHere as lack:
            if settings.model_impl != "auto":
                raise StartupError(
                    f"{lack} Leave out --model-impl to use transformers' definition."
                ) from None
        else:
            asked = Quantization(published=False) if settings.quantization == "fp8" else None
            return replace(shape, quantization=shape.quantization or asked)
    from tokenbus.stages.executor.models.generic.config import read_definition  # slow to import

    definition = read_definition(settings, folder, max_len)
    if definition.name in TEXT_MODELS:
        raise StartupError(f"{definition.name} takes images only on our own decoder. Leave out --model-impl.")
    for flag, given in [
        ("--enable-lora", settings.enable_lora),
        ("--quantization", settings.quantization != "auto"),
    ]:
        if given:
            raise StartupError(f"{definition.name} runs from its transformers definition. Leave out {flag}.")
    return definition
