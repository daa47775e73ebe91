"""Adds each row's own low-rank update to a product: x @ a.T (shrink), then that @ b.T (expand).

Rows are gathered into tiles that share an adapter, so an adapter is read once a tile and not once a row.
Shrinking is narrow and deep. It restarts at every SEGMENT of the depth, and the parts are summed in order:
a small step runs them side by side and a large one loops over them, with the same bits.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.gemm.cpu import swiglu

BASE = -1
"""The place of a row without an adapter. In a tile it also stands for no row."""
SEGMENT = 1024
"""Changing it changes results' bits."""
FEW_ROWS, MANY_ROWS = 256, 2048


class Update(NamedTuple):
    """One linear's factors at every place. Each tensor is contiguous within a place."""

    a: torch.Tensor
    """[places, parts, rank, depth]"""
    b: torch.Tensor
    """[places, columns, rank]"""
    sizes: tuple[int, ...]
    """How many columns each part has. There are at most three."""


@dataclass(frozen=True)
class Groups:
    tiles: torch.Tensor
    """int32, from `group_rows`: each tile is a place, and then its rows."""

    @functools.cached_property
    def adapted(self) -> list[tuple[int, torch.Tensor]]:
        """For the references: each place in use, and its rows."""
        places, rows = self.tiles[:, 0], self.tiles[:, 1:].long()
        used = sorted(set(places.tolist()) - {BASE})
        return [(place, rows[(places == place)[:, None] & (rows != BASE)]) for place in used]


def padded_rank(rank: int) -> int:
    return max(16, 1 << (rank - 1).bit_length())


def tile_shape(rows: int, places: int) -> tuple[int, int]:
    """Of the table that holds any `rows` rows. Each place, and the base model, may leave a tile part full."""
    height = 16 if rows <= FEW_ROWS else 64
    return min(rows, rows // height + places + 1), 1 + height


def group_rows(place_of: npt.NDArray[np.int32], places: int) -> npt.NDArray[np.int32]:
    tiles = np.full(tile_shape(len(place_of), places), BASE, np.int32)
    height = tiles.shape[1] - 1
    order = np.argsort(place_of, kind="stable")
    group, counts = place_of[order] - BASE, np.bincount(place_of - BASE)
    lengths = -(-counts // height)
    within = np.arange(len(order)) - (np.cumsum(counts) - counts)[group]
    tile = (np.cumsum(lengths) - lengths)[group] + within // height
    tiles[tile, 0], tiles[tile, 1 + within % height] = group + BASE, order
    return tiles


@triton.jit(do_not_specialize=["rows", "segments"])
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    tiles: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    segments: tl.tensor,
    place_stride: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SEGMENT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow_previous(CHAINED)
    tile = tiles + tl.program_id(0) * (1 + M)
    place = tl.load(tile).to(tl.int64)
    if place >= 0:
        row = tl.load(tile + 1 + tl.arange(0, M)).to(tl.int64)[:, None]
        column, split = tl.program_id(2) * N + tl.arange(0, N), tl.program_id(1)
        a_rows = a + place * place_stride + column[:, None] * DEPTH
        total = tl.zeros([M, N], tl.float32)
        for segment in range(split * segments, (split + 1) * segments):
            part = tl.zeros([M, N], tl.float32)
            for step in range(SEGMENT // K):
                k = (segment * SEGMENT + step * K + tl.arange(0, K))[None, :]
                left = tl.load(x + row * DEPTH + k, (row >= 0) & (k < DEPTH), 0.0)
                right = tl.load(a_rows + k, (column < WIDTH)[:, None] & (k < DEPTH), 0.0)
                part = tl.dot(left, right.T, part, input_precision="ieee")
            total += part
        target = partials + (split * rows + row) * WIDTH + column[None, :]
        tl.store(target, total, (row >= 0) & (column < WIDTH)[None, :])


@triton.jit(do_not_specialize=["rows"])
def _expand(
    partials: tl.tensor,
    b: tl.tensor,
    tiles: tl.tensor,
    product: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    place_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    SWIGLU: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """SECOND and THIRD are the first columns of those parts. With SWIGLU, two parts alternate."""
    follow_previous(CHAINED)
    tile = tiles + tl.program_id(1) * (1 + M)
    place = tl.load(tile).to(tl.int64)
    if (tl.load(tile + 1) if SWIGLU else place) >= 0:
        row = tl.load(tile + 1 + tl.arange(0, M)).to(tl.int64)[:, None]
        column = tl.program_id(0) * N + tl.arange(0, N)
        inside = (row >= 0) & (column < COLUMNS)[None, :]
        total = tl.load(product + row * COLUMNS + column[None, :], inside, 0.0).to(tl.float32)
        if place >= 0:
            part_of = column % 2 if SWIGLU else (column >= SECOND).to(tl.int32) + (column >= THIRD)
            update = tl.zeros([M, N], tl.float32)
            for first in range(0, RANK, 16):
                r = first + tl.arange(0, 16)[None, :]
                at = b + place * place_stride + column[:, None] * RANK + r
                right = tl.load(at, (column < COLUMNS)[:, None], 0.0)
                for part in tl.static_range(PARTS):
                    left = tl.zeros([M, 16], tl.float32)
                    for split in tl.static_range(SPLITS):
                        at = partials + ((split * rows + row) * PARTS + part) * RANK + r
                        left += tl.load(at, row >= 0, 0.0)
                    own = tl.where((part_of == part)[:, None], right, 0.0).to(right.dtype)
                    update = tl.dot(left.to(right.dtype), own.T, update, input_precision="ieee")
            total += update
        if SWIGLU:
            gate, up = tl.split(tl.reshape(total, [M, N // 2, 2]))
            half = tl.program_id(0) * (N // 2) + tl.arange(0, N // 2)[None, :]
            target = out + row * (COLUMNS // 2) + half
            tl.store(target, gate * tl.sigmoid(gate) * up, (row >= 0) & (half < COLUMNS // 2))
        else:
            tl.store(out + row * COLUMNS + column[None, :], total, inside)


def _launch(
    x: torch.Tensor, update: Update, groups: Groups, product: torch.Tensor, out: torch.Tensor
) -> None:
    (rows, depth), (_, parts, rank, _), columns = x.shape, update.a.shape, product.shape[1]
    count, height, chained = len(groups.tiles), groups.tiles.shape[1] - 1, gpu_of(x.device).chained
    segments, width = triton.cdiv(depth, SEGMENT), parts * rank
    splits = segments if rows <= MANY_ROWS else 1
    partials = x.new_empty(splits, rows, width, dtype=torch.float32)
    across = min(triton.next_power_of_2(width), 64)
    _shrink[count, splits, triton.cdiv(width, across)](
        x,
        update.a,
        groups.tiles,
        partials,
        rows,
        segments // splits,
        update.a.stride(0),
        DEPTH=depth,
        WIDTH=width,
        SEGMENT=SEGMENT,
        M=height,
        N=across,
        K=128 if x.itemsize == 2 else 32,
        num_warps=4,
        num_stages=3,
        **chained,
    )
    across = 256 if height == 16 else 128
    _expand[triton.cdiv(columns, across), count](
        partials,
        update.b,
        groups.tiles,
        product,
        out,
        rows,
        update.b.stride(0),
        COLUMNS=columns,
        SECOND=sum(update.sizes[:1]),
        THIRD=sum(update.sizes[:2]),
        PARTS=parts,
        RANK=rank,
        SPLITS=splits,
        SWIGLU=out is not product,
        M=height,
        N=across,
        num_warps=4 if height == 16 else 8,
        num_stages=1,
        maxnreg=128
        if x.itemsize == 2
        else None,  # It only moves memory, so several programs must fit at once.
        **chained,
    )


def _add_parts(
    x: torch.Tensor, update: Update, groups: Groups, out: torch.Tensor, parts: list[slice]
) -> None:
    for place, rows in groups.adapted:
        shrunk = functional.linear(x[rows], update.a[place].flatten(0, 1)).chunk(len(parts), 1)
        for low, columns in zip(shrunk, parts, strict=True):
            out[rows, columns] += functional.linear(low, update.b[place, columns])


def _add_update_ref(x: torch.Tensor, update: Update, groups: Groups, out: torch.Tensor) -> None:
    sizes = update.sizes
    _add_parts(
        x, update, groups, out, [slice(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]
    )


@with_reference(_add_update_ref)
def add_update(x: torch.Tensor, update: Update, groups: Groups, out: torch.Tensor) -> None:
    """In place, with the parts side by side. Rows without an adapter are not touched."""
    _launch(x, update, groups, out, out)


def _swiglu_update_ref(
    x: torch.Tensor, update: Update, groups: Groups, product: torch.Tensor
) -> torch.Tensor:
    _add_parts(x, update, groups, product, [slice(0, None, 2), slice(1, None, 2)])
    return swiglu(product, x.new_empty(len(x), product.shape[1] // 2))


@with_reference(_swiglu_update_ref)
def swiglu_update(x: torch.Tensor, update: Update, groups: Groups, product: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up for every row, after the update. They alternate in `product`, which is used up."""
    out = x.new_empty(len(x), product.shape[1] // 2)
    _launch(x, update, groups, product, out)
    return out
