"""`matmul` with an FP8 weight.

It computes the transposed product, weight @ x.T, since only a tensor core's left operand may come from
registers, where the weight is widened. Every tile has at least 64 rows of the weight, so all run the same
kind of instruction in one pass over K, and an element's bits do not depend on the tile.
"""

import functools

import torch

from tokenbus.kernels.backend import (
    Gpu,
    TensorDescriptor,
    follow_previous,
    gpu_of,
    tl,
    triton,
    with_reference,
)
from tokenbus.kernels.gemm.epilogue import store_tile
from tokenbus.kernels.gemm.fp8 import Fp8, add_product, describe
from tokenbus.kernels.gemm.matmul import Epilogue, Tiles, matmul, tile_origin


@functools.cache
def choose_tiles(rows: int, columns: int, in_size: int, gpu: Gpu) -> Tiles:
    """A program waits for each product, so where it can, it is small enough to share a multiprocessor."""

    def waves(m: int, n: int) -> float:
        return float(triton.cdiv(rows, m) * triton.cdiv(columns, n) / gpu.multiprocessors)

    if in_size == 4:
        return Tiles(16 if rows <= 16 else 64, 64, 32, 4, 3)
    if rows <= 64:
        m = 16 if rows <= 16 else 32 if rows <= 32 else 64
        deep = Tiles(m, 64, 512 if m == 16 else 256, 4, 4)
        tiles = Tiles(m, 128, 128, 8, 3) if waves(m, 64) > 1 else deep
    elif waves(128, 128) > 4:
        tiles = Tiles(128, 128, 64, 8, 4)
    elif waves(128, 64) > 1:
        tiles = Tiles(128, 64, 64, 4, 5)
    else:
        tiles = Tiles(128 if waves(128, 64) > 0.75 else 64, 64, 128, 4, 5)
    return tiles._replace(stages=gpu.stages(tiles.stages, (2 * tiles.m + tiles.n) * tiles.k + 4 * tiles.n))


@triton.jit(do_not_specialize=["rows"])
def _fp8_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
    ADD: tl.constexpr,
    GATE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    first_row, first_column = tile_origin(tl.program_id(0), rows, columns, M, N)
    follow_previous(CHAINED)

    total = tl.zeros([N, M], tl.float32)
    for first in range(0, DEPTH, K):
        total = add_product(total, weight, scales, first_column, first, x.load([first_row, first]))
    row = first_row + tl.arange(0, M)
    store_tile(total.T, out, bias, row, row < rows, first_column, columns, ADD, GATE)


def launch_fp8_matmul(
    x: torch.Tensor,
    weight: Fp8,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    epilogue: Epilogue,
    tiles: Tiles,
) -> None:
    _fp8_matmul[(triton.cdiv(len(x), tiles.m) * triton.cdiv(weight.shape[0], tiles.n),)](
        TensorDescriptor.from_tensor(x, [tiles.m, tiles.k]),
        *describe(weight, tiles.n, tiles.k),
        out,
        bias,
        len(x),
        *weight.shape,
        ADD=epilogue is Epilogue.ADD,
        GATE=epilogue.gate,
        M=tiles.m,
        N=tiles.n,
        K=tiles.k,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **gpu_of(x.device).chained,
    )


def _fp8_matmul_ref(
    x: torch.Tensor, weight: Fp8, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    matmul.reference(x, weight.widen(x.dtype), out, bias, epilogue)


@with_reference(_fp8_matmul_ref)
def fp8_matmul(
    x: torch.Tensor, weight: Fp8, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    tiles = choose_tiles(len(x), weight.shape[0], x.itemsize, gpu_of(x.device))
    launch_fp8_matmul(x, weight, out, bias, epilogue, tiles)
