"""Sigmoid gates, applied in place: on attention's output, and on a shared expert."""

import torch

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference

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
def _gate_rows(
    values: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    factors = tl.load(weight + lane, lane < DEPTH, 0.0).to(tl.float32)
    follow_previous(CHAINED)
    gate = tl.sigmoid(tl.sum(tl.load(x + row * DEPTH + lane, lane < DEPTH, 0.0).to(tl.float32) * factors))
    at = values + row * WIDTH + lane
    tl.store(at, tl.load(at, lane < WIDTH).to(tl.float32) * gate, lane < WIDTH)


def _gate_rows_ref(values: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
    values *= (x @ weight.T).sigmoid_()


@with_reference(_gate_rows_ref)
def gate_rows(values: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
    """Multiply each row of `values` by sigmoid(x @ weight.T). `weight` has one row."""
    width, depth = values.shape[1], x.shape[1]
    block = triton.next_power_of_2(max(width, depth))
    _gate_rows[(len(x),)](values, x, weight, width, depth, block, **gpu_of(x.device).chained)
