"""Multiplies each head by a matrix of its own. As in `matmul`, an element is one pass over K in any tile."""

import torch

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.gemm.lora import Groups
from tokenbus.kernels.gemm.matmul import Tiles


@triton.jit(do_not_specialize=["rows"])
def _head_matmul(
    x: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    head, column = tl.program_id(1), tl.program_id(0) * N + tl.arange(0, N)
    row = (tl.program_id(2) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    sources, weights = x + row * row_stride + head * head_stride, weight + (head * COLUMNS + column) * DEPTH
    follow_previous(CHAINED)
    total = tl.zeros([M, N], tl.float32)
    for first in range(0, DEPTH, K):
        k = first + tl.arange(0, K)[None, :]
        left = tl.load(sources + k, (row < rows) & (k < DEPTH), 0.0)
        right = tl.load(weights[:, None] + k, (column < COLUMNS)[:, None] & (k < DEPTH), 0.0)
        total = tl.dot(left, right.T, total, input_precision="ieee")
    target = out + (row * tl.num_programs(1) + head) * COLUMNS + column[None, :]
    tl.store(target, total, (row < rows) & (column < COLUMNS)[None, :])


def _choose_tiles(rows: int, itemsize: int) -> Tiles:
    """With few rows, narrow tiles spread the weights over the whole GPU."""
    if itemsize == 4:  # float32 is for checking results, and gets no tensor cores
        return Tiles(16, 64, 32, 4, 2)
    return Tiles(16 if rows <= 16 else 64, 32, 128, 4, 4) if rows <= 256 else Tiles(128, 128, 64, 8, 3)


def _head_matmul_ref(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.bmm(x.transpose(0, 1), weight.mT).transpose(0, 1).contiguous()


@with_reference(_head_matmul_ref)
def head_matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """[rows, heads, columns], from `x` of [rows, heads, depth] and `weight` of [heads, columns, depth]."""
    rows, (heads, columns, depth) = len(x), weight.shape
    out, tiles = x.new_empty(rows, heads, columns), _choose_tiles(rows, x.itemsize)
    _head_matmul[triton.cdiv(columns, tiles.n), heads, triton.cdiv(rows, tiles.m)](
        *(x, *x.stride()[:2], weight, out, rows, columns, depth, tiles.m, tiles.n, tiles.k),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **gpu_of(x.device).chained,
    )
    return out


@triton.jit
def _add_head_update(
    x: tl.tensor,
    x_strides: tl.tensor,
    a: tl.tensor,
    a_strides: tl.tensor,
    b: tl.tensor,
    b_strides: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RANK: tl.constexpr,
    M: tl.constexpr,
    STEP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow_previous(CHAINED)
    tile, head = tiles + tl.program_id(0) * (1 + M), tl.program_id(1)
    place = tl.load(tile).to(tl.int64)
    if place >= 0:
        row, rank = tl.load(tile + 1 + tl.arange(0, M)).to(tl.int64)[:, None], tl.arange(0, RANK)[:, None]
        inputs = x + row * x_strides[0] + head * x_strides[1]
        a_rows = a + place * a_strides[0] + head * a_strides[1] + rank * a_strides[2]
        b_rows = b + place * b_strides[0] + head * b_strides[1] + rank * b_strides[3]
        shrunk = tl.zeros([M, RANK], tl.float32)
        for first in range(0, DEPTH, STEP):
            k = first + tl.arange(0, STEP)[None, :]
            left = tl.load(inputs + k, (row >= 0) & (k < DEPTH), 0.0)
            shrunk = tl.dot(left, tl.load(a_rows + k * a_strides[3], k < DEPTH, 0.0).T, shrunk, "ieee")
        for first in range(0, COLUMNS, STEP):
            column = first + tl.arange(0, STEP)[None, :]
            right = tl.load(b_rows + column * b_strides[2], column < COLUMNS, 0.0)
            target = out + (row * tl.num_programs(1) + head) * COLUMNS + column
            inside = (row >= 0) & (column < COLUMNS)
            base = tl.load(target, inside, 0.0).to(tl.float32)
            tl.store(target, tl.dot(shrunk.to(right.dtype), right, base, "ieee"), inside)


def _add_head_update_ref(
    x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, groups: Groups, out: torch.Tensor
) -> None:
    for place, rows in groups.adapted:
        out[rows] += _head_matmul_ref(_head_matmul_ref(x[rows], a[place]), b[place])


@with_reference(_add_head_update_ref)
def add_head_update(
    x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, groups: Groups, out: torch.Tensor
) -> None:
    """Add each row's own low-rank update to what `head_matmul` made of `x`.

    `a` is [places, heads, rank, depth] and `b` is [places, heads, columns, rank], with any strides.
    """
    (_, heads, rank, depth), (tiles, width) = a.shape, groups.tiles.shape
    _add_head_update[tiles, heads](
        *(x, x.stride(), a, a.stride(), b, b.stride(), groups.tiles, out),
        *(out.shape[2], depth, rank, width - 1, 32),
        num_stages=2,
        **gpu_of(x.device).chained,
    )
