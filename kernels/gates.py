"""Gates: on attention's output, on a shared expert, on a layer's own input, and as a soft cap on logits."""

import torch
from torch.nn import functional

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.gemm.epilogue import activate

_BLOCK = 1024


@triton.jit
def _gate_heads(
    heads: tl.tensor,
    projected: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(projected + row * STRIDE + (column // SIZE + 1) * SIZE + column, column < WIDTH)
    follow_previous(CHAINED)
    at = heads + row * WIDTH + column
    tl.store(at, tl.load(at, column < WIDTH).to(tl.float32) * tl.sigmoid(gate.to(tl.float32)), column < WIDTH)


def _gate_heads_ref(heads: torch.Tensor, projected: torch.Tensor, size: int) -> None:
    gates = projected[:, : 2 * heads.shape[1]].view(len(heads), -1, 2, size)[:, :, 1]
    heads.view(len(heads), -1, size).mul_(gates.sigmoid())


@with_reference(_gate_heads_ref)
def gate_heads(heads: torch.Tensor, projected: torch.Tensor, size: int) -> None:
    """In `projected`, each head's query is followed by its gate. It is older than the previous kernel."""
    (rows, width), chained = heads.shape, gpu_of(heads.device).chained
    grid = (rows, triton.cdiv(width, _BLOCK))
    _gate_heads[grid](heads, projected, width, projected.shape[1], size, _BLOCK, **chained)


@triton.jit
def _add_gated(
    residual: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    lane = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + lane, lane < WIDTH
    factors = tl.load(weight + lane, inside, 0.0).to(tl.float32)
    follow_previous(CHAINED)
    gate = tl.sigmoid(tl.sum(tl.load(x + at, inside, 0.0).to(tl.float32) * factors))
    gated = tl.load(values + at, inside).to(tl.float32) * gate
    tl.store(residual + at, tl.load(residual + at, inside).to(tl.float32) + gated, inside)


def _add_gated_ref(
    residual: torch.Tensor, values: torch.Tensor, x: torch.Tensor, weight: torch.Tensor
) -> None:
    residual.addcmul_(values, (x @ weight.T).sigmoid_())


@with_reference(_add_gated_ref)
def add_gated(residual: torch.Tensor, values: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
    """residual += values * sigmoid(x @ weight.T). `weight` has one row."""
    (rows, width), chained = x.shape, gpu_of(x.device).chained
    _add_gated[(rows,)](residual, values, x, weight, width, triton.next_power_of_2(width), **chained)


@triton.jit
def _geglu(
    gates: tl.tensor,
    values: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    follow_previous(CHAINED)
    at, value = gates + row * WIDTH + lane, tl.load(values + row * stride + lane, lane < WIDTH).to(tl.float32)
    tl.store(at, activate(tl.load(at, lane < WIDTH).to(tl.float32), value, "GEGLU"), lane < WIDTH)


def _geglu_ref(gates: torch.Tensor, values: torch.Tensor) -> None:
    torch.mul(functional.gelu(gates, approximate="tanh"), values, out=gates)


@with_reference(_geglu_ref)
def geglu(gates: torch.Tensor, values: torch.Tensor) -> None:
    """gates = gelu(gates) * values. The rows of `values` may lie apart."""
    (rows, width), chained = gates.shape, gpu_of(gates.device).chained
    _geglu[(rows,)](gates, values, values.stride(0), width, triton.next_power_of_2(width), **chained)


@triton.jit
def _cap_logits(
    logits: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + tl.program_id(0).to(tl.int64) * WIDTH + column
    follow_previous(CHAINED)
    tl.store(at, (2 * tl.sigmoid(tl.load(at, column < WIDTH) * (2 / cap)) - 1) * cap, column < WIDTH)


def _cap_logits_ref(logits: torch.Tensor, cap: float) -> None:
    logits.div_(cap).tanh_().mul_(cap)


@with_reference(_cap_logits_ref)
def cap_logits(logits: torch.Tensor, cap: float) -> None:
    """logits = tanh(logits / cap) * cap"""
    (rows, width), block = logits.shape, 4 * _BLOCK
    _cap_logits[rows, triton.cdiv(width, block)](logits, cap, width, block, **gpu_of(logits.device).chained)
