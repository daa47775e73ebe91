"""out = x @ weight.T, with the bias, the residual or the gated activation applied on the way out.

Each element is one pass over K into a float32 accumulator, never split. So its bits do not depend on
the tile shape, and tiles can be chosen freely for speed.
"""

import functools
from typing import NamedTuple

import torch

from tokenbus.kernels.backend import (
    Gpu,
    follow_previous,
    gpu_of,
    tl,
    triton,
    with_reference,
)
from tokenbus.kernels.gemm import hopper_matmul
from tokenbus.kernels.gemm.cpu import Dense, linear
from tokenbus.kernels.gemm.epilogue import Epilogue as Epilogue
from tokenbus.kernels.gemm.epilogue import activate_ref, store_tile
from tokenbus.kernels.tiles import open_tiles, tile_origin, tiles_of


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    persistent: bool = False
    """One program a multiprocessor, so that a tile's epilogue overlaps the next one's loads."""


# What one tile of each shape costs a multiprocessor, relatively, on an H100 (`benchmarks/matmul_tiles.py`).
# Large tiles do more for each byte loaded, but a small product would leave most of the GPU idle.
_COSTS = {
    Tiles(128, 256, 64, 8, 3, persistent=True): 132,
    Tiles(128, 128, 64, 8, 5, persistent=True): 76,
    Tiles(128, 64, 128, 4, 4): 49,
    Tiles(64, 128, 128, 4, 4): 53,
    Tiles(64, 64, 128, 4, 5): 42,
    Tiles(64, 32, 256, 4, 4): 31,
    Tiles(64, 16, 256, 4, 5): 26,
}


@functools.cache
def choose_tiles(rows: int, columns: int, in_size: int, out_size: int, gpu: Gpu) -> Tiles:
    """The sizes are those of an operand's element and of a result's, in bytes."""

    def waves(tiles: Tiles) -> int:
        count = triton.cdiv(rows, tiles.m) * triton.cdiv(columns, tiles.n)
        return int(triton.cdiv(count, gpu.multiprocessors))

    def fits(tiles: Tiles) -> bool:
        return tiles.m < rows + 64 and gpu.stages(3, (tiles.m + tiles.n) * tiles.k * 2) == 3

    if in_size == 4:  # float32 is for checking results, and gets no tensor cores
        return Tiles(16 if rows <= 16 else 64, 64, 32, 4, 3)
    # With few rows only the weights' bytes matter. Shallow programs share a multiprocessor, and end evenly.
    if rows <= 32:
        m, wide = 16 if rows <= 16 else 32, columns > 32 * gpu.multiprocessors
        tiles = Tiles(m, 64, 128, 4, 4) if wide else Tiles(m, 32, 512, 4, 4)
    elif rows <= 64 and columns > 64 * gpu.multiprocessors:
        tiles = Tiles(64, 64, 128, 4, 3)
    else:
        tiles = min(filter(fits, _COSTS), key=lambda tiles: _COSTS[tiles] * waves(tiles))
    stage_bytes = (tiles.m + tiles.n) * tiles.k * 2
    # A persistent program stages its output while the next tile's operands are loading.
    cramped = gpu.stages(tiles.stages, stage_bytes, tiles.m * tiles.n * out_size) < tiles.stages
    if tiles.persistent and (cramped or waves(tiles) == 1):
        tiles = tiles._replace(persistent=False, stages=tiles.stages + 2)
    return tiles._replace(stages=gpu.stages(tiles.stages, stage_bytes))


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    ADD: tl.constexpr,
    GATE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PERSISTENT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    x, weight = open_tiles(x), open_tiles(weight)
    follow_previous(CHAINED)
    count = tl.cdiv(rows, M) * tl.cdiv(columns, N)
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=PERSISTENT):
        # Higher bands read the weights less often, which saves 1% of a long prefill.
        first_row, first_column = tile_origin(tile, rows, columns, M, N, 16)
        total = tl.zeros([M, N], tl.float32)
        for step in range(tl.cdiv(depth, K)):
            left, right = x.load([first_row, step * K]), weight.load([first_column, step * K])
            total = tl.dot(left, right.T, total, input_precision="ieee")
        row = first_row + tl.arange(0, M)
        store_tile(total, out, bias, row, row < rows, first_column, columns, ADD, GATE)


def launch_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    epilogue: Epilogue,
    tiles: Tiles,
) -> None:
    gpu = gpu_of(x.device)
    rows, (columns, depth) = len(x), weight.shape
    programs = triton.cdiv(rows, tiles.m) * triton.cdiv(columns, tiles.n)
    _matmul[(min(programs, gpu.multiprocessors) if tiles.persistent else programs,)](
        tiles_of(x, tiles.m, tiles.k),
        tiles_of(weight, tiles.n, tiles.k),
        out,
        bias,
        rows,
        columns,
        depth,
        ADD=epilogue is Epilogue.ADD,
        GATE=epilogue.gate,
        M=tiles.m,
        N=tiles.n,
        K=tiles.k,
        PERSISTENT=tiles.persistent,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **gpu.chained,
    )


def _matmul_ref(
    x: torch.Tensor, weight: Dense, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    product = linear(x, weight, bias)
    if epilogue.gate:
        activate_ref(product, epilogue, out)
    elif epilogue is Epilogue.ADD:
        out += product
    else:
        out.copy_(product)


@with_reference(_matmul_ref)
def matmul(
    x: torch.Tensor, weight: Dense, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    """`out` is contiguous, and may be of a wider type than `x`. No kernel of the step may write `weight`."""
    assert isinstance(weight, torch.Tensor)
    gpu, is_half = gpu_of(x.device), x.itemsize == out.itemsize == 2
    if is_half and (deep := hopper_matmul.choose_tiles(len(x), *weight.shape, gpu)):
        hopper_matmul.launch(x, weight, out, bias, epilogue, deep)
    else:
        tiles = choose_tiles(len(x), len(weight), x.itemsize, out.itemsize, gpu)
        launch_matmul(x, weight, out, bias, epilogue, tiles)
