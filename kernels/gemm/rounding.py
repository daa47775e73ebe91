"""Rounds activations to FP8 (E4M3), with a scale for every 128 inputs of each row.

Both kernels call `admit_next`, so that the product after them loads its weights ahead of time.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

from tokenbus.kernels.backend import admit_next, follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.gemm.fp8 import BLOCK, LARGEST
from tokenbus.kernels.norm import rms_norm

_BLOCK = tl.constexpr(BLOCK)
_LEAST_PEAK = 2.0**-60
_LARGEST, _LEAST = tl.constexpr(LARGEST), tl.constexpr(_LEAST_PEAK)


class Rounded(NamedTuple):
    codes: torch.Tensor
    """E4M3 [rows, depth]"""
    scales: torch.Tensor
    """float32 [blocks of inputs, rows]. Its stride is a multiple of 16."""

    @staticmethod
    def empty(rows: int, depth: int, device: torch.device) -> "Rounded":
        codes = torch.empty(rows, depth, dtype=torch.float8_e4m3fn, device=device)
        scales = torch.empty(-(-depth // BLOCK), rows + -rows % 16, dtype=torch.float32, device=device)
        return Rounded(codes, scales[:, :rows])

    @property
    def is_cuda(self) -> bool:
        return self.codes.is_cuda

    def widen(self, dtype: torch.dtype) -> torch.Tensor:
        scales = self.scales.T.repeat_interleave(BLOCK, 1)[:, : self.codes.shape[1]]
        return self.codes.to(dtype) * scales.to(dtype)


class AlsoRounded(torch.Tensor):
    """Activations that their kernel rounded too. They must not be changed in place."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    rounded: Rounded

    @staticmethod
    def of(x: torch.Tensor, rounded: Rounded) -> "AlsoRounded":
        both = x.as_subclass(AlsoRounded)
        both.rounded = rounded
        return both


@triton.jit
def _round_blocks(values: tl.tensor) -> tl.tensor:
    """The codes and scales of float32 [blocks, 128]."""
    peaks = tl.maximum(tl.max(tl.abs(values), 1), _LEAST)
    return (values * tl.div_rn(_LARGEST, peaks)[:, None]).to(tl.float8e4nv), peaks * (1 / _LARGEST)


@triton.jit(do_not_specialize=["rows"])
def _round_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    DEPTH: tl.constexpr,
    M: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    admit_next(CHAINED)
    follow_previous(CHAINED)
    BLOCKS: tl.constexpr = DEPTH // _BLOCK
    block, row = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS * M + tl.arange(0, M)
    at = row.to(tl.int64)[:, None] * DEPTH + block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    values = tl.load(x + at, (row < rows)[:, None], 0.0).to(tl.float32)
    rounded, scale = _round_blocks(values)
    tl.store(codes + at, rounded, (row < rows)[:, None])
    tl.store(scales + block * stride + row, scale, row < rows)


def _round_rows_ref(x: torch.Tensor) -> Rounded:
    out = Rounded.empty(len(x), x.shape[1], x.device)
    blocks = functional.pad(x.float(), (0, -x.shape[1] % BLOCK)).view(len(x), -1, BLOCK)
    peaks = blocks.abs().amax(2).clamp(min=_LEAST_PEAK)
    factors = torch.full_like(peaks, LARGEST) / peaks
    out.codes.copy_((blocks * factors[:, :, None]).flatten(1)[:, : x.shape[1]])
    out.scales.copy_(peaks.T * (1 / LARGEST))
    return out


@with_reference(_round_rows_ref)
def round_rows(x: torch.Tensor) -> Rounded:
    (rows, depth), height = x.shape, 32
    out = Rounded.empty(rows, depth, x.device)
    grid = (triton.cdiv(rows, height) * (depth // BLOCK),)
    _round_rows[grid](x, *out, rows, out.scales.stride(0), depth, height, **gpu_of(x.device).chained)
    return out


def as_rounded(x: torch.Tensor) -> Rounded:
    return x.rounded if isinstance(x, AlsoRounded) else round_rows(x)


@triton.jit
def _norm_and_round(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    admit_next(CHAINED)
    row, block = tl.program_id(0), tl.arange(0, BLOCKS)
    column = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    at, inside = row.to(tl.int64) * WIDTH + column, column < WIDTH
    factors = tl.load(weight + column, inside, 0.0).to(tl.float32)
    follow_previous(CHAINED)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    squares = tl.sum(tl.sum(values * values, 1))
    normal = (values * tl.rsqrt(squares / WIDTH + eps) * factors).to(out.dtype.element_ty)
    tl.store(out + at, normal, inside)
    rounded, scale = _round_blocks(normal.to(tl.float32))
    tl.store(codes + at, rounded, inside)
    tl.store(scales + block * stride + row, scale, block < WIDTH // _BLOCK)


def _norm_and_round_ref(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    out = rms_norm.reference(x, weight, eps)
    return AlsoRounded.of(out, round_rows.reference(out))


@with_reference(_norm_and_round_ref)
def norm_and_round(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """`rms_norm` and `round_rows` in one pass. The result is `AlsoRounded`."""
    (rows, width), chained = x.shape, gpu_of(x.device).chained
    out, rounded = torch.empty_like(x), Rounded.empty(rows, width, x.device)
    blocks, stride = triton.next_power_of_2(width // BLOCK), rounded.scales.stride(0)
    warps = min(max(blocks // 4, 1), 8)
    _norm_and_round[(rows,)](x, weight, out, *rounded, stride, eps, width, blocks, num_warps=warps, **chained)
    return AlsoRounded.of(out, rounded)
