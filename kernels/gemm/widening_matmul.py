"""`matmul` with a weight in FP8 or in four bits, on any GPU.

It computes the transposed product, weight @ x.T, since only a tensor core's left operand may come from
registers, where the weight is widened. Every tile has at least 64 rows of the weight, so all run the same
kind of instruction in one pass over K, and an element's bits do not depend on the tile.
"""

import functools
from typing import Any

import torch

from tokenbus.kernels.backend import (
    INTERPRETED,
    Gpu,
    follow_previous,
    gpu_of,
    tl,
    triton,
    with_reference,
)
from tokenbus.kernels.gemm.epilogue import store_tile
from tokenbus.kernels.gemm.four_bit import FourBit, load_four_bit, restore
from tokenbus.kernels.gemm.fp8 import Fp8, load_fp8
from tokenbus.kernels.gemm.matmul import Epilogue, Tiles, matmul
from tokenbus.kernels.tiles import open_tiles, tile_origin, tiles_of

Quantized = Fp8 | FourBit
Matrix = torch.Tensor | Quantized


def describe(weight: Matrix, n: int, k: int) -> dict[str, Any]:
    """The arguments of `add_product` that stand for a matrix, for tiles of `n` rows and `k` inputs."""
    given: tuple[Any, ...]
    if isinstance(weight, FourBit):
        given = *weight.describe(n, k), weight.group
    elif isinstance(weight, Fp8):
        given = *weight.describe(n, k), None, None
    else:
        given = tiles_of(weight, n, k), None, None, None
    return dict(zip(("weight", "scales", "zeros", "GROUP"), given, strict=True))


@triton.jit
def add_product(
    total: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first_row: tl.tensor,
    first_input: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """`total` plus a tile of the weight times `x.T`. With a GROUP, the last total needs `restore`."""
    weight = open_tiles(weight)
    if GROUP is not None:
        left = load_four_bit(weight, open_tiles(scales), zeros, first_row, first_input, x.dtype, GROUP)
    elif scales is not None:
        left = load_fp8(weight, open_tiles(scales), first_row, first_input, x.dtype)
    else:
        left = weight.load([first_row, first_input])
    total = tl.dot(left, x.T, total, input_precision="ieee")
    if scales is not None and not INTERPRETED:
        # This use makes Triton wait for the product. Were it left in flight, the assembler might widen the
        # next weights into registers that it still reads (github.com/triton-lang/triton/issues/9433).
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, False, 1)
    return total


@functools.cache
def choose_tiles(rows: int, columns: int, in_size: int, gpu: Gpu, four_bit: bool = False) -> Tiles:
    """A program waits for each product, so where it can, it is small enough to share a multiprocessor."""

    def waves(m: int, n: int) -> float:
        return float(triton.cdiv(rows, m) * triton.cdiv(columns, n) / gpu.multiprocessors)

    if in_size == 4:
        return Tiles(
            16 if rows <= 16 else 64, 64, 64 if four_bit else 32, 4, 3
        )  # A copy needs 128 bytes of scales.
    if rows <= 64:
        m = 16 if rows <= 16 else 32 if rows <= 32 else 64
        deep = Tiles(m, 64, 128 if not gpu.chains_launches else 512 if m == 16 else 256, 4, 4)
        wide = Tiles(m, 64, 256, 4, 4) if four_bit and m == 16 else Tiles(m, 128, 128, 8, 3)
        tiles = wide if waves(m, 64) > 1 else deep
    elif waves(128, 128) > 4:
        tiles = Tiles(128, 128, 128, 8, 3) if four_bit and gpu.chains_launches else Tiles(128, 128, 64, 8, 4)
    elif waves(128, 64) > 1:
        tiles = Tiles(128, 64, 64, 4, 5)
    else:
        tiles = Tiles(128 if waves(128, 64) > 0.75 else 64, 64, 128, 4, 5)
    # Before Hopper, the widened tile may pass through shared memory.
    stage_bytes, widened = (2 * tiles.m + tiles.n) * tiles.k + 4 * tiles.n, 2 * tiles.n * tiles.k
    return tiles._replace(stages=gpu.stages(tiles.stages, stage_bytes, 0 if gpu.chains_launches else widened))


@triton.jit(do_not_specialize=["rows"])
def _widening_matmul(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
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
        total = add_product(
            total, open_tiles(x).load([first_row, first]), weight, scales, zeros, first_column, first, GROUP
        )
    if GROUP is not None:
        total = restore(total, open_tiles(x).dtype)
    row = first_row + tl.arange(0, M)
    store_tile(total.T, out, bias, row, row < rows, first_column, columns, ADD, GATE)


def launch_widening_matmul(
    x: torch.Tensor,
    weight: Quantized,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    epilogue: Epilogue,
    tiles: Tiles,
) -> None:
    _widening_matmul[(triton.cdiv(len(x), tiles.m) * triton.cdiv(weight.shape[0], tiles.n),)](
        tiles_of(x, tiles.m, tiles.k),
        out,
        bias,
        len(x),
        *weight.shape,
        **describe(weight, tiles.n, tiles.k),
        ADD=epilogue is Epilogue.ADD,
        GATE=epilogue.gate,
        M=tiles.m,
        N=tiles.n,
        K=tiles.k,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **gpu_of(x.device).chained,
    )


def _widening_matmul_ref(
    x: torch.Tensor, weight: Quantized, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    matmul.reference(x, weight.widen(x.dtype), out, bias, epilogue)


@with_reference(_widening_matmul_ref)
def widening_matmul(
    x: torch.Tensor, weight: Quantized, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    tiles = choose_tiles(len(x), weight.shape[0], x.itemsize, gpu_of(x.device), isinstance(weight, FourBit))
    launch_widening_matmul(x, weight, out, bias, epilogue, tiles)
