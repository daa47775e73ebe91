"""A projection on its way from a checkpoint to a kernel. Every format is read into one of two forms.

Each row has its own scales, so that the rows of several projections can be joined in any order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tokenbus.kernels.gemm.four_bit import MIDDLE, FourBit
from tokenbus.kernels.gemm.fp8 import dequantize

_ROWS_AT_ONCE = 1024
"""Widening takes several times the result's memory, and a layer's experts are one matrix."""

Join = Callable[[list[torch.Tensor]], torch.Tensor]


def interleave(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(parts, 1).flatten(0, 1)


class Scaled(NamedTuple):
    """E4M3 values as int8 [..., rows, inputs], and float32 scales [..., rows, blocks of inputs]."""

    codes: torch.Tensor
    scales: torch.Tensor

    def widen(self, dtype: torch.dtype) -> torch.Tensor:
        return dequantize(self.codes, self.scales, dtype)


class Nibbles(NamedTuple):
    """As `FourBit`, but scales and zero points are [rows, groups], in the types that they were stored in."""

    words: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    depth: int
    group: int
    order: torch.Tensor | None = None
    """With act-order, the input that each column multiplies: [inputs], or for experts [experts, inputs]."""

    def matrix(self, dtype: torch.dtype) -> FourBit:
        """For activations of `dtype`, in `order`."""
        scales = self.scales.to(dtype) if self.scales.is_floating_point() else self.scales
        zeros = None if self.zeros is None or (self.zeros == MIDDLE).all() else _by_group(self.zeros.short())
        return FourBit(self.words, _by_group(scales), zeros, self.depth, self.group)

    def widen(self, dtype: torch.dtype) -> torch.Tensor:
        """Weights are first rounded to the type of their scales, as the formats' own libraries do."""
        zeros = None if self.zeros is None else self.zeros.T
        matrix = FourBit(self.words, self.scales.T, zeros, self.depth, self.group)
        wide = self.words.new_empty(matrix.shape, dtype=dtype)
        orders = [None] if self.order is None else self.order.view(-1, self.depth)
        height = len(wide) // len(orders)
        for expert, order in enumerate(orders):
            columns, end = slice(None) if order is None else order, (expert + 1) * height
            for first in range(expert * height, end, _ROWS_AT_ONCE):
                rows = slice(first, min(first + _ROWS_AT_ONCE, end))
                wide[rows, columns] = matrix.widen(dtype, rows)
        return wide

    def split(self, rows: int) -> list["Nibbles"]:
        """Into matrices of so many rows. It is for MXFP4, which has no zero points and no order."""
        pieces = zip(torch.split(self.words, rows), torch.split(self.scales, rows), strict=True)
        return [self._replace(words=words, scales=scales) for words, scales in pieces]

    def regrouped(self, group: int) -> "Nibbles":
        """The same integers, in groups that divide the present ones."""
        if group == self.group:
            return self
        owners = torch.arange(0, self.depth, group, device=self.words.device) // self.group
        zeros = None if self.zeros is None else self.zeros[:, owners]
        return self._replace(scales=self.scales[:, owners], zeros=zeros, group=group)


Part = torch.Tensor | Scaled | Nibbles


def _by_group(by_row: torch.Tensor) -> torch.Tensor:
    return by_row.T.clone(memory_format=torch.contiguous_format)


def widen(part: Part, dtype: torch.dtype) -> torch.Tensor:
    return part if isinstance(part, torch.Tensor) else part.widen(dtype)


def fuse(parts: Sequence[Part], join: Join, dtype: torch.dtype, *, experts: bool = False) -> Part:
    """One matrix with the rows of all. If one kernel could not multiply by that, it is widened to `dtype`.

    `experts` never multiply the same input, so each may have an order of its own.
    """
    scaled = [part for part in parts if isinstance(part, Scaled)]
    nibbles = [part for part in parts if isinstance(part, Nibbles)]
    if len(scaled) == len(parts):
        return Scaled(join([part.codes for part in scaled]), join([part.scales for part in scaled]))
    if len(nibbles) == len(parts):
        orders = _stack_orders(nibbles)
        if orders is None or experts:
            return _fuse_nibbles(nibbles, join, orders)
        if (orders == orders[0]).all():
            return _fuse_nibbles(nibbles, join, nibbles[0].order)
    return join([widen(part, dtype) for part in parts])


def _stack_orders(parts: list[Nibbles]) -> torch.Tensor | None:
    if all(part.order is None for part in parts):
        return None
    plain = torch.arange(parts[0].depth, dtype=torch.int32, device=parts[0].words.device)
    return torch.stack([plain if part.order is None else part.order for part in parts])


def _fuse_nibbles(parts: list[Nibbles], join: Join, order: torch.Tensor | None) -> Nibbles:
    group, zeros = min(part.group for part in parts), None
    parts = [part.regrouped(group) for part in parts]
    if any(part.zeros is not None for part in parts):
        middle = (torch.full_like(part.scales, MIDDLE, dtype=torch.uint8) for part in parts)
        zeros = join(
            [one if part.zeros is None else part.zeros for part, one in zip(parts, middle, strict=True)]
        )
    words, scales = join([part.words for part in parts]), join([part.scales for part in parts])
    return Nibbles(words, scales, zeros, parts[0].depth, group, order)
