"""`matmul` with a weight of 4-bit integers, which on Hopper has a kernel of its own.

With few rows, the product is bound by how fast one group of warps gets through the depth. So a group widens
the next chunk of weights while the tensor cores multiply the last, and another warp does all the copying.
The arithmetic is `widening_matmul`'s, and so are the bits.

An operand is a tuple throughout: x, the words, the scales, and the zero points if there are any.
"""

import functools
from typing import Any, NamedTuple

import torch

from tokenbus.kernels.backend import Gpu, follow_previous, gl, gluon, gpu_of, hopper, triton, with_reference
from tokenbus.kernels.gemm.epilogue import finish_tile
from tokenbus.kernels.gemm.four_bit import FourBit, restore, widen_words
from tokenbus.kernels.gemm.matmul import Epilogue
from tokenbus.kernels.gemm.widening_matmul import widening_matmul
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
    """64 for each group of warps."""
    k: int
    chunk: int
    """The inputs that are widened at once."""
    stages: int
    registers: int | None = None
    """A limit for a thread, which leaves room for the next kernel to start loading."""


# What one tile of each shape costs a multiprocessor, relatively (`benchmarks/int4_matmul.py`).
_COSTS = {
    Tiles(16, 64, 512, 128, 3, registers=128): 21,
    Tiles(16, 128, 512, 64, 4): 34,
    Tiles(32, 64, 512, 64, 4): 24,
    Tiles(64, 64, 256, 64, 5): 32,
    Tiles(64, 128, 256, 64, 4): 45,
    Tiles(128, 128, 256, 64, 2): 67,
}


@functools.cache
def choose_tiles(rows: int, columns: int, group: int, gpu: Gpu) -> Tiles:
    def cost(tiles: Tiles) -> int:
        count = triton.cdiv(rows, tiles.m) * columns // tiles.n
        return int(_COSTS[tiles] * triton.cdiv(count, gpu.multiprocessors))

    tiles = min((tiles for tiles in _COSTS if columns % tiles.n == 0), key=cost)
    stage_bytes = (2 * tiles.m + tiles.n // 2) * tiles.k + 4 * tiles.n * tiles.k // group
    return tiles._replace(stages=gpu.stages(tiles.stages, stage_bytes, 4 * min(tiles.m, 64) * tiles.n))


@gluon.jit
def _copy_weights(
    ring: gl.tensor,
    turn: gl.tensor,
    sources: gl.tensor,
    buffers: gl.tensor,
    column: gl.tensor,
    step: gl.tensor,
) -> gl.tensor:
    """Claims the turn's buffers, for x too, and returns their index."""
    SCALES: gl.constexpr = sources[2].block_type.nbytes * (len(sources) - 2)
    stage = claim(ring, turn, sources[0].block_type.nbytes + sources[1].block_type.nbytes + SCALES)
    copy_tile(ring, stage, sources[1], (column, step * sources[1].block_shape[1]), buffers[1].index(stage))
    for i in gl.static_range(2, len(sources)):
        copy_tile(
            ring, stage, sources[i], (step * sources[i].block_shape[0], column), buffers[i].index(stage)
        )
    return stage


@gluon.jit
def _copy_tiles(work: gl.tensor, sources: gl.tensor, COLUMNS: gl.constexpr, CHAINED: gl.constexpr) -> None:
    ring, buffers, rows, steps = work
    M: gl.constexpr = sources[0].block_shape[0]
    K: gl.constexpr = sources[0].block_shape[1]
    N: gl.constexpr = sources[1].block_shape[0]

    # The ring fills with weights while the previous kernels still run.
    early = gl.minimum(steps, ring[0].shape[0])
    column = tile_origin(gl.program_id(0), rows, COLUMNS, M, N)[1]
    for step in range(early):
        _copy_weights(ring, step, sources, buffers, column, step)
    follow_previous(CHAINED)

    turn = 0
    for tile in range(gl.program_id(0), gl.cdiv(rows, M) * (COLUMNS // N), gl.num_programs(0)):
        row, column = tile_origin(tile, rows, COLUMNS, M, N)
        for step in range(steps):
            stage = turn
            if turn >= early:
                stage = _copy_weights(ring, turn, sources, buffers, column, step)
            copy_tile(ring, stage, sources[0], (row, step * K), buffers[0].index(stage))
            turn += 1


@gluon.constexpr_function
def _word_layout(groups: int, words: int) -> Any:
    """Of [groups, 64 rows, words a group]. It gives a thread the words of its part of a left operand."""
    registers = [[0, 8, 0], *([0, 0, 1 << bit] for bit in range(2, words.bit_length() - 1))]
    registers += [[1 << bit, 0, 0] for bit in range(groups.bit_length() - 1)]
    lanes = [[0, 0, 1], [0, 0, 2], [0, 1, 0], [0, 2, 0], [0, 4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16, 0], [0, 32, 0]], [], [groups, 64, words])


@gluon.jit
def _by_word(
    buffer: gl.tensor, ROW: gl.constexpr, FIRST: gl.constexpr, CHUNK: gl.constexpr, GROUP: gl.constexpr
) -> gl.tensor:
    """A chunk's scales or zero points, one for each of its words."""
    GROUPS: gl.constexpr = (CHUNK + GROUP - 1) // GROUP
    WORDS: gl.constexpr = CHUNK // 8 // GROUPS
    layout: gl.constexpr = _word_layout(GROUPS, WORDS)
    values = buffer.slice(FIRST // GROUP, GROUPS).slice(ROW, 64, 1).load(gl.SliceLayout(2, layout))
    values = gl.broadcast(values[:, :, None], gl.zeros([GROUPS, 64, WORDS], values.dtype, layout))[0]
    return values.permute(1, 0, 2).reshape(64, CHUNK // 8)


@gluon.jit
def _add_stage(
    total: gl.tensor,
    ring: gl.tensor,
    turn: gl.tensor,
    buffers: gl.tensor,
    ROW: gl.constexpr,
    CHUNK: gl.constexpr,
) -> gl.tensor:
    K: gl.constexpr = buffers[0].shape[2]
    GROUP: gl.constexpr = K // buffers[2].shape[1]
    operand: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    stage, chunks = receive(ring, turn), ()
    for first in gl.static_range(0, K, CHUNK):
        scale = _by_word(buffers[2].index(stage), ROW, first, CHUNK, GROUP)
        zero = _by_word(buffers[3].index(stage), ROW, first, CHUNK, GROUP) if len(buffers) > 3 else None
        words = (
            buffers[1].index(stage).slice(ROW, 64).slice(first // 8, CHUNK // 8, 1).load(scale.type.layout)
        )
        left = gl.convert_layout(widen_words(words, scale, zero, False), operand, assert_trivial=True)
        x = buffers[0].index(stage).slice(first, CHUNK, 1)
        total = hopper.warpgroup_mma(left, x.permute([1, 0]), total, is_async=True)
        chunks += (left,)  # type: ignore[assignment]
    # Naming the chunks keeps their registers from being reused while a tensor core may still read them.
    total = hopper.warpgroup_mma_wait(0, (total,) + chunks)[0]  # noqa: RUF005
    release(ring, stage)
    return total


@gluon.jit
def _multiply_tiles(
    work: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    ROW: gl.constexpr,
    CHUNK: gl.constexpr,
    COLUMNS: gl.constexpr,
    ADD: gl.constexpr,
    GATE: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """A group takes 64 of the weight's rows in each tile, from ROW on."""
    ring, buffers, rows, steps = work
    M: gl.constexpr = buffers[0].shape[1]
    N: gl.constexpr = buffers[1].shape[1]
    follow_previous(CHAINED)
    gl.assume(steps > 0)
    turn = 0
    for tile in range(gl.program_id(0), gl.cdiv(rows, M) * (COLUMNS // N), gl.num_programs(0)):
        total = gl.zeros([64, M], gl.float32, product_layout(M))
        for step in range(steps):
            total = _add_stage(total, ring, turn + step, buffers, ROW, CHUNK)
        turn += steps
        sums = restore(total, buffers[0].dtype).permute(1, 0)
        row, column = tile_origin(tile, rows, COLUMNS, M, N)
        if M <= 64:
            halves: gl.tensor = (sums,)
        else:  # Turning the whole tile would take too much shared memory.
            halves = gl.split(sums.reshape(2, 64, 64).permute(1, 2, 0))
        for half in gl.static_range(len(halves)):
            by_row = gl.convert_layout(halves[half], row_layout(64))
            finish_tile(by_row, out, bias, row + 64 * half, column + ROW, rows, COLUMNS, ADD, GATE)


@gluon.jit(do_not_specialize=["rows", "steps"])
def _int4_matmul(
    x: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    zeros: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    rows: gl.tensor,
    steps: gl.tensor,
    CHUNK: gl.constexpr,
    COLUMNS: gl.constexpr,
    ADD: gl.constexpr,
    GATE: gl.constexpr,
    STAGES: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = words.block_shape[0] // 64
    sources = x, words, scales
    buffers = buffers_for(x, STAGES), buffers_for(words, STAGES), buffers_for(scales, STAGES)
    if zeros is not None:
        sources, buffers = sources + (zeros,), buffers + (buffers_for(zeros, STAGES),)  # type: ignore[assignment]  # noqa: RUF005
    work = new_ring(STAGES, GROUPS), buffers, rows, steps
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply_tiles, (work, out, bias, 0, CHUNK, COLUMNS, ADD, GATE, CHAINED)),
                (_copy_tiles, (work, sources, COLUMNS, CHAINED)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply_tiles, (work, out, bias, 0, CHUNK, COLUMNS, ADD, GATE, CHAINED)),
                (_multiply_tiles, (work, out, bias, 64, CHUNK, COLUMNS, ADD, GATE, CHAINED)),
                (_copy_tiles, (work, sources, COLUMNS, CHAINED)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )


def launch_int4_matmul(
    x: torch.Tensor,
    weight: FourBit,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    epilogue: Epilogue,
    tiles: Tiles,
) -> None:
    gpu, (columns, depth) = gpu_of(x.device), weight.shape
    count = triton.cdiv(len(x), tiles.m) * columns // tiles.n
    waves = triton.cdiv(count, gpu.multiprocessors)
    by_group = [
        None if part is None else describe_tiles(part, tiles.k // weight.group, tiles.n, swizzled=False)
        for part in (weight.scales, weight.zeros)
    ]
    _int4_matmul[(triton.cdiv(count, waves),)](
        describe_tiles(x, tiles.m, tiles.k),
        describe_tiles(weight.words, tiles.n, tiles.k // 8),
        *by_group,
        out,
        bias,
        len(x),
        triton.cdiv(depth, tiles.k),
        CHUNK=tiles.chunk,
        COLUMNS=columns,
        ADD=epilogue is Epilogue.ADD,
        GATE=epilogue.gate,
        STAGES=tiles.stages,
        maxnreg=tiles.registers,
        **gpu.chained,
    )


def _int4_matmul_ref(
    x: torch.Tensor, weight: FourBit, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    widening_matmul.reference(x, weight, out, bias, epilogue)


@with_reference(_int4_matmul_ref)
def int4_matmul(
    x: torch.Tensor, weight: FourBit, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    gpu, columns = gpu_of(x.device), weight.shape[0]
    if gpu.runs_gluon and x.itemsize == 2 and columns % 64 == 0:
        launch_int4_matmul(x, weight, out, bias, epilogue, choose_tiles(len(x), columns, weight.group, gpu))
    else:
        widening_matmul.kernel(x, weight, out, bias, epilogue)
