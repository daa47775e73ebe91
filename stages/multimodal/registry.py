"""The vision models that are served, and how a model's folder says which it is."""

from pathlib import Path
from typing import Any, Protocol

from PIL.Image import Image

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.images import Vision
from tokenbus.stages.model.files import architecture_of, read_json
from tokenbus.stages.multimodal.idefics3 import Idefics3Tiler


class Tiler(Protocol):
    """What differs between families of vision models, ahead of the executor."""

    def describe(self, family: str, config: dict[str, Any], processor: dict[str, Any]) -> Vision:
        """Reads config.json and the image processor's config. Raises ValueError, LookupError or TypeError."""

    def cut(self, vision: Vision, image: Image, *, low_detail: bool) -> tuple[list[Image], str]:
        """The tiles, and the text that stands for them in the prompt: a placeholder for each position."""


TILERS: dict[str, Tiler] = {"Idefics3ForConditionalGeneration": Idefics3Tiler()}


def read_vision(settings: Settings, folder: Path, config: dict[str, Any]) -> Vision | None:
    family = architecture_of(config)
    options = settings.mm_processor_kwargs
    if family not in TILERS:
        if options:
            raise StartupError(f"{settings.model} takes no images. Leave out --mm-processor-kwargs.")
        return None
    try:
        return TILERS[family].describe(family, config, read_processor(folder) | options)
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(
            f"Cannot use this model's image processor ({type(error).__name__}: {error}). "
            "Check preprocessor_config.json and --mm-processor-kwargs."
        ) from None


def read_processor(folder: Path) -> dict[str, Any]:
    """The image processor's configuration. Newer checkpoints have it inside the whole processor's."""
    whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    nested = read_json(whole).get("image_processor")
    if not nested and not own.is_file():
        raise StartupError(f"{folder} lacks {own.name}. Download the whole model again.")
    return dict(nested or read_json(own))
