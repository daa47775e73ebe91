"""Root-mean-square normalization of each row, scaled by a weight: before a sublayer, or after one."""

import functools
import math

import torch
from torch.nn import functional

from tokenbus.kernels.backend import admit_next, follow_previous, gpu_of, tl, triton, with_reference


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    admit_next(CHAINED)  # The product that follows can then read its weights ahead of time.
    column = tl.arange(0, BLOCK)
    scale = tl.load(weight + column, column < WIDTH).to(tl.float32)
    follow_previous(CHAINED)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    values = tl.load(x + at, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * scale, column < WIDTH)


@functools.cache
def _constants(width: int, eps: float, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return torch.tensor([0, math.sqrt(width * eps)], dtype=dtype).unbind()


def _rms_norm_ref(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    if weight.dtype != x.dtype:
        return _rms_norm_ref(x.type_as(weight), weight, eps).type_as(x)
    if x.itemsize < 4 or not x.is_cpu:
        return functional.rms_norm(x, weight.shape, weight, eps)
    # The same in a third of the operations, whose number is what a CPU's decode step costs.
    zero, least = _constants(width := x.shape[-1], eps, x.dtype)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(least)
    return torch.addcdiv(zero, x * weight, length, value=math.sqrt(width))


@with_reference(_rms_norm_ref)
def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """`weight` may be of a wider type than `x`."""
    out = torch.empty_like(x)
    block = triton.next_power_of_2(len(weight))
    warps = min(max(block // 512, 1), 8)
    _rms_norm[(len(x),)](x, weight, out, eps, len(weight), block, num_warps=warps, **gpu_of(x.device).chained)
    return out


@triton.jit
def _add_normed(
    residual: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    scale = tl.load(weight + column, inside).to(tl.float32)
    follow_previous(CHAINED)
    values, total = tl.load(x + at, inside, 0.0).to(tl.float32), tl.load(residual + at, inside).to(tl.float32)
    total += values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * scale
    tl.store(residual + at, total * factor, inside)


def _add_normed_ref(
    residual: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float, factor: float = 1.0
) -> None:
    residual.add_(rms_norm.reference(x, weight, eps)).mul_(factor)


@with_reference(_add_normed_ref)
def add_normed(
    residual: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float, factor: float = 1.0
) -> None:
    """residual = (residual + rms_norm(x)) * factor"""
    block, chained = triton.next_power_of_2(len(weight)), gpu_of(x.device).chained
    warps = min(max(block // 512, 1), 8)
    _add_normed[(len(x),)](residual, x, weight, eps, factor, len(weight), block, num_warps=warps, **chained)
