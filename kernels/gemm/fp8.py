"""Weights of one byte each (E4M3), with a scale for every 128 inputs, and how a kernel reads them.

This is the portable form, for any GPU and shape. A tile is widened to the activations' type in registers,
with integer operations and one multiplication, so no FP8 instruction is needed.
"""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from tokenbus.kernels.backend import tl, triton
from tokenbus.kernels.tiles import tiles_of

BLOCK = 128
LARGEST = torch.finfo(torch.float8_e4m3fn).max
MAX_SCALE = 255.0
"""Kernels multiply a scale by 2**120, and the result must be finite."""

_BLOCK = tl.constexpr(BLOCK)
_REBIAS = tl.constexpr(2.0**120)
"""E4M3's exponent is biased by 7, and that of bfloat16 and float32 by 127."""

# Each of a word's bytes is sign-extended to 16 bits, shifted until its exponent and mantissa lie where
# bfloat16 has them, and masked. That is its value over _REBIAS, for subnormals too.
_SPREAD = tl.constexpr("""{
.reg .b32 low, high;
prmt.b32 low, $4, 0, 0x9180;
prmt.b32 high, $4, 0, 0xB3A2;
shl.b32 low, low, 4;
shl.b32 high, high, 4;
and.b32 low, low, 0x87F087F0;
and.b32 high, high, 0x87F087F0;
mov.b32 {$0, $1}, low;
mov.b32 {$2, $3}, high;
}""")
# Two products at once. Ampere multiplies pairs only with an addend, so this adds minus zero.
_TIMES = tl.constexpr("{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }")

# Both of those for four adjacent codes, with _REBIAS as the factor.
_WIDEN = tl.constexpr("""{
.reg .b32 low, high, rebias, zero;
mov.b32 rebias, 0x7B807B80;
mov.b32 zero, 0x80008000;
prmt.b32 low, $2, 0, 0x9180;
prmt.b32 high, $2, 0, 0xB3A2;
shl.b32 low, low, 4;
shl.b32 high, high, 4;
and.b32 low, low, 0x87F087F0;
and.b32 high, high, 0x87F087F0;
fma.rn.bf16x2 $0, low, rebias, zero;
fma.rn.bf16x2 $1, high, rebias, zero;
}""")


class Fp8(NamedTuple):
    """A matrix. Each row has its own scales, so that rows of several matrices can be joined in any order."""

    words: torch.Tensor
    """int32 [rows, depth / 4], padded with zeros to whole groups of 16 inputs.

    A group's word i has its inputs 2i, 2i + 1, 2i + 8 and 2i + 9: what one thread gives a tensor core.
    """
    scales: torch.Tensor
    """[blocks of inputs, rows]"""
    depth: int

    @staticmethod
    def of(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> "Fp8":
        """From int8 `codes` and `scales` of [rows, blocks], for activations of `dtype`."""
        rows, depth = codes.shape
        padded = functional.pad(codes, (0, -depth % 16)) if depth % 16 else codes
        words = padded.view(rows, -1, 2, 4, 2).transpose(2, 3).reshape(rows, -1).view(torch.int32)
        kept = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        return Fp8(words, scales.T.to(kept).clone(memory_format=torch.contiguous_format), depth)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self.depth

    def widen(self, dtype: torch.dtype, rows: slice = slice(None)) -> torch.Tensor:
        words = self.words[rows]
        codes = words.view(torch.int8).view(len(words), -1, 4, 2, 2).transpose(2, 3).flatten(1)
        return dequantize(codes[:, : self.depth], self.scales[:, rows].T, dtype)

    def describe(self, n: int, k: int) -> tuple[Any, Any]:
        """What `load_fp8` takes, for tiles of `n` rows and `k` inputs."""
        scales = tiles_of(self.scales, max(k // BLOCK, 1), n)
        return tiles_of(self.words, n, k // 4), scales


def saturate(values: torch.Tensor) -> torch.Tensor:
    """The nearest E4M3, as a GPU rounds. PyTorch alone may turn what is too large into NaN."""
    return values.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    values = codes.view(torch.float8_e4m3fn).to(torch.promote_types(dtype, torch.float32))
    return values.mul_(scales.repeat_interleave(BLOCK, 1)[:, : codes.shape[1]]).to(dtype)


@triton.jit
def widen_tile(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`tile.to(dtype)`, which from E4M3 to bfloat16 would take a slow instruction for each value."""
    if tile.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        tile = tl.inline_asm_elementwise(
            _WIDEN, "=r,=r,r", [tile.to(tl.int8, bitcast=True)], tl.bfloat16, True, 4
        )
    return tile.to(dtype)


@triton.jit
def _spread(words: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """What _SPREAD does, for one byte and in float32."""
    return (((words << (24 - 8 * BYTE)) >> 4) & ~0x780FFFFF).to(tl.float32, bitcast=True)


@triton.jit
def load_fp8(
    weight: tl.tensor, scales: tl.tensor, first_row: tl.tensor, first_input: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    N: tl.constexpr = weight.block_shape[0]
    K: tl.constexpr = weight.block_shape[1] * 4
    words = weight.load([first_row, first_input // 4])
    BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
    scale = scales.load([first_input // _BLOCK, first_row])
    scale = (scale.to(tl.float32) * _REBIAS).to(scale.dtype)
    scale = tl.reshape(tl.broadcast_to(scale.T[:, :, None], [N, BLOCKS, K // BLOCKS]), [N, K])
    if dtype == tl.bfloat16:
        a, b, c, d = tl.inline_asm_elementwise(
            _SPREAD,
            "=h,=h,=h,=h,r",
            [words],
            (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
            True,
            1,
        )
    else:
        a, b, c, d = _spread(words, 0), _spread(words, 1), _spread(words, 2), _spread(words, 3)
    # This moves no data: the words were packed so that each weight is already in its thread.
    tile = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), [N, K // 16, 4, 2, 2])
    tile = tl.reshape(tl.permute(tile, [0, 1, 3, 2, 4]), [N, K])
    if dtype == tl.bfloat16:
        tile = tl.inline_asm_elementwise(_TIMES, "=r,r,r", [tile, scale], tl.bfloat16, True, 2)
    else:
        tile = (tile * scale).to(dtype)
    return tile
