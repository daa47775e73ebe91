"""`matmul` for a decode step's rows, on Hopper, with the same bits.

Such a product takes as long as its weights take to read. So its ring takes all of shared memory.
"""

import functools
from typing import NamedTuple

import torch

from tokenbus.kernels.backend import Gpu, gl, gluon, gpu_of, hopper, triton
from tokenbus.kernels.gemm.epilogue import Epilogue
from tokenbus.kernels.gemm.persistent import copy_rows, grid, run_product, waves
from tokenbus.kernels.pipeline import (
    buffers_for,
    claim,
    copy_tile,
    describe_tiles,
    product_layout,
    receive,
    release,
    row_layout,
)


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    stages: int


# What one tile of each shape costs a multiprocessor, relatively, within a step (`benchmarks/step.py`).
_COSTS = {
    Tiles(128, 128, 64, 6): 47,
    Tiles(128, 64, 64, 8): 30,
    Tiles(64, 64, 128, 6): 23,
    Tiles(64, 32, 128, 8): 18,
}


@functools.cache
def choose_tiles(rows: int, columns: int, depth: int, gpu: Gpu) -> Tiles | None:
    """None where the portable kernel is as fast: with many rows, or too few columns to fill the GPU."""

    def cost(tiles: Tiles) -> int:
        return _COSTS[tiles] * waves(rows, columns, tiles.m, tiles.n, gpu)

    if not gpu.runs_gluon or rows > 256 or columns < 4096 or columns % 128 or depth < 512:
        return None
    if rows > 32:
        return min((tiles for tiles in _COSTS if tiles.m < rows + 64), key=cost)
    if columns <= 32 * gpu.multiprocessors:
        return None
    return Tiles(16, 64, 256, 5) if rows <= 16 else Tiles(32, 64, 256, 4)


@gluon.jit
def _copy_weights(
    ring: gl.tensor,
    turn: gl.tensor,
    sources: gl.tensor,
    buffers: gl.tensor,
    column: gl.tensor,
    step: gl.tensor,
) -> gl.tensor:
    x, weight = sources
    stage = claim(ring, turn, x.block_type.nbytes + weight.block_type.nbytes)
    copy_tile(ring, stage, weight, (column, step * weight.block_shape[1]), buffers[1].index(stage))
    return stage


@gluon.jit
def _start_stage(
    ring: gl.tensor,
    turn: gl.tensor,
    buffers: gl.tensor,
    sums: gl.tensor,
    GROUP: gl.constexpr,
    ADD: gl.constexpr,
) -> gl.tensor:
    """A tensor core's first operand has 64 rows. With fewer tokens, it is the weight."""
    xs, weights = buffers
    M: gl.constexpr = xs.shape[1] if xs.shape[1] < 64 else 64
    stage = receive(ring, turn)
    x, weight = xs.index(stage).slice(GROUP * M, M), weights.index(stage)
    left, right = (weight, x) if M < 64 else (x, weight)
    return stage, hopper.warpgroup_mma(left, right.permute([1, 0]), sums, use_acc=ADD, is_async=True)


@gluon.jit
def _multiply(
    ring: gl.tensor, turn: gl.tensor, steps: gl.tensor, buffers: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """A group takes 64 of the tile's rows. It starts a stage's product before the previous one has ended."""
    M: gl.constexpr = buffers[0].shape[1]
    N: gl.constexpr = buffers[1].shape[1]
    WIDTH: gl.constexpr = M if M < 64 else N
    gl.assume(steps > 1)
    unused = gl.zeros([64, WIDTH], gl.float32, product_layout(WIDTH))
    previous, summing = _start_stage(ring, turn, buffers, unused, GROUP, False)
    for step in range(1, steps):
        stage, summing = _start_stage(ring, turn + step, buffers, summing, GROUP, True)
        hopper.warpgroup_mma_wait(1, [summing])
        release(ring, previous)
        previous = stage
    sums = hopper.warpgroup_mma_wait(0, [summing])
    release(ring, previous)
    if M < 64:
        sums = gl.convert_layout(sums.permute(1, 0), row_layout(N))
    return ((sums, 64 * GROUP, 0),)


@gluon.jit(do_not_specialize=["rows", "steps"])
def _hopper_matmul(
    x: gl.tensor,
    weight: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    rows: gl.tensor,
    steps: gl.tensor,
    COLUMNS: gl.constexpr,
    ADD: gl.constexpr,
    GATE: gl.constexpr,
    STAGES: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    M: gl.constexpr = x.block_shape[0]
    sources, buffers = (x, weight), (buffers_for(x, STAGES), buffers_for(weight, STAGES))
    run_product(
        sources, buffers, out, bias, rows, steps, _copy_weights, copy_rows, _multiply,
        M, weight.block_shape[0], (M + 63) // 64, STAGES, COLUMNS, ADD, GATE, CHAINED,
    )  # fmt: skip


def launch(
    x: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    epilogue: Epilogue,
    tiles: Tiles,
) -> None:
    gpu, rows, (columns, depth) = gpu_of(out.device), len(x), weight.shape
    _hopper_matmul[grid(rows, columns, tiles.m, tiles.n, gpu)](
        describe_tiles(x, tiles.m, tiles.k),
        describe_tiles(weight, tiles.n, tiles.k),
        out,
        bias,
        rows,
        triton.cdiv(depth, tiles.k),
        COLUMNS=columns,
        ADD=epilogue is Epilogue.ADD,
        GATE=epilogue.gate,
        STAGES=tiles.stages,
        maxnreg=128 if tiles.m <= 64 else None,  # leaves registers for the small kernels that run beside it
        **gpu.chained,
    )
