"""`matmul` of FP8 by FP8, on Hopper.

A tensor core multiplies 128 inputs at a time, and one fused multiply-add scales that product into a float32
sum. Every tile does this in the same order, so an element's bits do not depend on the tile.

An operand is a pair throughout: its codes, and its scales.
"""

import functools
from typing import Any, NamedTuple

import torch

from tokenbus.kernels.backend import Gpu, gl, gluon, gpu_of, hopper, triton, with_reference
from tokenbus.kernels.gemm.fp8 import BLOCK, dequantize
from tokenbus.kernels.gemm.matmul import Epilogue, matmul
from tokenbus.kernels.gemm.persistent import grid, run_product, waves
from tokenbus.kernels.gemm.rounding import Rounded
from tokenbus.kernels.pipeline import (
    buffers_for,
    claim,
    copy_tile,
    describe_tiles,
    indices,
    product_layout,
    receive,
    release,
    row_layout,
)

_BLOCK = gl.constexpr(BLOCK)
_LEAST_SCALES = 32
"""A copy's target is aligned to 128 bytes, so a buffer holds no fewer."""


class BlockFp8(NamedTuple):
    """A matrix of whole blocks. A block's even rows share a scale, as do its odd rows: gate and up."""

    codes: torch.Tensor
    """E4M3 [rows, depth]"""
    scales: torch.Tensor
    """float32 [blocks of inputs, 4 for each block of rows]: even, odd, and both again to fill 16 bytes."""

    @staticmethod
    def of(codes: torch.Tensor, scales: torch.Tensor, experts: int = 1) -> "BlockFp8 | None":
        """From int8 `codes` and `scales` of [rows, blocks], if each expert's rows have that form."""
        if codes.shape[0] % (experts * BLOCK) or codes.shape[1] % BLOCK:
            return None
        pairs = scales.reshape(-1, BLOCK // 2, 2, scales.shape[1])
        if not (pairs == pairs[:, :1]).all():
            return None
        kept = pairs[:, :2].flatten(0, 2).T.clone(memory_format=torch.contiguous_format)
        return BlockFp8(codes.contiguous().view(torch.float8_e4m3fn), kept)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def widen(self, dtype: torch.dtype, rows: slice = slice(None)) -> torch.Tensor:
        row = torch.arange(len(self.codes), device=self.codes.device)[rows]
        return dequantize(self.codes[rows], self.scales.T[row // BLOCK * 4 + row % 2], dtype)


class Tiles(NamedTuple):
    m: int
    n: int
    blocks: int
    """Of inputs, in a stage. One's product is scaled while the tensor cores work on the next."""
    stages: int


# What one tile of each shape costs a multiprocessor, relatively (`benchmarks/fp8_matmul.py`).
_COSTS = {Tiles(128, 128, 2, 3): 100, Tiles(64, 128, 2, 4): 59, Tiles(64, 64, 2, 6): 44}


@functools.cache
def choose_tiles(rows: int, columns: int, gpu: Gpu) -> Tiles:
    def cost(tiles: Tiles) -> int:
        return _COSTS[tiles] * waves(rows, columns, tiles.m, tiles.n, gpu)

    if rows <= 32:
        return Tiles(16, 64, 4, 5) if rows <= 16 else Tiles(32, 64, 4, 4)
    return min((tiles for tiles in _COSTS if tiles.m < rows + 64), key=cost)


@gluon.jit
def _copy_operand(
    ring: gl.tensor,
    stage: gl.tensor,
    source: gl.tensor,
    buffers: gl.tensor,
    first_row: gl.tensor,
    first_scale: gl.tensor,
    step: gl.tensor,
) -> None:
    BLOCKS: gl.constexpr = source[1].block_shape[0]
    for block in gl.static_range(BLOCKS):
        at = (first_row, (step * BLOCKS + block) * _BLOCK)
        copy_tile(ring, stage, source[0], at, buffers[0].index(stage * BLOCKS + block))
    copy_tile(ring, stage, source[1], (step * BLOCKS, first_scale), buffers[1].index(stage))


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
    CODES: gl.constexpr = (x[0].block_type.nbytes + weight[0].block_type.nbytes) * x[1].block_shape[0]
    stage = claim(ring, turn, CODES + x[1].block_type.nbytes + weight[1].block_type.nbytes)
    _copy_operand(ring, stage, weight, buffers[1], column, column // _BLOCK * 4, step)
    return stage


@gluon.jit
def _copy_rows(
    ring: gl.tensor, stage: gl.tensor, sources: gl.tensor, buffers: gl.tensor, row: gl.tensor, step: gl.tensor
) -> None:
    _copy_operand(ring, stage, sources[0], buffers[0], row, row, step)


@gluon.constexpr_function
def _transposed_rows() -> Any:
    """The layout of [1, 64] whose transpose gives each thread the values of its rows of a product."""
    lanes = [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout([[0, 8]], lanes, [[0, 16], [0, 32]], [], [1, 64])


@gluon.jit
def _scales(total: gl.tensor, of_tokens: gl.tensor, of_weights: gl.tensor) -> gl.tensor:
    """What to multiply each element of one block's product by."""
    layout: gl.constexpr = total.type.layout
    row, column = indices(total.shape[0], total.shape[1], layout)
    even, odd = of_weights.slice(0, 1, 1).load(layout), of_weights.slice(1, 1, 1).load(layout)
    if of_tokens.shape[1] < 64:
        scales = of_tokens.load(layout) * gl.where(row % 2 == 0, even, odd)
    else:
        # Transposed in registers: Triton 3.6 reads a transposed slice of shared memory at a wrong place.
        by_row = gl.convert_layout(
            of_tokens.load(_transposed_rows()).permute(1, 0), layout, assert_trivial=True
        )
        scales = by_row * gl.where(column % 2 == 0, even, odd)
    return scales


@gluon.jit
def _add_stage(
    total: gl.tensor, ring: gl.tensor, turn: gl.tensor, xs: gl.tensor, weights: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """A tensor core's first operand has 64 rows. With fewer tokens, it is the weight."""
    BLOCKS: gl.constexpr = xs[1].shape[1]
    M: gl.constexpr = xs[0].shape[1] if xs[0].shape[1] < 64 else 64
    stage, products, scales = receive(ring, turn), (), ()
    for block in gl.static_range(BLOCKS):
        x, weight = (
            xs[0].index(stage * BLOCKS + block).slice(GROUP * M, M),
            weights[0].index(stage * BLOCKS + block),
        )
        left, right = (weight, x) if M < 64 else (x, weight)
        unused = gl.zeros_like(total)
        started = hopper.warpgroup_mma(left, right.permute([1, 0]), unused, use_acc=False, is_async=True)
        products += (started,)  # type: ignore[assignment]
    for block in gl.static_range(BLOCKS):
        of_tokens = xs[1].index(stage).slice(block, 1).slice(GROUP * M, M, 1)
        scales += (_scales(total, of_tokens, weights[1].index(stage).slice(block, 1)),)  # type: ignore[assignment]
    for block in gl.static_range(BLOCKS):
        product = hopper.warpgroup_mma_wait(BLOCKS - 1 - block, [products[block]])
        if block == BLOCKS - 1:
            release(ring, stage)
        # The compiler would put off a plain `fma` until every product is done.
        operands = product, scales[block], total
        total = gl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $0;", "=f,f,f,0", operands, gl.float32, False, 1
        )
    return total


@gluon.jit
def _multiply(
    ring: gl.tensor, turn: gl.tensor, steps: gl.tensor, buffers: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """A group takes 64 of the tile's rows."""
    xs, weights = buffers
    M: gl.constexpr = xs[0].shape[1]
    N: gl.constexpr = weights[0].shape[1]
    WIDTH: gl.constexpr = M if M < 64 else N
    gl.assume(steps > 0)
    sums = gl.zeros([64, WIDTH], gl.float32, product_layout(WIDTH, 32))
    for step in range(steps):  # Triton 3.6 would not carry `turn` between tiles if it were only a bound.
        sums = _add_stage(sums, ring, turn + step, xs, weights, GROUP)
    if M < 64:
        sums = gl.convert_layout(sums.permute(1, 0), row_layout(N))
    return ((sums, 64 * GROUP, 0),)


@gluon.jit(do_not_specialize=["rows", "steps"])
def _scaled_matmul(
    x_codes: gl.tensor,
    x_scales: gl.tensor,
    weight_codes: gl.tensor,
    weight_scales: gl.tensor,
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
    BLOCKS: gl.constexpr = x_scales.block_shape[0]
    M: gl.constexpr = x_codes.block_shape[0]
    xs = buffers_for(x_codes, STAGES * BLOCKS), buffers_for(x_scales, STAGES)
    weights = buffers_for(weight_codes, STAGES * BLOCKS), buffers_for(weight_scales, STAGES)
    sources, buffers = ((x_codes, x_scales), (weight_codes, weight_scales)), (xs, weights)
    run_product(
        sources, buffers, out, bias, rows, steps, _copy_weights, _copy_rows, _multiply,
        M, weight_codes.block_shape[0], (M + 63) // 64, STAGES, COLUMNS, ADD, GATE, CHAINED,
    )  # fmt: skip


def launch_scaled_matmul(
    x: Rounded,
    weight: BlockFp8,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    epilogue: Epilogue,
    tiles: Tiles,
) -> None:
    gpu, rows, (columns, depth) = gpu_of(out.device), len(x.codes), weight.shape
    _scaled_matmul[grid(rows, columns, tiles.m, tiles.n, gpu)](
        describe_tiles(x.codes, tiles.m, BLOCK),
        describe_tiles(x.scales, tiles.blocks, max(tiles.m, _LEAST_SCALES)),
        describe_tiles(weight.codes, tiles.n, BLOCK),
        describe_tiles(weight.scales, tiles.blocks, _LEAST_SCALES),
        out,
        bias,
        rows,
        triton.cdiv(depth, tiles.blocks * BLOCK),
        COLUMNS=columns,
        ADD=epilogue is Epilogue.ADD,
        GATE=epilogue.gate,
        STAGES=tiles.stages,
        **gpu.chained,
    )


def _scaled_matmul_ref(
    x: Rounded, weight: BlockFp8, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    exact = out.to(wide := torch.promote_types(out.dtype, torch.float32))
    matmul.reference(
        x.widen(wide), weight.widen(wide), exact, None if bias is None else bias.to(wide), epilogue
    )
    out.copy_(exact)


@with_reference(_scaled_matmul_ref)
def scaled_matmul(
    x: Rounded, weight: BlockFp8, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    tiles = choose_tiles(len(out), weight.shape[0], gpu_of(out.device))
    launch_scaled_matmul(x, weight, out, bias, epilogue, tiles)
