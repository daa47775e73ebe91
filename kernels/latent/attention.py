"""Causal attention in which all heads share one key, whose first part, the latent, is also their value.

This is latent attention's absorbed form. Prefill uses it too, with the same tile as decode, so a token gets
the same bits from both: `attention.softmax` has the reasons. The kernel here is the portable one.
"""

import functools
import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch

from tokenbus.kernels.attention.softmax import block_at, empty_softmax, merge_softmax
from tokenbus.kernels.backend import Gpu, follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.gemm.fp8 import widen_tile
from tokenbus.kernels.latent import hopper
from tokenbus.kernels.latent.rope import Rope, load_rotated, rotate_ref
from tokenbus.kernels.latent.work import count_items, find_item, last_key, merge_spans, padded, store_result
from tokenbus.kernels.layout import SEGMENT, TILE_ROWS, LatentCache, Layout

_SEGMENT = tl.constexpr(SEGMENT)
_MOST_PROGRAMS = 2**16 - 1
_REFERENCE_ROWS = 32


class Queries(NamedTuple):
    absorbed: torch.Tensor
    """[rows, heads, rank], to meet the latents."""
    rotary: torch.Tensor
    """[rows, heads, rotated lanes], not yet rotated. Its rows and heads may have any stride."""

    @property
    def is_cuda(self) -> bool:
        return self.absorbed.is_cuda


class Tile(NamedTuple):
    """It never depends on the step, as it decides the bits."""

    rows: int
    keys: int
    warps: int
    stages: int


@functools.cache
def choose_tile(width: int, itemsize: int, cache_itemsize: int, gpu: Gpu) -> Tile:
    """Shared memory holds the queries, the keys on their way, and a widened copy of FP8 keys."""
    if itemsize == 4:  # float32 is for checking results, and gets no tensor cores
        return Tile(16, 16, 4, 1)
    widens = cache_itemsize < itemsize
    tile = Tile(32, 64 >> widens, 8, 3) if gpu.shared_memory > 200 * 1024 else Tile(16, 32 >> widens, 4, 3)
    others = (tile.rows + 2 * tile.keys * widens) * width * itemsize + 4 * tile.rows * tile.keys
    return tile._replace(stages=gpu.stages(tile.stages, tile.keys * width * cache_itemsize, others))


@triton.jit
def places_of(
    blocks: tl.tensor, first: tl.tensor, newest: tl.tensor, COUNT: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """The rows of the cache that hold COUNT keys. Those beyond `newest` repeat it, and so cost no traffic."""
    key = tl.minimum(first + tl.arange(0, COUNT), newest)
    column = (tl.minimum(first, newest) if PAGE >= COUNT else key) // PAGE
    return (block_at(blocks + column) * PAGE + key % PAGE).to(tl.int64)


@triton.jit
def _attend_segment(
    query: tl.tensor,
    last: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    latents: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """The softmax of the keys from `start` to `end`, in base 2. Each row sees them up to its `last`."""
    absorbed, rotated = query
    lane, rotary_lane = tl.arange(0, absorbed.shape[1])[None, :], tl.arange(0, rotated.shape[1])[None, :]
    top, weight, total = empty_softmax(absorbed.shape[0], absorbed.shape[1])
    tl.assume(start < end)
    for first in range(start, end, KEYS):
        source = latents + places_of(blocks, first, end - 1, KEYS, PAGE)[:, None] * (RANK + ROTARY)
        latent = widen_tile(tl.load(source + lane, lane < RANK, 0.0), absorbed.dtype)
        key = widen_tile(tl.load(source + RANK + rotary_lane, rotary_lane < ROTARY, 0.0), absorbed.dtype)
        scores = tl.dot(absorbed, latent.T, input_precision="ieee")
        scores = tl.dot(rotated, key.T, scores, "ieee")
        scores = tl.where(first + tl.arange(0, KEYS)[None, :] <= last[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        shares = tl.exp2(tl.fma(scores, scale, -new_top[:, None]))
        decay = tl.exp2(top - new_top)
        weight = tl.fma(weight, decay, tl.sum(shares, 1))
        total = tl.dot(shares.to(absorbed.dtype), latent, total * decay[:, None], "ieee")
        top = new_top
    return top, weight, total


@triton.jit(do_not_specialize=["rows"])
def _attend(
    queries: tl.tensor,
    latents: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    CHOSEN: tl.constexpr,
    PREFILL: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CHAINED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_BLOCK: tl.constexpr,
) -> None:
    """A program attends ROWS of an item's tokens times heads."""
    absorbed, rotary, row_stride, head_stride, angles = queries
    member = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    lane, rotary_lane = tl.arange(0, RANK_BLOCK)[None, :], tl.arange(0, ROTARY_BLOCK)[None, :]
    follow_previous(CHAINED)
    for item in range(tl.program_id(1), count_items(step, rows, CHOSEN, PREFILL), tl.num_programs(1)):
        first_row, length, position, blocks, start, end = find_item(step, item, CHOSEN, PREFILL)
        if (start < end) & (tl.program_id(0) * ROWS < length * HEADS):
            token, head = tl.minimum(member // HEADS, length - 1), member % HEADS
            at, positions = ((first_row + token) * HEADS + head) * RANK, position + token
            heads = rotary + ((first_row + token) * row_stride + head * head_stride)[:, None]
            query = (
                tl.load(absorbed + at[:, None] + lane, lane < RANK, 0.0),
                load_rotated(heads, rotary_lane, angles, positions[:, None], ROTARY, ROTARY, INTERLEAVED),
            )
            last = last_key(positions, CHOSEN)
            if PREFILL:
                top, weight, total = empty_softmax(ROWS, RANK_BLOCK)
                for first in range(0, end, _SEGMENT):
                    stop = tl.minimum(first + _SEGMENT, end)
                    part = _attend_segment(
                        query, last, first, stop, latents, blocks, scale, RANK, ROTARY, PAGE, KEYS
                    )
                    top, weight, total = merge_softmax(top, weight, total, part[0], part[1], part[2])
            else:
                top, weight, total = _attend_segment(
                    query, last, start, end, latents, blocks, scale, RANK, ROTARY, PAGE, KEYS
                )
            store_result(
                (top, weight, total),
                out + at,
                partials + (tl.cast(item, tl.int64) * HEADS + head) * (RANK + 4),
                PREFILL or last_key(position, CHOSEN) < _SEGMENT,
                *(member < length * HEADS, lane, RANK),
            )


def runs_of(layout: Layout) -> Iterator[tuple[int, slice]]:
    """For the references: a slot, and a few adjacent rows of it."""
    end = 0
    for slot, run in groupby(layout.slots.tolist()):
        start, end = end, end + len(list(run))
        if slot >= 0:
            for first in range(start, end, _REFERENCE_ROWS):
                yield slot, slice(first, min(first + _REFERENCE_ROWS, end))


def places_ref(cache: LatentCache, slot: int, length: int) -> torch.Tensor:
    """The rows of the cache that hold a sequence's first positions."""
    page, positions = cache.latents.shape[1], torch.arange(length, device=cache.block_table.device)
    return cache.block_table[slot, positions // page] * page + positions % page


def _latent_attention_ref(
    queries: Queries,
    cache: LatentCache,
    layout: Layout,
    rope: Rope,
    scale: float,
    chosen: torch.Tensor | None,
) -> torch.Tensor:
    out, wide = torch.zeros_like(queries.absorbed), torch.promote_types(queries.absorbed.dtype, torch.float32)
    whole = torch.cat([queries.absorbed, rotate_ref(queries.rotary, layout.positions, rope)], 2)
    for slot, rows in runs_of(layout):
        last = layout.positions[rows, None].long()
        if chosen is not None:
            last = last.clamp(max=chosen.shape[1] - 1)
        key = torch.arange(int(last.max()) + 1, device=last.device)
        places = (
            places_ref(cache, slot, len(key)) if chosen is None else chosen[rows].gather(1, key.minimum(last))
        )
        keys = cache.latents.flatten(0, 1).index_select(0, places.flatten()).view(*places.shape, -1).to(wide)
        scores = (whole[rows].to(wide) @ keys.mT).mul_(scale).masked_fill_((key > last)[:, None], -math.inf)
        out[rows] = scores.softmax(2) @ keys[..., : out.shape[2]]
    return out


@with_reference(_latent_attention_ref)
def latent_attention(
    queries: Queries,
    cache: LatentCache,
    layout: Layout,
    rope: Rope,
    scale: float,
    chosen: torch.Tensor | None,
) -> torch.Tensor:
    """Each head's mix of latents, [rows, heads, rank]. The step's own are already in `cache`.

    `chosen` is from `choose_keys`. Without it, a row attends to every position up to its own.
    """
    (rows, heads, rank), (_, page, width) = queries.absorbed.shape, cache.latents.shape
    out, gpu = torch.empty_like(queries.absorbed), gpu_of(queries.absorbed.device)
    if gpu.runs_gluon and out.itemsize == 2 and (rank, width - rank) == (hopper.RANK, hopper.ROTARY):
        kernel, height, options = hopper.hopper_attend, hopper.ROWS, {"num_warps": hopper.WARPS}
    else:
        tile = choose_tile(width, out.itemsize, cache.latents.itemsize, gpu)
        kernel, height, options = _attend, tile.rows, {"num_warps": tile.warps, "num_stages": tile.stages}
        options |= {"ROWS": tile.rows, "KEYS": tile.keys, "RANK": rank, "RANK_BLOCK": padded(rank)}
        options |= {"ROTARY": width - rank, "ROTARY_BLOCK": padded(width - rank)}
    table, count = (cache.block_table, 0) if chosen is None else (chosen, chosen.shape[1])

    def attend(items: torch.Tensor, members: int, programs: int, *, prefill: bool) -> None:
        kernel[triton.cdiv(members, height), min(programs, _MOST_PROGRAMS)](
            (*queries, *queries.rotary.stride()[:2], rope.angles),
            *(cache.latents, out, layout.partials),
            (layout.sizes, items, layout.slots, layout.positions, table, table.stride(0)),
            *(rows, scale * math.log2(math.e), heads, 1 if count else page, count, prefill, rope.interleaved),
            **options | gpu.chained,
        )

    # The number of spans is known only on the device, so programs take more than one if they must.
    attend(layout.spans, heads, 2 * min(rows, len(layout.arrivals)) + gpu.multiprocessors, prefill=False)
    merge_spans(out, layout, count)
    if layout.tiles is not None:
        members, tiles = (heads, rows) if count else (max(TILE_ROWS, heads), len(layout.tiles))
        attend(layout.tiles, members, tiles, prefill=True)
    return out
