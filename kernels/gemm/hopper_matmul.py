"""`matmul` for a decode step's rows, on Hopper, with the same bits.

Such a product takes as long as its weights take to read. So a warp starts to read them while the previous
kernels still run, and keeps all of shared memory in flight.
"""

import functools
from typing import NamedTuple

import torch

from tokenbus.kernels.backend import Gpu, follow_previous, gl, gluon, gpu_of, hopper, triton
from tokenbus.kernels.gemm.epilogue import Epilogue, finish_tile
from tokenbus.kernels.pipeline import (
    buffers_for,
    claim,
    copy_tile,
    describe_tiles,
    new_ring,
    product_layout,
    receive,
    release,
    row_layout,
)
from tokenbus.kernels.tiles import tile_origin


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
        count = triton.cdiv(rows, tiles.m) * columns // tiles.n
        return int(_COSTS[tiles] * triton.cdiv(count, gpu.multiprocessors))

    if not gpu.runs_gluon or rows > 256 or columns < 4096 or columns % 128 or depth < 512:
        return None
    if rows > 32:
        return min((tiles for tiles in _COSTS if tiles.m < rows + 64), key=cost)
    if columns <= 32 * gpu.multiprocessors:
        return None
    return Tiles(16, 64, 256, 5) if rows <= 16 else Tiles(32, 64, 256, 4)


@gluon.jit
def _copy_tiles(
    work: gl.tensor, x: gl.tensor, weight: gl.tensor, COLUMNS: gl.constexpr, CHAINED: gl.constexpr
) -> None:
    ring, xs, weights, rows, steps = work
    M: gl.constexpr = x.block_shape[0]
    N: gl.constexpr = weight.block_shape[0]
    K: gl.constexpr = x.block_shape[1]
    BYTES: gl.constexpr = x.block_type.nbytes + weight.block_type.nbytes

    early = gl.minimum(steps, ring[0].shape[0])
    column = tile_origin(gl.program_id(0), rows, COLUMNS, M, N)[1]
    for step in range(early):
        stage = claim(ring, step, BYTES)
        copy_tile(ring, stage, weight, (column, step * K), weights.index(stage))
    follow_previous(CHAINED)

    turn = 0
    for tile in range(gl.program_id(0), gl.cdiv(rows, M) * (COLUMNS // N), gl.num_programs(0)):
        row, column = tile_origin(tile, rows, COLUMNS, M, N)
        for step in range(steps):
            stage = turn
            if turn >= early:
                stage = claim(ring, turn, BYTES)
                copy_tile(ring, stage, weight, (column, step * K), weights.index(stage))
            copy_tile(ring, stage, x, (row, step * K), xs.index(stage))
            turn += 1


@gluon.jit
def _start_stage(
    work: gl.tensor, turn: gl.tensor, sums: gl.tensor, GROUP: gl.constexpr, ADD: gl.constexpr
) -> gl.tensor:
    """A tensor core's first operand has 64 rows. With fewer tokens, it is the weight."""
    ring, xs, weights, _, _ = work
    M: gl.constexpr = xs.shape[1] if xs.shape[1] < 64 else 64
    stage = receive(ring, turn)
    x, weight = xs.index(stage).slice(GROUP * M, M), weights.index(stage)
    left, right = (weight, x) if M < 64 else (x, weight)
    return stage, hopper.warpgroup_mma(left, right.permute([1, 0]), sums, use_acc=ADD, is_async=True)


@gluon.jit
def _multiply_tiles(
    work: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    GROUP: gl.constexpr,
    COLUMNS: gl.constexpr,
    ADD: gl.constexpr,
    GATE: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """A group takes 64 of each tile's rows. It starts a stage's product before the previous one has ended."""
    ring, xs, weights, rows, steps = work
    M: gl.constexpr = xs.shape[1]
    N: gl.constexpr = weights.shape[1]
    WIDTH: gl.constexpr = M if M < 64 else N
    follow_previous(CHAINED)
    gl.assume(steps > 1)
    turn = 0
    for tile in range(gl.program_id(0), gl.cdiv(rows, M) * (COLUMNS // N), gl.num_programs(0)):
        unused = gl.zeros([64, WIDTH], gl.float32, product_layout(WIDTH))
        previous, summing = _start_stage(work, turn, unused, GROUP, False)
        for step in range(1, steps):
            stage, summing = _start_stage(work, turn + step, summing, GROUP, True)
            hopper.warpgroup_mma_wait(1, [summing])
            release(ring, previous)
            previous = stage
        sums = hopper.warpgroup_mma_wait(0, [summing])
        release(ring, previous)
        turn += steps

        row, column = tile_origin(tile, rows, COLUMNS, M, N)
        if M < 64:
            sums = gl.convert_layout(sums.permute(1, 0), row_layout(N))
        finish_tile(sums, out, bias, row + 64 * GROUP, column, rows, COLUMNS, ADD, GATE)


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
    GROUPS: gl.constexpr = (x.block_shape[0] + 63) // 64
    work = new_ring(STAGES, GROUPS), buffers_for(x, STAGES), buffers_for(weight, STAGES), rows, steps
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply_tiles, (work, out, bias, 0, COLUMNS, ADD, GATE, CHAINED)),
                (_copy_tiles, (work, x, weight, COLUMNS, CHAINED)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply_tiles, (work, out, bias, 0, COLUMNS, ADD, GATE, CHAINED)),
                (_multiply_tiles, (work, out, bias, 1, COLUMNS, ADD, GATE, CHAINED)),
                (_copy_tiles, (work, x, weight, COLUMNS, CHAINED)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )


def launch(
    x: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    epilogue: Epilogue,
    tiles: Tiles,
) -> None:
    gpu, rows, (columns, depth) = gpu_of(out.device), len(x), weight.shape
    count = triton.cdiv(rows, tiles.m) * columns // tiles.n
    waves = triton.cdiv(count, gpu.multiprocessors)
    _hopper_matmul[(triton.cdiv(count, waves),)](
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
