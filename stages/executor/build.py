"""Picks the engine for a model: the one that generates, or the one that pools. It imports only that one."""

from collections.abc import Callable
from pathlib import Path

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import ModelCard
from tokenbus.stages.executor.io.service import Engine, ExecutorService
from tokenbus.stages.recipe import read_recipe
from tokenbus.stages.vocab import Vocab


def check_model(settings: Settings, card: ModelCard, folder: Path) -> None:
    """Needs no weights. Raises StartupError."""
    if (recipe := read_recipe(settings, folder)) is None:
        from tokenbus.stages.executor.models.choice import choose_definition

        choose_definition(settings, folder, card.max_model_len)
    elif settings.quantization != "auto":
        raise StartupError("FP8 is supported only for models that generate. Leave out --quantization.")
    elif settings.enable_lora:
        raise StartupError("Adapters are supported only for models that generate. Leave out --enable-lora.")
    else:
        from tokenbus.stages.executor.pooling.load import read_config

        read_config(folder, recipe)


def build_engine(
    settings: Settings,
    card: ModelCard,
    folder: Path,
    vocab: Vocab,
    service: ExecutorService,
    progress: Callable[[str], None],
) -> Engine:
    if (recipe := read_recipe(settings, folder)) is None:
        from tokenbus.stages.executor.load import load_engine

        engine = load_engine(settings, card, folder, vocab, name=service.name, progress=progress)
        service.open_adapters(engine.library)
        return engine
    from tokenbus.stages.executor.pooling.load import load_pooling_engine

    return load_pooling_engine(
        settings, recipe, folder, name=service.name, progress=progress, send_ahead=service.send_ahead
    )
