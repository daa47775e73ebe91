"""Multiplies each pair's row by its expert's matrix, all experts in one launch.

Programs work out from the groups' counts which tiles exist, so the launch never depends on the routing,
and an expert that nobody picked is not read. As in `widening_matmul`, and for the same reasons, the weight is
the left operand, and an element is one pass over K whatever the tile. A `BlockFp8` weight takes rounded
activations, with the arithmetic of `scaled_matmul`.
"""

import functools
from collections.abc import Callable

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
from tokenbus.kernels.gemm.four_bit import FourBit, restore
from tokenbus.kernels.gemm.fp8 import BLOCK
from tokenbus.kernels.gemm.matmul import Epilogue, Tiles, matmul
from tokenbus.kernels.gemm.rounding import as_rounded, round_rows
from tokenbus.kernels.gemm.scaled_matmul import BlockFp8
from tokenbus.kernels.gemm.widening_matmul import Matrix, add_product, describe
from tokenbus.kernels.moe.routing import Groups

_MOST_RESIDENT = 3
"""Programs that share a multiprocessor. Registers allow no more."""
_FOUR_BIT_TILES = {
    16: Tiles(16, 64, 256, 4, 4),
    32: Tiles(32, 64, 256, 4, 3),
    64: Tiles(64, 128, 128, 8, 4),
    128: Tiles(128, 128, 64, 4, 4),
}
"""Each shares a multiprocessor, so that one program widens weights while another multiplies."""


def _stage_bytes(tiles: Tiles, in_size: int, weight_bits: int) -> int:
    return (tiles.m * in_size + tiles.n * weight_bits // 8) * tiles.k + 4 * tiles.n


@functools.cache
def choose_tiles(mean_count: int, in_size: int, weight_bits: int, gpu: Gpu) -> Tiles:
    """A tile holds about twice the mean group, so that most experts are read once."""
    m = 16 if mean_count <= 8 else 32 if mean_count <= 16 else 64 if mean_count <= 32 else 128
    if in_size == 4:
        return Tiles(16, 64, 64 if weight_bits == 4 else 32, 4, 3)  # A copy needs 128 bytes of scales.
    if weight_bits == 4:
        tiles = _FOUR_BIT_TILES[m]
    else:
        tiles = Tiles(m, 64, 128, 4, 5) if m < 128 else Tiles(128, 128, BLOCK // in_size, 8, 4)
    return tiles._replace(stages=gpu.stages(tiles.stages, _stage_bytes(tiles, in_size, weight_bits)))


def _resident(tiles: Tiles, in_size: int, weight_bits: int, gpu: Gpu) -> int:
    fitting = gpu.shared_memory // (tiles.stages * _stage_bytes(tiles, in_size, weight_bits) + 2048)
    return min(max(fitting, 1), 1 if (tiles.m, tiles.warps) == (128, 8) else _MOST_RESIDENT)


@triton.jit
def _scaled_sums(
    x: tl.tensor,
    real: tl.tensor,
    x_scales: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    first_row: tl.tensor,
    WEIGHT_ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """A tile of FP8 by FP8. For equal bits the first operand needs 64 rows, so it may be the weight."""
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = weight.block_shape[0]
    K: tl.constexpr = x.shape[1]
    total = tl.zeros([N, M] if M < 64 else [M, N], tl.float32)
    for block in tl.range(DEPTH // K, num_stages=STAGES):
        tokens, weights = tl.load(x + block * K, real[:, None], 0.0), weight.load([first_row, block * K])
        even = scales + (block * (WEIGHT_ROWS // K) + first_row // K) * 4
        of_weights = tl.where(tl.arange(0, N) % 2 == 0, tl.load(even), tl.load(even + 1))
        of_tokens = tl.load(x_scales + block * x_stride)
        if M < 64:
            total = tl.fma(tl.dot(weights, tokens.T), of_weights[:, None] * of_tokens[None, :], total)
        else:
            total = tl.fma(tl.dot(tokens, weights.T), of_tokens[:, None] * of_weights[None, :], total)
    return total.T if M < 64 else total


@triton.jit(do_not_specialize=["rows"])
def _grouped_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    GATE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow_previous(CHAINED)
    every = tl.arange(0, BLOCK)
    sizes = tl.load(counts + every, every < EXPERTS, 0)
    heights = tl.cdiv(sizes, M)
    ends = tl.cumsum(heights, 0)
    ACROSS: tl.constexpr = (COLUMNS + N - 1) // N
    for tile in range(tl.program_id(0), tl.sum(heights) * ACROSS, tl.num_programs(0)):
        band, first_column = tile // ACROSS, tile % ACROSS * N
        passed = ends <= band
        expert = tl.sum(passed.to(tl.int32))
        place = (band - tl.sum(tl.where(passed, heights, 0))) * M + tl.arange(0, M)
        real = place < tl.load(counts + expert)
        pair = tl.load(pairs + expert * rows + place, real, 0)
        lane = tl.arange(0, K)[None, :]
        source = x + (pair // PAIRS_A_ROW).to(tl.int64)[:, None] * DEPTH + lane

        # A tile may reach into the next expert's rows, but those columns are not stored.
        first_row = expert * COLUMNS + first_column
        if x_scales is None:
            total = tl.zeros([N, M], tl.float32)
            for first in range(0, DEPTH, K):
                right = tl.load(source + first, real[:, None] & (first + lane < DEPTH), 0.0)
                total = add_product(total, right, weight, scales, zeros, first_row, first, GROUP)
            sums = (total if GROUP is None else restore(total, x.dtype.element_ty)).T
        else:
            own = x_scales + pair // PAIRS_A_ROW
            sums = _scaled_sums(
                source, real, own, x_stride, weight, scales, first_row, EXPERTS * COLUMNS, DEPTH, STAGES
            )
        own_bias = None if bias is None else bias + expert * COLUMNS
        store_tile(sums, out, own_bias, pair, real, first_column, COLUMNS, False, GATE)


def _output(x: torch.Tensor, columns: int, groups: Groups, epilogue: Epilogue) -> torch.Tensor:
    return x.new_empty(groups.pairs.shape[1] * groups.picks, epilogue.columns(columns))


def expert_by_expert(
    x: torch.Tensor,
    multiply_of: Callable[[int], Callable[..., None]],
    columns: int,
    groups: Groups,
    epilogue: Epilogue,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """`grouped_matmul`, given for each expert a function of x, out, the bias and the epilogue."""
    out = _output(x, columns, groups, epilogue)
    for expert, count in enumerate(groups.counts.tolist()):
        if count:
            pairs, product = groups.pairs[expert, :count].long(), out.new_empty(count, out.shape[1])
            own_bias = None if bias is None else bias.view(-1, columns)[expert]
            multiply_of(expert)(x[pairs // (len(out) // len(x))], product, own_bias, epilogue)
            out[pairs] = product
    return out


def _grouped_matmul_ref(
    x: torch.Tensor,
    weight: Matrix | BlockFp8,
    groups: Groups,
    epilogue: Epilogue,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    columns = weight.shape[0] // len(groups.counts)
    if isinstance(weight, BlockFp8):
        x = round_rows.reference(x).widen(x.dtype)

    def multiply_of(expert: int) -> Callable[..., None]:
        rows = slice(expert * columns, (expert + 1) * columns)
        matrix = weight[rows] if isinstance(weight, torch.Tensor) else weight.widen(x.dtype, rows)
        return lambda own, *rest: matmul.reference(own, matrix, *rest)

    return expert_by_expert(x, multiply_of, columns, groups, epilogue, bias)


@with_reference(_grouped_matmul_ref)
def grouped_matmul(
    x: torch.Tensor,
    weight: Matrix | BlockFp8,
    groups: Groups,
    epilogue: Epilogue,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """One row for each pair, left unwritten for padding. `epilogue` is not ADD.

    `x` has a row for each token, or for each pair. `weight` and `bias` have one expert after another.
    """
    experts, rows = groups.pairs.shape
    out, gpu = _output(x, weight.shape[0] // experts, groups, epilogue), gpu_of(x.device)
    scaled = isinstance(weight, BlockFp8)
    bits = 8 * x.itemsize if isinstance(weight, torch.Tensor) else 4 if isinstance(weight, FourBit) else 8
    sizes = 1 if scaled else x.itemsize, bits
    tiles = choose_tiles(triton.cdiv(len(out), experts), *sizes, gpu)
    operands: tuple[object, ...]
    if isinstance(weight, BlockFp8):
        rounded, codes = as_rounded(x), TensorDescriptor.from_tensor(weight.codes, [tiles.n, BLOCK])
        operands = *rounded, rounded.scales.stride(0)
        matrix = {"weight": codes, "scales": weight.scales, "zeros": None, "GROUP": None}
    else:
        operands, matrix = (x, None, None), describe(weight, tiles.n, tiles.k)
    _grouped_matmul[(gpu.multiprocessors * _resident(tiles, *sizes, gpu),)](
        *operands,
        out,
        bias,
        groups.counts,
        groups.pairs,
        rows,
        **matrix,
        COLUMNS=weight.shape[0] // experts,
        DEPTH=weight.shape[1],
        EXPERTS=experts,
        BLOCK=triton.next_power_of_2(experts),
        PAIRS_A_ROW=len(out) // len(x),
        GATE=epilogue.gate,
        M=tiles.m,
        N=tiles.n,
        K=tiles.k,
        STAGES=tiles.stages if scaled else None,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **gpu.chained,
    )
    return out
