"""Causal attention over the paged cache, with grouped queries, and perhaps a sliding window or sinks.

A token gets the same bits from the decode kernel and from the prefill kernel, in any chunk:
`softmax` has the reasons. These are the portable kernels. Hopper has its own for the usual shapes.
"""

import math

import torch

from tokenbus.kernels.attention import paged_ref
from tokenbus.kernels.attention.hopper_decode import attend_spans, suits
from tokenbus.kernels.attention.hopper_prefill import attend_tiles
from tokenbus.kernels.attention.softmax import (
    WIDEST,
    add_sinks,
    attend_pages,
    describe_pages,
    empty_softmax,
    finish_softmax,
    first_visible,
    merge_softmax,
)
from tokenbus.kernels.backend import Gpu, follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.layout import SEGMENT, TILE_ROWS, KVCache, Layout

_DECODE_STAGES, _PREFILL_STAGES = 3, 4


def _step(page: int, head_size: int, window: int, gpu: Gpu) -> int:
    """How many positions are attended at a time. Changing it changes results' bits."""
    if gpu.shared_memory < 128 * 1024 and (head_size > WIDEST or (head_size > 128 and window)):
        return 16
    return min(page, 32) if head_size > WIDEST else page


def _decode_rows(head_size: int, widens: bool) -> int:
    """With 16, one warp holds the queries in its registers, which a head beyond WIDEST would overflow.

    It also takes another instruction than prefill does, for which Triton may order an FP8 page's lanes
    differently.
    """
    return 64 if widens or head_size > WIDEST else 16


def _prefill_rows(head_size: int, dtype: torch.dtype) -> int:
    """More rows read each page less often, but must fit in shared memory: 99 KiB on the smallest GPUs."""
    return TILE_ROWS if head_size <= 128 and dtype.itemsize == 2 else TILE_ROWS // 2


def tokens_per_tile(group: int) -> int:
    """The most tokens in one of `Layout.tiles`, if no layer has fewer than `group` query heads a KV head."""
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
    sinks: tl.tensor,
    spans: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,
    SEGMENT: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program attends one span for LANES of one KV head. The last of a row's to finish merges them all."""
    PARTS: tl.constexpr = BLOCK // LANES
    kv_head, first_lane = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * LANES
    member, lane = tl.arange(0, ROWS), first_lane + tl.arange(0, LANES)[None, :]
    head, real, across = kv_head * GROUP + member, member < GROUP, tl.arange(0, BLOCK)[None, :]
    inside, sink = real[:, None] & (lane < SIZE), kv_head * GROUP + member % GROUP
    for span in range(tl.program_id(1), tl.load(sizes + 1), tl.num_programs(1)):
        row, segment = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
        position = tl.load(positions + row)
        blocks = block_table + tl.load(slots + row) * table_width
        oldest = first_visible(position, WINDOW)
        first_segment, end_segment = oldest // SEGMENT, position // SEGMENT + 1
        if not WINDOW or segment >= first_segment:
            follow_previous(CHAINED)
            source = qkv + (row * (GROUP + 2) * KV_HEADS + head[:, None]) * SIZE + across
            query = tl.load(source, real[:, None] & (across < SIZE), 0.0)
            first_step = tl.maximum(segment * SEGMENT, oldest) // STEP
            end_step = tl.minimum(segment * SEGMENT + SEGMENT - 1, position) // STEP + 1
            top, weight, total = empty_softmax(ROWS, LANES)
            top, weight, total = attend_pages(
                top, weight, total, query, position + member * 0, keys, values, blocks, kv_head, first_lane,
                first_step, end_step, scale, KV_HEADS, PAGE, STEP, WINDOW, True, position,
            )  # fmt: skip

            target = out + (row * GROUP * KV_HEADS + head[:, None]) * SIZE + lane
            if end_segment - first_segment == 1:
                tl.store(target, finish_softmax(add_sinks(top, weight, sinks, sink), total), inside)
            else:
                stride: tl.constexpr = GROUP * KV_HEADS * (SIZE + 4)
                part = partials + tl.cast(span, tl.int64) * stride + head * (SIZE + 4)
                own = SIZE + tl.program_id(0) % PARTS * 2  # where its maximum and weight go
                tl.store(part[:, None] + lane, total, inside)
                tl.store(part + own, top, real)
                tl.store(part + own + 1, weight, real)
                tl.debug_barrier()
                arrived = arrivals + row * KV_HEADS * PARTS + tl.program_id(0)
                if tl.atomic_add(arrived, 1) == end_segment - first_segment - 1:
                    tl.store(arrived, 0)
                    all_top, all_weight, all_total = empty_softmax(ROWS, LANES)
                    for other in range(first_segment, end_segment):
                        at = part + (other - segment) * stride
                        all_top, all_weight, all_total = merge_softmax(
                            all_top,
                            all_weight,
                            all_total,
                            tl.load(at + own, real, 0.0, cache_modifier=".cg"),
                            tl.load(at + own + 1, real, 1.0, cache_modifier=".cg"),
                            tl.load(at[:, None] + lane, inside, 0.0, cache_modifier=".cg"),
                        )
                    all_weight = add_sinks(all_top, all_weight, sinks, sink)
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
    sinks: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,
    SEGMENT: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program attends ROWS of one tile for LANES of one KV head."""
    follow_previous(CHAINED)
    PARTS: tl.constexpr = BLOCK // LANES
    kv_head, first_lane, tile = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * LANES, tl.program_id(1)
    first_row, length = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    if (tile < tl.load(sizes + 2)) & (tl.program_id(2) * ROWS < length * GROUP):
        first = tl.load(positions + first_row)
        blocks = block_table + tl.load(slots + first_row) * table_width
        member, across = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
        token, head = tl.minimum(member // GROUP, length - 1), kv_head * GROUP + member % GROUP
        row = (first_row + token).to(tl.int64)[:, None]
        source = qkv + (row * (GROUP + 2) * KV_HEADS + head[:, None]) * SIZE + across
        query = tl.load(source, across < SIZE, 0.0)

        oldest, newest = first_visible(first, WINDOW), first + length - 1
        all_top, all_weight, all_total = empty_softmax(ROWS, LANES)
        for segment in range(oldest // SEGMENT, newest // SEGMENT + 1):
            first_step = tl.maximum(segment * SEGMENT, oldest) // STEP
            end_step = tl.minimum(segment * SEGMENT + SEGMENT - 1, newest) // STEP + 1
            top, weight, total = empty_softmax(ROWS, LANES)
            if not WINDOW:
                diagonal = tl.maximum(tl.minimum(first // STEP, end_step), first_step)
                top, weight, total = attend_pages(
                    top, weight, total, query, first + token, keys, values, blocks, kv_head, first_lane,
                    first_step, diagonal, scale, KV_HEADS, PAGE, STEP, WINDOW, False,
                )  # fmt: skip
                first_step = diagonal
            top, weight, total = attend_pages(
                top, weight, total, query, first + token, keys, values, blocks, kv_head, first_lane,
                first_step, end_step, scale, KV_HEADS, PAGE, STEP, WINDOW, True,
            )  # fmt: skip
            all_top, all_weight, all_total = merge_softmax(all_top, all_weight, all_total, top, weight, total)
        lane = first_lane + tl.arange(0, LANES)[None, :]
        inside = (member < length * GROUP)[:, None] & (lane < SIZE)
        target = out + (row * GROUP * KV_HEADS + head[:, None]) * SIZE + lane
        tl.store(target, finish_softmax(add_sinks(all_top, all_weight, sinks, head), all_total), inside)


@with_reference(paged_ref.attention)
def attention(
    qkv: torch.Tensor, cache: KVCache, layout: Layout, window: int, sinks: torch.Tensor | None = None
) -> torch.Tensor:
    """The step's own keys are already in `cache`. A `window` of 0 is no window.

    `sinks` has a score for each head, which takes its share of the softmax and adds nothing to the result.
    """
    gpu = gpu_of(qkv.device)
    _, kv_heads, page, size = cache.keys.shape
    group, block = qkv.shape[1] // (kv_heads * size) - 2, triton.next_power_of_2(size)
    out = qkv.new_empty(len(qkv), group * kv_heads * size)
    scale, table = math.log2(math.e) / math.sqrt(size), cache.block_table
    widens = cache.keys.dtype != qkv.dtype
    on_hopper = gpu.runs_gluon and qkv.itemsize == 2 and not window and sinks is None and suits(cache, group)
    step, lanes = _step(page, size, window, gpu), min(block, WIDEST)
    parts = kv_heads * block // lanes

    def common(*, trimmed: bool) -> tuple[object, ...]:
        keys = describe_pages(cache.keys, step, block, trimmed=trimmed)
        values = describe_pages(cache.values, step, lanes, trimmed=trimmed)
        rows = layout.slots, layout.positions, layout.sizes
        return qkv, out, keys, values, table, table.stride(0), *rows, scale, sinks

    def options(least_rows: int, most_stages: int) -> dict[str, int]:
        rows = max(least_rows, triton.next_power_of_2(group))
        rows = 64 if rows == 32 else rows  # Triton would give each of two warps half of every row.
        tile = step * (block + lanes)
        others = (rows * block + tile * widens) * qkv.itemsize
        stages = gpu.stages(most_stages, tile * cache.keys.itemsize, others)
        sizes = {"GROUP": group, "KV_HEADS": kv_heads, "SIZE": size, "BLOCK": block, "LANES": lanes}
        launch = {"num_warps": rows // 16, "num_stages": stages, **gpu.chained}
        return {
            "ROWS": rows,
            "SEGMENT": SEGMENT,
            "WINDOW": window,
            "PAGE": page,
            "STEP": step,
            **sizes,
            **launch,
        }

    if on_hopper:
        attend_spans(qkv, out, cache, layout, scale)
    else:
        # The number of spans is known only on the device, so programs take more than one if they must.
        programs = 2 * min(len(qkv), len(layout.arrivals)) + triton.cdiv(2 * gpu.multiprocessors, parts)
        launch = options(_decode_rows(size, widens), _DECODE_STAGES)
        _decode[(parts, programs)](
            *common(trimmed=True), layout.spans, layout.partials, layout.arrivals, **launch
        )
    if layout.tiles is None:
        return out
    tile_rows = group * layout.tile_tokens
    if on_hopper and not widens and tile_rows <= TILE_ROWS:
        attend_tiles(qkv, out, cache, layout, scale)
    else:
        launch = options(_prefill_rows(size, qkv.dtype), _PREFILL_STAGES)
        grid = parts, len(layout.tiles), triton.cdiv(tile_rows, launch["ROWS"])
        _prefill[grid](*common(trimmed=False), layout.tiles, **launch)
    return out
