"""The frame of Hopper's products, in Gluon. A program takes tile after tile, in steps along the depth.

One warp copies the operands into a ring of stages. It starts on the weights while the previous kernels still
run. One or two groups of warps multiply. A weight format supplies three functions:

    copy_weights(ring, turn, sources, buffers, column, step)  claims the turn's stage, and returns its index
    copy_rows(ring, stage, sources, buffers, row, step)
    multiply(ring, turn, steps, buffers, GROUP)  returns the group's pieces of the tile, each as its sums and
        its first row and column within the tile
"""

from tokenbus.kernels.backend import Gpu, follow_previous, gl, gluon, triton
from tokenbus.kernels.gemm.epilogue import finish_tile
from tokenbus.kernels.pipeline import copy_tile, new_ring
from tokenbus.kernels.tiles import tile_origin


def waves(rows: int, columns: int, m: int, n: int, gpu: Gpu) -> int:
    """The most tiles of m by n that a multiprocessor gets."""
    return int(triton.cdiv(triton.cdiv(rows, m) * columns // n, gpu.multiprocessors))


def grid(rows: int, columns: int, m: int, n: int, gpu: Gpu) -> tuple[int]:
    """No more programs than end together."""
    return (triton.cdiv(triton.cdiv(rows, m) * columns // n, waves(rows, columns, m, n, gpu)),)


@gluon.jit
def copy_rows(
    ring: gl.tensor, stage: gl.tensor, sources: gl.tensor, buffers: gl.tensor, row: gl.tensor, step: gl.tensor
) -> None:
    """For rows of 16 bits, as the first of the sources."""
    copy_tile(ring, stage, sources[0], (row, step * sources[0].block_shape[1]), buffers[0].index(stage))


@gluon.jit
def _copy_tiles(
    work: gl.tensor,
    sources: gl.tensor,
    copy_weights: gl.constexpr,
    copy_rows: gl.constexpr,
    M: gl.constexpr,
    N: gl.constexpr,
    COLUMNS: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    ring, buffers, rows, steps = work
    early = gl.minimum(steps, ring[0].shape[0])
    column = tile_origin(gl.program_id(0), rows, COLUMNS, M, N)[1]
    for step in range(early):
        copy_weights(ring, step, sources, buffers, column, step)
    follow_previous(CHAINED)

    turn = 0
    for tile in range(gl.program_id(0), gl.cdiv(rows, M) * (COLUMNS // N), gl.num_programs(0)):
        row, column = tile_origin(tile, rows, COLUMNS, M, N)
        for step in range(steps):
            stage = turn
            if turn >= early:
                stage = copy_weights(ring, turn, sources, buffers, column, step)
            copy_rows(ring, stage, sources, buffers, row, step)
            turn += 1


@gluon.jit
def _multiply_tiles(
    work: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    multiply: gl.constexpr,
    GROUP: gl.constexpr,
    M: gl.constexpr,
    N: gl.constexpr,
    COLUMNS: gl.constexpr,
    ADD: gl.constexpr,
    GATE: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    ring, buffers, rows, steps = work
    follow_previous(CHAINED)
    turn = 0
    for tile in range(gl.program_id(0), gl.cdiv(rows, M) * (COLUMNS // N), gl.num_programs(0)):
        pieces = multiply(ring, turn, steps, buffers, GROUP)
        turn += steps
        row, column = tile_origin(tile, rows, COLUMNS, M, N)
        for index in gl.static_range(len(pieces)):
            sums, down, across = pieces[index]
            finish_tile(sums, out, bias, row + down, column + across, rows, COLUMNS, ADD, GATE)


@gluon.jit
def run_product(
    sources: gl.tensor,
    buffers: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    rows: gl.tensor,
    steps: gl.tensor,
    copy_weights: gl.constexpr,
    copy_rows: gl.constexpr,
    multiply: gl.constexpr,
    M: gl.constexpr,
    N: gl.constexpr,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
    COLUMNS: gl.constexpr,
    ADD: gl.constexpr,
    GATE: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    work = new_ring(STAGES, GROUPS), buffers, rows, steps
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply_tiles, (work, out, bias, multiply, 0, M, N, COLUMNS, ADD, GATE, CHAINED)),
                (_copy_tiles, (work, sources, copy_weights, copy_rows, M, N, COLUMNS, CHAINED)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply_tiles, (work, out, bias, multiply, 0, M, N, COLUMNS, ADD, GATE, CHAINED)),
                (_multiply_tiles, (work, out, bias, multiply, 1, M, N, COLUMNS, ADD, GATE, CHAINED)),
                (_copy_tiles, (work, sources, copy_weights, copy_rows, M, N, COLUMNS, CHAINED)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )
