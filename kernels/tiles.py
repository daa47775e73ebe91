"""How products walk their matrices: the order of tiles, and tensor descriptors that are fast on every GPU.

Before Hopper, Triton turns a descriptor into pointers. If it was made on the host, the compiler does not know
that rows are contiguous, and loads one element at a time. So there, the kernel makes its own.
"""

from typing import Any

import torch

from tokenbus.kernels.backend import INTERPRETED, TensorDescriptor, gpu_of, tl, triton


def tiles_of(matrix: torch.Tensor, rows: int, columns: int) -> Any:
    """A kernel's argument, to be passed through `open_tiles`, for loads of that many rows and columns."""
    if INTERPRETED or gpu_of(matrix.device).chains_launches:  # Both came with Hopper.
        return TensorDescriptor.from_tensor(matrix, [rows, columns])
    return matrix, len(matrix), *map(tl.constexpr, (matrix.shape[1], matrix.stride(0), rows, columns))


@triton.jit
def open_tiles(tiles: tl.tensor) -> tl.tensor:
    if isinstance(tiles, tl.tuple):
        return tl.make_tensor_descriptor(tiles[0], [tiles[1], tiles[2]], [tiles[3], 1], [tiles[4], tiles[5]])
    else:  # noqa: RET505 (Triton would compile what follows a return)
        return tiles


@triton.jit
def tile_origin(
    tile: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    BAND: tl.constexpr = 8,
) -> tl.tensor:
    """Its first row and column. Tiles run down bands of BAND, so those in flight share operands in L2."""
    across = tl.cdiv(columns, N)
    band, within = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = tl.minimum(tl.cdiv(rows, M) - band, BAND)
    return (band + within % height) * M, within // height * N
