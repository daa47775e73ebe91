"""What differs between vision models, ahead of the executor."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from PIL import Image

from tokenbus.schemas.images import Vision


class Cut(NamedTuple):
    tiles: list[Image.Image]
    text: str
    """What takes the image's place in the prompt. It has a placeholder for each position of each tile."""


class Tiler(ABC):
    def __init__(self, vision: Vision) -> None:
        self.vision = vision

    @staticmethod
    @abstractmethod
    def describe(family: str, config: dict[str, Any], processor: dict[str, Any]) -> Vision:
        """From config.json and the image processor's. Raises ValueError, LookupError or TypeError."""

    @abstractmethod
    def cut(self, image: Image.Image, *, low_detail: bool) -> Cut: ...
