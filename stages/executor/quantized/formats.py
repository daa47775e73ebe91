"""The formats in which checkpoints store a projection, a class for each.

A module's tensors say whether it is quantized, and in which groups. A format's fields serve where there are
no tensors: to tell a model's size from its config, and to round random weights.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn import functional

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.gemm.four_bit import (
    E2M1,
    MAX_EXPONENT,
    MAX_GROUP,
    MIDDLE,
    RUN,
    pack_codes,
    pack_e2m1,
    split_nibbles,
)
from tokenbus.kernels.gemm.fp8 import BLOCK, LARGEST, MAX_SCALE, saturate
from tokenbus.stages.executor.quantized.parts import Nibbles, Scaled
from tokenbus.stages.executor.weights import Weights

WHOLE = -1
"""In place of a size: one scale serves all of a matrix's rows, or all of a row's inputs."""


class Format(Protocol):
    """`name` is what the tensor would be called if it were not quantized, such as `mlp.up_proj.weight`."""

    @property
    def bits(self) -> float:
        """What a weight takes on a GPU, with its share of the scales."""

    def holds(self, weights: Weights, name: str) -> bool: ...
    def read(self, weights: Weights, name: str, *shape: int) -> Scaled | Nibbles: ...
    def round(self, weight: torch.Tensor) -> Scaled | Nibbles: ...


def _cdiv(size: int, step: int) -> int:
    return -(-size // step)


def _blocks(weight: torch.Tensor, rows: int, inputs: int) -> torch.Tensor:
    """float32 [blocks down, rows, blocks across, inputs], padded with zeros."""
    padded = functional.pad(weight.float(), (0, -weight.shape[1] % inputs, 0, -len(weight) % rows))
    return padded.reshape(len(padded) // rows, rows, -1, inputs)


def _read(weights: Weights, name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    tensor = weights.stored(name, *shape)
    if tensor.dtype != dtype:
        raise StartupError(
            f"{name} is {tensor.dtype}, and only {dtype} is supported. Choose another checkpoint."
        )
    return tensor


def _read_scales(weights: Weights, name: str, *shape: int) -> torch.Tensor:
    scales = weights.stored(name, *shape)
    if scales.dtype == torch.float8_e8m0fnu:  # powers of two
        scales = scales.float()
    if not scales.is_floating_point() or scales.itemsize == 1:
        raise StartupError(
            f"{name} has scales of {scales.dtype}, which are not supported. Choose another checkpoint."
        )
    if not (scales.abs() <= MAX_SCALE).all():
        raise _too_large(name)
    return scales


def _too_large(name: str) -> StartupError:
    return StartupError(f"The scales in {name} are too large or not finite. Download the model again.")


@dataclass(frozen=True)
class Float8:
    """E4M3, with a scale for each block, each row or the whole tensor. It may be a stack of experts."""

    block: tuple[int, int] = (BLOCK, BLOCK)
    bits = 8.0

    def holds(self, weights: Weights, name: str) -> bool:
        return weights.has(name) and (weights.has(f"{name}_scale_inv") or weights.has(f"{name}_scale"))

    def read(self, weights: Weights, name: str, *shape: int) -> Scaled:
        *stack, rows, inputs = shape
        codes = _read(weights, name, torch.float8_e4m3fn, *shape).view(torch.int8)
        name += "_scale_inv" if weights.has(f"{name}_scale_inv") else "_scale"  # Both are factors.
        stored, blocks = weights.shape_of(name), (_cdiv(rows, BLOCK), _cdiv(inputs, BLOCK))
        if stored[len(stack) :] in ((), (1,), (1, 1), (rows,), (rows, 1)):
            scales = _read_scales(weights, name, *stack, *stored[len(stack) :]).reshape(*stack, -1, 1)
        else:
            scales = _read_scales(weights, name, *stack, *blocks).repeat_interleave(BLOCK, -2)[..., :rows, :]
        return Scaled(codes, scales.float().expand(*stack, rows, blocks[1]))

    def round(self, weight: torch.Tensor) -> Scaled:
        """Scale each block so that its largest weight is E4M3's largest, and round to the nearest."""
        rows, inputs = weight.shape
        height, width = (
            whole if size == WHOLE else size for size, whole in zip(self.block, weight.shape, strict=True)
        )
        blocks = _blocks(weight, height, width)
        # A kernel may hold scales in bfloat16. If they are rounded first, that loses nothing.
        scales = (blocks.abs().amax((1, 3)) / LARGEST).clamp(min=2.0**-100).bfloat16().float()
        codes = saturate(blocks / scales[:, None, :, None]).flatten(2).flatten(0, 1)[:rows, :inputs]
        by_row = scales.repeat_interleave(height, 0)[:rows].expand(rows, _cdiv(inputs, BLOCK))
        return Scaled(codes.view(torch.int8), by_row)


@dataclass(frozen=True)
class Int4:
    """What the formats of integers share. A weight is (code - zero point) * scale."""

    group: int
    symmetric: bool

    @property
    def _kept_group(self) -> int:
        return MAX_GROUP if self.group == WHOLE else min(self.group, MAX_GROUP)

    @property
    def bits(self) -> float:
        return 4 + (16 if self.symmetric else 32) / self._kept_group

    def round(self, weight: torch.Tensor) -> Nibbles:
        groups = _blocks(weight, 1, self._kept_group)[:, 0]
        least, most = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
        span = 2 * torch.maximum(-least, most) if self.symmetric else most - least
        scales = (span / 15).clamp(min=2.0**-14).bfloat16()
        zeros = torch.full_like(least, MIDDLE) if self.symmetric else (-least / scales).round().clamp(0, 15)
        codes = (groups / scales + zeros).round_().clamp_(0, 15).byte().flatten(1)[:, : weight.shape[1]]
        return Nibbles(
            pack_codes(codes), scales[..., 0], zeros[..., 0].byte(), weight.shape[1], self._kept_group
        )


def _count_groups(weights: Weights, scales: str, axis: int) -> int:
    shape = weights.shape_of(scales)
    return shape[axis] if len(shape) == 2 else 1


def _integers(
    name: str,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    owners: torch.Tensor | None = None,
) -> Nibbles:
    """`owners` gives each input's group. Act-order scatters a group's inputs, and they are gathered here."""
    depth, count, order = codes.shape[1], scales.shape[1], None
    group = max(1 << (_cdiv(depth, max(count, 1)) - 1).bit_length(), RUN if count > 1 else MAX_GROUP)
    regular = torch.arange(depth, device=codes.device) // group
    if owners is not None and not torch.equal(owners.long(), regular):
        owners, order = owners.sort(stable=True)
        codes, order = codes[:, order], order.int()
    if count != _cdiv(depth, group) or (owners is not None and not torch.equal(owners.long(), regular)):
        raise StartupError(
            f"The {count} groups of {name} do not each have {RUN} inputs, or one greater power of two. "
            "Choose another checkpoint."
        )
    return Nibbles(pack_codes(codes), scales, zeros, depth, group, order).regrouped(min(group, MAX_GROUP))


def _read_nibbles(weights: Weights, name: str, *shape: int) -> torch.Tensor:
    """Of a tensor that is packed along its last dimension."""
    return split_nibbles(_read(weights, name, torch.int32, shape[0], _cdiv(shape[1], 8)))[:, : shape[1]]


def _read_nibbles_down(weights: Weights, name: str, *shape: int) -> torch.Tensor:
    """Of a tensor that is packed along its first dimension. The result is transposed."""
    return split_nibbles(_read(weights, name, torch.int32, _cdiv(shape[0], 8), shape[1]).T)[:, : shape[0]]


def _beside(name: str, other: str) -> str:
    return name.removesuffix("weight") + other


@dataclass(frozen=True)
class Awq(Int4):
    """AutoAWQ's GEMM layout. A word has eight outputs of one input: the even ones, and then the odd."""

    def holds(self, weights: Weights, name: str) -> bool:
        return weights.has(_beside(name, "qweight"))

    def read(self, weights: Weights, name: str, *shape: int) -> Nibbles:
        (rows, inputs), count = shape, _count_groups(weights, _beside(name, "scales"), 0)

        def by_row(tensor: str, height: int) -> torch.Tensor:
            nibbles = _read_nibbles(weights, _beside(name, tensor), height, rows)
            return nibbles.view(height, -1, 2, 4).permute(1, 3, 2, 0).reshape(rows, height)

        scales = _read_scales(weights, _beside(name, "scales"), count, rows).T
        return _integers(name, by_row("qweight", inputs), scales, by_row("qzeros", count))


@dataclass(frozen=True)
class Gptq(Int4):
    """A word has eight inputs of one output, or one group's zero points for eight outputs."""

    zero_offset: int = 1
    """The first version of the format stores each zero point less 1."""

    def holds(self, weights: Weights, name: str) -> bool:
        return weights.has(_beside(name, "qweight"))

    def read(self, weights: Weights, name: str, *shape: int) -> Nibbles:
        (rows, inputs), count = shape, _count_groups(weights, _beside(name, "scales"), 0)
        codes = _read_nibbles_down(weights, _beside(name, "qweight"), inputs, rows)
        scales = _read_scales(weights, _beside(name, "scales"), count, rows).T
        # The offset was taken from whole words, so a zero point of 0 borrowed from its neighbour.
        words = _read(weights, _beside(name, "qzeros"), torch.int32, count, _cdiv(rows, 8))
        zeros = split_nibbles(words + self.zero_offset * 0x11111111)[:, :rows].T
        owners = weights.stored(g_idx, inputs) if weights.has(g_idx := _beside(name, "g_idx")) else None
        return _integers(name, codes, scales, zeros, owners)


@dataclass(frozen=True)
class PackQuantized(Int4):
    """compressed-tensors' integers. They are signed, but stored with 8 added, as are their zero points."""

    def holds(self, weights: Weights, name: str) -> bool:
        return weights.has(f"{name}_packed")

    def read(self, weights: Weights, name: str, *shape: int) -> Nibbles:
        (rows, inputs), count = shape, _count_groups(weights, f"{name}_scale", 1)
        codes = _read_nibbles(weights, f"{name}_packed", rows, inputs)
        scales, zeros = _read_scales(weights, f"{name}_scale", rows, count), None
        if weights.has(points := f"{name}_zero_point"):
            if weights.shape_of(points) == (rows, count):  # Early releases left them as int8.
                zeros = (_read(weights, points, torch.int8, rows, count) + MIDDLE).byte()
            else:
                zeros = _read_nibbles_down(weights, points, rows, count).T
        owners = weights.stored(f"{name}_g_idx", inputs) if weights.has(f"{name}_g_idx") else None
        # Where calibration set no order, the tensor is left at -1.
        return _integers(name, codes, scales, zeros, None if owners is None or (owners < 0).all() else owners)


@dataclass(frozen=True)
class Mxfp4:
    """A stack of experts. A byte has two E2M1 values, the low nibble first. Each 32 share an exponent."""

    bits = 4 + 8 / RUN

    def holds(self, weights: Weights, name: str) -> bool:
        return weights.has(f"{name}_blocks")

    def read(self, weights: Weights, name: str, *shape: int) -> Nibbles:
        """One expert's rows follow another's."""
        *rows, inputs = shape
        blocks = _read(weights, f"{name}_blocks", torch.uint8, *rows, inputs // RUN, RUN // 2)
        exponents = _read(weights, f"{name}_scales", torch.uint8, *rows, inputs // RUN)
        if (exponents > MAX_EXPONENT).any():
            raise _too_large(f"{name}_scales")
        for expert in blocks.flatten(-2):  # in place, since a layer's experts may take gigabytes
            expert.copy_(pack_e2m1(split_nibbles(expert)).view(torch.uint8))
        words = blocks.view(-1, inputs // 2).view(torch.int32)
        return Nibbles(words, exponents.flatten(0, -2), None, inputs, RUN)

    def round(self, weight: torch.Tensor) -> Nibbles:
        runs, values = _blocks(weight, 1, RUN)[:, 0], torch.tensor(E2M1, device=weight.device)
        exponents = (runs.abs().amax(2) / E2M1[-1]).clamp(min=2.0**-126).log2().ceil()
        sizes = torch.bucketize(
            runs.abs() / exponents.exp2()[..., None], (values[1:] + values[:-1]) / 2, out_int32=True
        )
        codes = sizes.byte() | (runs < 0).byte() << 3
        return Nibbles(pack_e2m1(codes.flatten(1)), (exponents + 127).byte(), None, weight.shape[1], RUN)
