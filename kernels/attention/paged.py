"""Causal attention over the paged cache, with grouped queries and an optional sliding window.

A token gets the same bits from the decode kernel and from the prefill kernel, in any chunk:
`softmax` has the reasons. These are the portable kernels. Hopper has its own for the usual shapes.
"""

import math

import torch

from tokenbus.kernels.attention import paged_ref
from tokenbus.kernels.attention.hopper_decode import attend_spans, suits
from tokenbus.kernels.attention.hopper_prefill import attend_tiles
from tokenbus.kernels.attention.softmax import (
    attend_pages,
    describe_pages,
    empty_softmax,
    finish_softmax,
    first_visible,
    merge_softmax,
)
from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.layout import SEGMENT, TILE_ROWS, KVCache, Layout

_DECODE_STAGES, _PREFILL_STAGES = 3, 4


def _prefill_rows(head_size: int, dtype: torch.dtype) -> int:
    """More rows read each page less often, but must fit in shared memory: 99 KiB on the smallest GPUs."""
    return TILE_ROWS if head_size <= 128 and dtype.itemsize == 2 else TILE_ROWS // 2


def tokens_per_tile(group: int) -> int:
    """The most tokens in one of `Layout.tiles`, for `group` query heads a KV head."""
    return max(TILE_ROWS // group, 1)


@triton.jit
def _decode(
    qkv: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tensor,
    scale: tl.tensor,
    spans: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    SEGMENT: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program attends one span for one KV head. The last of a row's spans to finish merges them."""
    kv_head = tl.program_id(0)
    member, lane = tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    head, real = kv_head * GROUP + member, member < GROUP
    inside = real[:, None] & (lane < SIZE)
    for span in range(tl.program_id(1), tl.load(sizes + 1), tl.num_programs(1)):
        row, segment = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
        position = tl.load(positions + row)
        blocks = block_table + tl.load(slots + row) * table_width
        follow_previous(CHAINED)
        query = tl.load(qkv + (row * (GROUP + 2) * KV_HEADS + head[:, None]) * SIZE + lane, inside, 0.0)
        first_page = tl.maximum(segment * SEGMENT, first_visible(position, WINDOW)) // PAGE
        end_page = tl.minimum(segment * SEGMENT + SEGMENT - 1, position) // PAGE + 1
        top, weight, total = empty_softmax(ROWS, BLOCK)
        top, weight, total = attend_pages(
            top, weight, total, query, position + member * 0, keys, values, blocks, kv_head,
            first_page, end_page, scale, KV_HEADS, PAGE, WINDOW, True, position,
        )  # fmt: skip

        target = out + (row * GROUP * KV_HEADS + head[:, None]) * SIZE + lane
        segments = position // SEGMENT + 1
        if segments == 1:
            tl.store(target, finish_softmax(weight, total), inside)
        else:
            stride: tl.constexpr = GROUP * KV_HEADS * (SIZE + 4)
            part = partials + tl.cast(span, tl.int64) * stride + head * (SIZE + 4)
            tl.store(part[:, None] + lane, total, inside)
            tl.store(part + SIZE, top, real)
            tl.store(part + SIZE + 1, weight, real)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + row * KV_HEADS + kv_head, 1) == segments - 1:
                tl.store(arrivals + row * KV_HEADS + kv_head, 0)
                all_top, all_weight, all_total = empty_softmax(ROWS, BLOCK)
                for other in range(segments):
                    at = part + (other - segment) * stride
                    all_top, all_weight, all_total = merge_softmax(
                        all_top,
                        all_weight,
                        all_total,
                        tl.load(at + SIZE, real, 0.0, cache_modifier=".cg"),
                        tl.load(at + SIZE + 1, real, 1.0, cache_modifier=".cg"),
                        tl.load(at[:, None] + lane, inside, 0.0, cache_modifier=".cg"),
                    )
                tl.store(target, finish_softmax(all_weight, all_total), inside)
    follow_previous(CHAINED)  # with no span at all, this kernel must still end after the previous one


@triton.jit
def _prefill(
    qkv: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tensor,
    scale: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    SEGMENT: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program attends ROWS of one tile for one KV head."""
    follow_previous(CHAINED)
    kv_head, tile = tl.program_id(0), tl.program_id(1)
    first_row, length = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    if (tile < tl.load(sizes + 2)) & (tl.program_id(2) * ROWS < length * GROUP):
        first = tl.load(positions + first_row)
        blocks = block_table + tl.load(slots + first_row) * table_width
        member, lane = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
        token = tl.minimum(member // GROUP, length - 1)
        row, head = (first_row + token).to(tl.int64)[:, None], (kv_head * GROUP + member % GROUP)[:, None]
        query = tl.load(qkv + (row * (GROUP + 2) * KV_HEADS + head) * SIZE + lane, lane < SIZE, 0.0)

        oldest, newest = first_visible(first, WINDOW), first + length - 1
        all_top, all_weight, all_total = empty_softmax(ROWS, BLOCK)
        for segment in range(oldest // SEGMENT, newest // SEGMENT + 1):
            first_page = tl.maximum(segment * SEGMENT, oldest) // PAGE
            end_page = tl.minimum(segment * SEGMENT + SEGMENT - 1, newest) // PAGE + 1
            top, weight, total = empty_softmax(ROWS, BLOCK)
            if not WINDOW:
                diagonal = tl.maximum(tl.minimum(first // PAGE, end_page), first_page)
                top, weight, total = attend_pages(
                    top, weight, total, query, first + token, keys, values, blocks, kv_head,
                    first_page, diagonal, scale, KV_HEADS, PAGE, WINDOW, False,
                )  # fmt: skip
                first_page = diagonal
            top, weight, total = attend_pages(
                top, weight, total, query, first + token, keys, values, blocks, kv_head,
                first_page, end_page, scale, KV_HEADS, PAGE, WINDOW, True,
            )  # fmt: skip
            all_top, all_weight, all_total = merge_softmax(all_top, all_weight, all_total, top, weight, total)
        inside = (member < length * GROUP)[:, None] & (lane < SIZE)
        target = out + (row * GROUP * KV_HEADS + head) * SIZE + lane
        tl.store(target, finish_softmax(all_weight, all_total), inside)


@with_reference(paged_ref.attention)
def attention(qkv: torch.Tensor, cache: KVCache, layout: Layout, window: int) -> torch.Tensor:
    """The step's own keys are already in `cache`. A `window` of 0 is no window."""
    gpu = gpu_of(qkv.device)
    _, kv_heads, page, size = cache.keys.shape
    group, block = qkv.shape[1] // (kv_heads * size) - 2, triton.next_power_of_2(size)
    out = qkv.new_empty(len(qkv), group * kv_heads * size)
    scale, table = math.log2(math.e) / math.sqrt(size), cache.block_table
    widens = cache.keys.dtype != qkv.dtype
    on_hopper = gpu.runs_gluon and qkv.itemsize == 2 and not window and suits(cache, group)

    def common(*, trimmed: bool) -> tuple[object, ...]:
        pages = (describe_pages(part, trimmed=trimmed) for part in (cache.keys, cache.values))
        return qkv, out, *pages, table, table.stride(0), layout.slots, layout.positions, layout.sizes, scale

    def options(least_rows: int, most_stages: int) -> dict[str, int]:
        rows = max(least_rows, triton.next_power_of_2(group))
        rows = 64 if rows == 32 else rows  # Triton would give each of two warps half of every row.
        others = (rows + 2 * page * widens) * block * qkv.itemsize
        stages = gpu.stages(most_stages, 2 * page * block * cache.keys.itemsize, others)
        sizes = {"GROUP": group, "KV_HEADS": kv_heads, "SIZE": size, "BLOCK": block, "PAGE": page}
        launch = {"num_warps": rows // 16, "num_stages": stages, **gpu.chained}
        return {"ROWS": rows, "SEGMENT": SEGMENT, "WINDOW": window, **sizes, **launch}

    if on_hopper:
        attend_spans(qkv, out, cache, layout, scale)
    else:
        # The number of spans is known only on the device, so programs take more than one if they must.
        programs = 2 * min(len(qkv), len(layout.arrivals)) + triton.cdiv(2 * gpu.multiprocessors, kv_heads)
        # Fewer rows take another instruction, for which Triton may order an FP8 page's lanes differently.
        launch = options(64 if widens else 16, _DECODE_STAGES)
        _decode[(kv_heads, programs)](
            *common(trimmed=True), layout.spans, layout.partials, layout.arrivals, **launch
        )
    if layout.tiles is None:
        return out
    if on_hopper and not widens:
        attend_tiles(qkv, out, cache, layout, scale)
    else:
        launch = options(_prefill_rows(size, qkv.dtype), _PREFILL_STAGES)
        grid = kv_heads, len(layout.tiles), triton.cdiv(TILE_ROWS, launch["ROWS"])
        _prefill[grid](*common(trimmed=False), layout.tiles, **launch)
    return out
