"""`matmul` with a weight of 4-bit integers, which on Hopper has a kernel of its own.

With few rows, the product is bound by how fast one group of warps gets through the depth. So a group widens
the next chunk of weights while the tensor cores multiply the last, and another warp does all the copying.
The arithmetic is `widening_matmul`'s, and so are the bits.

An operand is a tuple throughout: x, the words, the scales, and the zero points if there are any.
"""

import functools
from typing import Any, NamedTuple

import torch

from tokenbus.kernels.backend import Gpu, gl, gluon, gpu_of, hopper, triton, with_reference
from tokenbus.kernels.gemm.four_bit import FourBit, restore, widen_words
from tokenbus.kernels.gemm.matmul import Epilogue
from tokenbus.kernels.gemm.persistent import copy_rows, grid, run_product, waves
from tokenbus.kernels.gemm.widening_matmul import widening_matmul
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
    """64 for each group of warps."""
    k: int
    stages: int
    registers: int | None = None
    """A limit for a thread, which leaves room for the next kernel to start loading."""


# What one tile of each shape costs a multiprocessor, relatively (`benchmarks/int4_matmul.py`).
_COSTS = {
    Tiles(16, 64, 512, 3, registers=128): 21,
    Tiles(16, 128, 512, 4): 34,
    Tiles(32, 64, 512, 4): 24,
    Tiles(64, 64, 256, 5): 32,
    Tiles(64, 128, 256, 4): 45,
    Tiles(128, 128, 256, 2): 67,
}


@functools.cache
def choose_tiles(rows: int, columns: int, group: int, gpu: Gpu) -> Tiles:
    def cost(tiles: Tiles) -> int:
        return _COSTS[tiles] * waves(rows, columns, tiles.m, tiles.n, gpu)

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
    SCALES: gl.constexpr = sources[2].block_type.nbytes * (len(sources) - 2)
    stage = claim(ring, turn, sources[0].block_type.nbytes + sources[1].block_type.nbytes + SCALES)
    copy_tile(ring, stage, sources[1], (column, step * sources[1].block_shape[1]), buffers[1].index(stage))
    for i in gl.static_range(2, len(sources)):
        copy_tile(
            ring, stage, sources[i], (step * sources[i].block_shape[0], column), buffers[i].index(stage)
        )
    return stage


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
def _multiply(
    ring: gl.tensor, turn: gl.tensor, steps: gl.tensor, buffers: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """A group takes 64 of the weight's rows."""
    M: gl.constexpr = buffers[0].shape[1]
    # The inputs that are widened at once. Only the smallest tile has the registers for 128.
    CHUNK: gl.constexpr = 128 if M == 16 and buffers[1].shape[1] == 64 else 64
    gl.assume(steps > 0)
    total = gl.zeros([64, M], gl.float32, product_layout(M))
    for step in range(steps):
        total = _add_stage(total, ring, turn + step, buffers, 64 * GROUP, CHUNK)
    sums = restore(total, buffers[0].dtype).permute(1, 0)
    if M <= 64:
        pieces: gl.tensor = ((gl.convert_layout(sums, row_layout(64)), 0, 64 * GROUP),)
    else:  # Turning the whole tile would take too much shared memory.
        upper, lower = gl.split(sums.reshape(2, 64, 64).permute(1, 2, 0))
        pieces = (
            (gl.convert_layout(upper, row_layout(64)), 0, 64 * GROUP),
            (gl.convert_layout(lower, row_layout(64)), 64, 64 * GROUP),
        )
    return pieces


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
    COLUMNS: gl.constexpr,
    ADD: gl.constexpr,
    GATE: gl.constexpr,
    STAGES: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    N: gl.constexpr = words.block_shape[0]
    sources = x, words, scales
    buffers = buffers_for(x, STAGES), buffers_for(words, STAGES), buffers_for(scales, STAGES)
    if zeros is not None:
        sources, buffers = sources + (zeros,), buffers + (buffers_for(zeros, STAGES),)  # type: ignore[assignment]  # noqa: RUF005
    run_product(
        sources, buffers, out, bias, rows, steps, _copy_weights, copy_rows, _multiply,
        x.block_shape[0], N, N // 64, STAGES, COLUMNS, ADD, GATE, CHAINED,
    )  # fmt: skip


def launch_int4_matmul(
    x: torch.Tensor,
    weight: FourBit,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    epilogue: Epilogue,
    tiles: Tiles,
) -> None:
    gpu, (columns, depth) = gpu_of(x.device), weight.shape
    by_group = [
        None if part is None else describe_tiles(part, tiles.k // weight.group, tiles.n, swizzled=False)
        for part in (weight.scales, weight.zeros)
    ]
    _int4_matmul[grid(len(x), columns, tiles.m, tiles.n, gpu)](
        describe_tiles(x, tiles.m, tiles.k),
        describe_tiles(weight.words, tiles.n, tiles.k // 8),
        *by_group,
        out,
        bias,
        len(x),
        triton.cdiv(depth, tiles.k),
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
