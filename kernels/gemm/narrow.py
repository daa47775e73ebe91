"""out = x @ weight.T for a weight of few rows, which `matmul` would leave to a few multiprocessors.

The sum restarts at every SEGMENT of the depth, and the parts are added in order. A small step runs them side
by side and a large one loops over them, with the same bits.
"""

import torch
from torch.nn import functional

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference

SEGMENT = 512
"""Changing it changes results' bits."""
FEW_ROWS = 256
_M, _N = 16, 32


def new_arrivals(weight: torch.Tensor) -> torch.Tensor:
    """Scratch: how many of each tile's parts are done. All zero between kernels."""
    return weight.new_zeros(FEW_ROWS // _M * triton.cdiv(len(weight), _N), dtype=torch.int32)


@triton.jit(do_not_specialize=["rows"])
def _narrow_split(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SEGMENT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program makes one part of a tile. The last to finish adds them up."""
    PARTS: tl.constexpr = (DEPTH + SEGMENT - 1) // SEGMENT
    row, column = tl.program_id(2) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    k = tl.program_id(0) * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    right = tl.load(weight + column[:, None] * DEPTH + k, (column < COLUMNS)[:, None] & (k < DEPTH), 0.0)
    follow_previous(CHAINED)
    left = tl.load(x + row[:, None] * DEPTH + k, (row < rows)[:, None] & (k < DEPTH), 0.0)
    at, inside = row[:, None] * COLUMNS + column[None, :], (row < rows)[:, None] & (column < COLUMNS)[None, :]
    tl.store(partials + tl.program_id(0) * rows * COLUMNS + at, tl.dot(left, right.T), inside)
    tl.debug_barrier()
    arrived = arrivals + tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    if tl.atomic_add(arrived, 1) == PARTS - 1:
        tl.store(arrived, 0)
        total = tl.zeros([M, N], tl.float32)
        for part in tl.static_range(PARTS):
            total += tl.load(partials + part * rows * COLUMNS + at, inside, 0.0, cache_modifier=".cg")
        tl.store(out + at, total, inside)


@triton.jit(do_not_specialize=["rows"])
def _narrow_looped(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SEGMENT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = (tl.program_id(1) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    column = tl.program_id(0) * N + tl.arange(0, N)
    follow_previous(CHAINED)
    total = tl.zeros([M, N], tl.float32)
    for first in range(0, DEPTH, SEGMENT):
        part = tl.zeros([M, N], tl.float32)
        for step in range(0, SEGMENT, K):
            k = first + step + tl.arange(0, K)[None, :]
            left = tl.load(x + row * DEPTH + k, (row < rows) & (k < DEPTH), 0.0)
            right = tl.load(
                weight + column[:, None] * DEPTH + k, (column < COLUMNS)[:, None] & (k < DEPTH), 0.0
            )
            part = tl.dot(left, right.T, part)
        total += part
    tl.store(out + row * COLUMNS + column[None, :], total, (row < rows) & (column < COLUMNS)[None, :])


def _narrow_matmul_ref(
    x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, arrivals: torch.Tensor
) -> None:
    out.copy_(functional.linear(x, weight))


@with_reference(_narrow_matmul_ref)
def narrow_matmul(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, arrivals: torch.Tensor) -> None:
    """For operands of 16 bits. `arrivals` is from `new_arrivals`."""
    rows, (columns, depth), chained = len(x), weight.shape, gpu_of(x.device).chained
    sizes, across = (rows, columns, depth, SEGMENT), triton.cdiv(columns, _N)
    if rows <= FEW_ROWS:
        partials = x.new_empty(triton.cdiv(depth, SEGMENT), rows, columns, dtype=torch.float32)
        grid = (len(partials), across, triton.cdiv(rows, _M))
        _narrow_split[grid](x, weight, out, partials, arrivals, *sizes, _M, _N, **chained)
    else:
        _narrow_looped[across, triton.cdiv(rows, 64)](x, weight, out, *sizes, 64, _N, 128, **chained)
