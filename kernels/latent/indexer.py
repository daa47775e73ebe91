"""The indexer of sparse attention: it scores a row's earlier positions, and chooses the best.

A position's score is the sum over heads of weight * relu(query . key). Of positions that tie, the earlier
wins, and the choice is listed in order of position. One compiled kernel scores for decode and for prefill, so
a row's choice is the same in any batch.
"""

import math

import torch

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.gemm.fp8 import widen_tile
from tokenbus.kernels.latent.attention import places_of, places_ref, runs_of
from tokenbus.kernels.latent.rope import Rope, load_rotated, rotate_ref
from tokenbus.kernels.latent.work import padded
from tokenbus.kernels.layout import SEGMENT, LatentCache, Layout

PREFILL_SCORES = 2**25
"""Scratch for the rows that are being scored at once. With very long contexts, fewer programs work."""
_SEGMENT = tl.constexpr(SEGMENT)
_LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _as_ordered(scores: tl.tensor) -> tl.tensor:
    """Integers that compare as the scores do. Even NaN then has a rank."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _find_cutoff(scores: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The best COUNT scores are those above the cutoff, and the first `ties` that equal it.

    Each pass narrows a range to a quarter. `inside` scores reach the range, and `above` exceed it.
    """
    cutoff, step = tl.full([], _LOWEST, tl.int32), tl.full([], 2**30, tl.int32)
    inside, above = length, length * 0
    while (step > 0) & (inside != COUNT):
        counts = tl.zeros([4], tl.int32)
        edges = cutoff + step * tl.arange(0, 4)
        for first in range(0, length, BLOCK):
            at = first + tl.arange(0, BLOCK)
            values = tl.load(scores + at, at < length, _LOWEST, cache_modifier=".cg")
            counts += tl.sum((values[None, :] >= edges[:, None]).to(tl.int32), 1)
        counts = tl.where(tl.arange(0, 4) == 0, inside, counts)
        enough = counts >= COUNT
        cutoff, inside = tl.max(tl.where(enough, edges, cutoff)), tl.min(tl.where(enough, counts, inside))
        above, step = tl.max(tl.where(enough, above, counts)), step // 4
    return cutoff, COUNT - above


@triton.jit
def _list_best(
    chosen: tl.tensor,
    scores: tl.tensor,
    length: tl.tensor,
    blocks: tl.tensor,
    COUNT: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cutoff, ties = length * 0, length
    if length > COUNT:
        cutoff, ties = _find_cutoff(scores, length, COUNT, BLOCK)
    listed = 0
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        # A row that keeps every position has no scores: they all tie.
        values = tl.load(scores + at, at < tl.where(length > COUNT, length, 0), 0, cache_modifier=".cg")
        tied = (at < length) & (values == cutoff)
        kept = ((at < length) & (values > cutoff)) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties))
        places = tl.load(blocks + at // PAGE, kept) * PAGE + at % PAGE
        tl.store(chosen + listed + tl.cumsum(kept.to(tl.int32), 0) - 1, places, kept)
        listed += tl.sum(kept.to(tl.int32))
        ties -= tl.sum(tied.to(tl.int32))


@triton.jit(do_not_specialize=["rows", "room"])
def _choose_keys(
    queries: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    chosen: tl.tensor,
    keys: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tensor,
    spans: tl.tensor,
    arrivals: tl.tensor,
    angles: tl.tensor,
    span_scores: tl.tensor,
    row_scores: tl.tensor,
    rows: tl.tensor,
    room: tl.tensor,
    COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program scores a decode row's span, or a whole prefill row. The one to complete a row chooses."""
    follow_previous(CHAINED)
    decodes, span_count = tl.load(sizes), tl.load(sizes + 1)
    longest = 1
    for first in range(decodes, rows, BLOCK):
        at = first + tl.arange(0, BLOCK)
        longest = tl.maximum(longest, tl.max(tl.load(positions + at, at < rows, 0)) + 1)
    programs = tl.minimum(tl.num_programs(0), room // longest)
    items = tl.where(tl.program_id(0) < programs, span_count + rows - decodes, 0)

    for item in range(tl.program_id(0), items, programs):
        is_span = item < span_count
        row = tl.load(spans + 2 * item, is_span, item - span_count + decodes).to(tl.int64)
        segment = tl.load(spans + 2 * item + 1, is_span, 0)
        slot, position = tl.load(slots + row), tl.load(positions + row)
        blocks = block_table + slot * table_width
        scores, end = row_scores + tl.program_id(0) * longest, position + 1
        if is_span:
            scores, end = span_scores + (item - segment) * _SEGMENT, tl.minimum(end, (segment + 1) * _SEGMENT)

        if position >= COUNT:
            head, lane = tl.arange(0, HEAD_BLOCK), tl.arange(0, SIZE_BLOCK)[None, :]
            source = queries + (row * HEADS + tl.minimum(head, HEADS - 1))[:, None] * SIZE
            query = load_rotated(source, lane, angles, position, SIZE, ROTARY, INTERLEAVED)
            weight = tl.load(weights + row * weights_stride + head, head < HEADS, 0.0).to(tl.float32)
            for first in range(segment * _SEGMENT, end, KEYS):
                places = places_of(blocks, first, position, KEYS, PAGE)
                key = widen_tile(tl.load(keys + places[:, None] * SIZE + lane, lane < SIZE, 0.0), query.dtype)
                matches = tl.maximum(tl.dot(key, query.T, input_precision="ieee"), 0.0)
                at = first + tl.arange(0, KEYS)
                tl.store(scores + at, _as_ordered(tl.sum(matches * weight[None, :], 1)), at < end)

        tl.debug_barrier()
        complete = slot >= 0
        if is_span:
            complete = tl.atomic_add(arrivals + row, 1) == position // _SEGMENT
            tl.store(arrivals + row, 0, complete)
        if complete:
            _list_best(chosen + row * COUNT, scores, position + 1, blocks, COUNT, PAGE, BLOCK)
        tl.debug_barrier()


def _choose_keys_ref(
    queries: torch.Tensor, weights: torch.Tensor, cache: LatentCache, layout: Layout, rope: Rope, count: int
) -> torch.Tensor:
    chosen, wide = (
        layout.slots.new_zeros(len(queries), count),
        torch.promote_types(queries.dtype, torch.float32),
    )
    queries = rotate_ref(queries, layout.positions, rope)
    for slot, rows in runs_of(layout):
        positions = layout.positions[rows, None]
        places = places_ref(cache, slot, int(positions.max()) + 1)
        if len(places) > count:
            keys = cache.index_keys.flatten(0, 1).index_select(0, places).to(wide)
            scores = (weights[rows, None].to(wide) @ (queries[rows].to(wide) @ keys.T).relu_())[:, 0]
            scores.masked_fill_(torch.arange(len(places), device=places.device) > positions, -math.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
            places = places[best.sort().values]
        chosen[rows, : places.shape[-1]] = places
    return chosen


@with_reference(_choose_keys_ref)
def choose_keys(
    queries: torch.Tensor, weights: torch.Tensor, cache: LatentCache, layout: Layout, rope: Rope, count: int
) -> torch.Tensor:
    """int32 [rows, count]: each row's choice, as rows of the cache. After a short row's comes anything.

    `queries` is [rows, heads, size], not yet rotated, and `weights` is [rows, heads].
    """
    (rows, heads, size), page, table = queries.shape, cache.index_keys.shape[1], cache.block_table
    gpu, longest = gpu_of(queries.device), table.shape[1] * page
    programs = 2 * gpu.multiprocessors
    room = min(programs * longest, max(PREFILL_SCORES, longest))
    chosen = table.new_empty(rows, count)
    _choose_keys[(programs,)](
        queries,
        weights,
        weights.stride(0),
        chosen,
        cache.index_keys,
        table,
        table.stride(0),
        layout.slots,
        layout.positions,
        layout.sizes,
        layout.spans,
        layout.arrivals,
        rope.angles,
        table.new_empty(len(layout.spans), SEGMENT),
        table.new_empty(room),
        rows,
        room,
        COUNT=count,
        HEADS=heads,
        HEAD_BLOCK=padded(heads),
        SIZE=size,
        SIZE_BLOCK=padded(size),
        PAGE=page,
        KEYS=128 if queries.itemsize == 2 else 32,
        BLOCK=4096,
        num_warps=8,
        num_stages=3 if gpu.shared_memory > 200 * 1024 else 2,
        **rope.constants,
        **gpu.chained,
    )
    return chosen
