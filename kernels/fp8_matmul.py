"""`matmul` with an FP8 weight.

It computes the transposed product, weight @ x.T, since only a tensor core's left operand may come from
registers, where the weight is widened. Every tile has at least 64 rows of the weight, so all run the same
kind of instruction in one pass over K, and an element's bits do not depend on the tile.
"""

import functools

import torch

from tokenbus.kernels.backend import Gpu, TensorDescriptor, follow_previous, gpu_of, tl, triton, with_twin
from tokenbus.kernels.epilogue import store_tile
from tokenbus.kernels.fp8 import Fp8, describe, load_weights
from tokenbus.kernels.matmul import Epilogue, Tiles, matmul


@functools.cache
def choose_tiles(rows: int, columns: int, in_size: int, gpu: Gpu) -> Tiles:
    """Each tile of rows widens the weight anew, so tiles are as tall as will still fill the GPU."""

    def fills(m: int, n: int) -> bool:
        return bool(4 * triton.cdiv(rows, m) * triton.cdiv(columns, n) >= 3 * gpu.multiprocessors)

    if in_size == 4:
        return Tiles(16 if rows <= 16 else 64, 64, 32, 4, 3)
    if rows <= 64:
        m = 16 if rows <= 16 else 32 if rows <= 32 else 64
        # Shallow enough for programs to share a multiprocessor, unless there are too few for that.
        tiles = Tiles(m, 64, 128, 4, 5) if columns > 64 * gpu.multiprocessors else Tiles(m, 64, 256, 4, 6)
    elif rows > 128 and fills(256, 128):
        tiles = Tiles(256, 128, 64, 8, 4)
    elif fills(128, 128):
        tiles = Tiles(128, 128, 128, 8, 4)
    else:
        tiles = Tiles(128 if fills(128, 64) else 64, 64, 128, 4, 5)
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
    SWIGLU: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Tiles run down bands of eight, so that those in flight share their operands in L2.
    tile, across = tl.program_id(0), tl.cdiv(columns, N)
    band = tile // (8 * across) * 8
    height = tl.minimum(tl.cdiv(rows, M) - band, 8)
    first_row = (band + tile % (8 * across) % height) * M
    first_column = tile % (8 * across) // height * N
    follow_previous(CHAINED)

    total = tl.zeros([N, M], tl.float32)
    for first in range(0, DEPTH, K):
        right = x.load([first_row, first])
        left = load_weights(weight, scales, first_column, first, right.dtype, N, K)
        total = tl.dot(left, right.T, total, input_precision="ieee")
    row = first_row + tl.arange(0, M)
    store_tile(total.T, out, bias, row, row < rows, first_column, columns, ADD, SWIGLU)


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
        SWIGLU=epilogue is Epilogue.SWIGLU,
        M=tiles.m,
        N=tiles.n,
        K=tiles.k,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **gpu_of(x.device).chained,
    )


def _fp8_matmul_twin(
    x: torch.Tensor, weight: Fp8, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    matmul.twin(x, weight.widen(x.dtype), out, bias, epilogue)


@with_twin(_fp8_matmul_twin)
def fp8_matmul(
    x: torch.Tensor, weight: Fp8, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    tiles = choose_tiles(len(x), weight.shape[0], x.itemsize, gpu_of(x.device))
    launch_fp8_matmul(x, weight, out, bias, epilogue, tiles)
