"""Reads a model's matrices, whether quantized or not."""

import torch

from tokenbus.stages.executor.quantized.config import Quantization
from tokenbus.stages.executor.quantized.formats import Format
from tokenbus.stages.executor.quantized.parts import Part, widen
from tokenbus.stages.executor.weights import Weights


class QuantizedWeights:
    """`Weights` that widen what is stored quantized, for the few matrices that no quantized kernel takes.

    Those are routers, embeddings and the head. Projections are read by `part`.
    """

    def __init__(self, source: Weights, quantization: Quantization | None) -> None:
        self.device, self.dtype = source.device, source.dtype
        self._source, self._quantization = source, quantization
        self._formats = quantization.formats if quantization and quantization.published else []

    def has(self, name: str) -> bool:
        return self._source.has(name) or self._stored_format(name) is not None

    def get(self, name: str, *shape: int) -> torch.Tensor:
        return (
            widen(self.part(name, *shape), self.dtype) if len(shape) == 2 else self._source.get(name, *shape)
        )

    def stored(self, name: str, *shape: int) -> torch.Tensor:
        return self._source.stored(name, *shape)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._source.shape_of(name)

    def part(self, name: str, *shape: int) -> Part:
        """As it is stored."""
        stored = self._stored_format(name)
        return stored.read(self._source, name, *shape) if stored else self._source.get(name, *shape)

    def rounded(self, part: Part, name: str) -> Part:
        """What a quantized checkpoint left unquantized stays so. Random weights follow its config."""
        scheme = self._quantization
        if not isinstance(part, torch.Tensor) or scheme is None or (scheme.published and self.has(name)):
            return part
        wanted = scheme.format_of(name.removesuffix(".weight"))
        return wanted.round(part) if wanted else part

    def is_quantized(self, name: str) -> bool:
        return self._stored_format(name) is not None

    def _stored_format(self, name: str) -> Format | None:
        return next((one for one in self._formats if one.holds(self._source, name)), None)
