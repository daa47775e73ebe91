"""Reads a model's matrices, whether quantized or not."""

import torch

from tokenbus.kernels.gemm.fp8 import BLOCK
from tokenbus.stages.executor.quantized.config import Quantization
from tokenbus.stages.executor.quantized.formats import Format
from tokenbus.stages.executor.quantized.parts import Part, widen
from tokenbus.stages.executor.weights import ALL, Weights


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

    def get(self, name: str, *shape: int, rows: slice = ALL) -> torch.Tensor:
        if len(shape) == 2:
            return widen(self.part(name, *shape, rows=rows), self.dtype)
        return self._source.get(name, *shape, rows=rows)

    def stored(self, name: str, *shape: int, at: tuple[slice, ...] = ()) -> torch.Tensor:
        return self._source.stored(name, *shape, at=at)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._source.shape_of(name)

    def part(self, name: str, *shape: int, rows: slice = ALL) -> Part:
        """As it is stored. The `rows` of a stack are experts."""
        if (stored := self._stored_format(name)) is None:
            return self._source.get(name, *shape, rows=rows)
        if rows == ALL:
            return stored.read(self._source, name, *shape)
        return stored.read(_SomeRows(self._source, shape[0], rows), name, rows.stop - rows.start, *shape[1:])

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


class _SomeRows:
    """The tensors of one quantized matrix, as they would be stored if it had only these rows."""

    _TRANSPOSED = (".qweight", ".qzeros", ".scales")
    """AWQ and GPTQ have the matrix's rows in their last dimension."""
    _STEPS = (1, 8, BLOCK)
    """A tensor has an entry for each row, for each word of 4-bit values, or for each block."""

    def __init__(self, source: Weights, height: int, rows: slice) -> None:
        self.device, self.dtype, self.has = source.device, source.dtype, source.has
        self._source, self._height, self._rows = source, height, rows

    def get(self, name: str, *shape: int, rows: slice = ALL) -> torch.Tensor:
        return self.stored(name, *shape, at=(rows,)).to(self.dtype)

    def stored(self, name: str, *shape: int, at: tuple[slice, ...] = ()) -> torch.Tensor:
        if shape != self.shape_of(name):  # The source says what is wrong.
            return self._source.stored(name, *shape)
        return self._source.stored(name, *self._source.shape_of(name), at=self._index(name))[at]

    def shape_of(self, name: str) -> tuple[int, ...]:
        spans = zip(self._source.shape_of(name), self._index(name), strict=True)
        return tuple(len(range(size)[span]) for size, span in spans)

    def _index(self, name: str) -> tuple[slice, ...]:
        shape = self._source.shape_of(name)
        index, axis = [ALL] * len(shape), -1 if name.endswith(self._TRANSPOSED) else 0
        for step in self._STEPS if shape and not name.endswith("g_idx") else ():
            if shape[axis] * step == self._height:
                index[axis] = slice(self._rows.start // step, -(-self._rows.stop // step))
        return tuple(index)
