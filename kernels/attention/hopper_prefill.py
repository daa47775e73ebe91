"""Prefill attention for Hopper. A program takes tile after tile, with a group of warps for each half."""

import torch

from tokenbus.kernels.attention.hopper_softmax import attend_segment, empty_softmax, rows_of
from tokenbus.kernels.attention.softmax import finish_softmax, merge_softmax
from tokenbus.kernels.backend import follow_previous, gl, gluon, gpu_of, hopper
from tokenbus.kernels.layout import SEGMENT, TILE_ROWS, KVCache, Layout
from tokenbus.kernels.pipeline import (
    buffers_for,
    claim,
    copy_tile,
    describe_tiles,
    indices,
    new_ring,
    product_layout,
    row_layout,
)

_SEGMENT = gl.constexpr(SEGMENT)


@gluon.jit
def _pair(index: gl.tensor) -> gl.tensor:
    """This program's `index`-th pair of a tile and a KV head.

    Tiles come longest first. Programs take them in order and then in reverse, so that all end together.
    """
    program, programs = gl.program_id(0), gl.num_programs(0)
    return index * programs + gl.where(index % 2 == 0, program, programs - 1 - program)


@gluon.jit
def _own_pairs(step: gl.tensor, KV_HEADS: gl.constexpr) -> gl.tensor:
    sizes, _, _ = step
    count = gl.load(sizes + 2) * KV_HEADS
    rounds = count // gl.num_programs(0)
    return rounds + (_pair(rounds) < count).to(gl.int32)


@gluon.jit
def _tile(step: gl.tensor, index: gl.tensor, KV_HEADS: gl.constexpr) -> gl.tensor:
    """Its KV head, first row, length and first position."""
    _, tiles, positions = step
    pair = _pair(index)
    first_row, length = gl.load(tiles + pair // KV_HEADS * 2), gl.load(tiles + pair // KV_HEADS * 2 + 1)
    return pair % KV_HEADS, first_row, length, gl.load(positions + first_row)


@gluon.jit
def _copy_pages(
    ring: gl.tensor,
    pages: gl.tensor,
    step: gl.tensor,
    cache: gl.tensor,
    block_table: gl.tensor,
    table_width: gl.tensor,
    slots: gl.tensor,
    KV_HEADS: gl.constexpr,
) -> None:
    PAGE: gl.constexpr = pages.shape[1]
    turn = 0
    for index in range(_own_pairs(step, KV_HEADS)):
        kv_head, first_row, length, first = _tile(step, index, KV_HEADS)
        blocks, last = block_table + gl.load(slots + first_row) * table_width, (first + length - 1) // PAGE
        block = gl.load(blocks)
        for page in range(last + 1):
            at = (block * KV_HEADS + kv_head) * PAGE
            block = gl.load(blocks + gl.minimum(page + 1, last))
            for part in gl.static_range(2):
                stage = claim(ring, turn + part, cache[part].block_type.nbytes)
                copy_tile(ring, stage, cache[part], (at, 0), pages.index(stage))
            turn += 2


@gluon.jit
def _attend_tiles(
    ring: gl.tensor,
    pages: gl.tensor,
    step: gl.tensor,
    buffers: gl.tensor,
    scale: gl.tensor,
    HALF: gl.constexpr,
    GROUP: gl.constexpr,
    KV_HEADS: gl.constexpr,
) -> None:
    PAGE: gl.constexpr = pages.shape[1]
    SIZE: gl.constexpr = pages.shape[2]
    qkv, out, scratch = buffers
    staged = gl.allocate_shared_memory(pages.dtype, [64, SIZE], pages.layout)  # queries, and then results
    # With heads of 256, registers have no room for the segments' merged values.
    row, column = indices(64, SIZE, product_layout(SIZE))
    merged = scratch + (gl.program_id(0) * 2 + HALF) * 64 * SIZE + (row * SIZE + column)
    member, lane = indices(64, SIZE, row_layout(SIZE))
    member += HALF * 64
    turn = 0
    for index in range(_own_pairs(step, KV_HEADS)):
        kv_head, first_row, length, first = _tile(step, index, KV_HEADS)
        corner = qkv + (first_row.to(gl.int64) * (GROUP + 2) * KV_HEADS + kv_head * GROUP) * SIZE
        at = (member // GROUP * (GROUP + 2) * KV_HEADS + member % GROUP) * SIZE + lane
        staged.store(gl.load(corner + at, member < length * GROUP, 0.0))
        hopper.fence_async_shared()
        positions = first + (HALF * 64 + gl.arange(0, 64, rows_of(PAGE))) // GROUP

        visible, end = (first + 1) // PAGE, (first + length - 1) // PAGE + 1
        all_top, all_weight, all_total = empty_softmax(SIZE, SIZE)
        gl.assume(end > 0)
        for page in range(0, end, _SEGMENT // PAGE):
            reach, count = positions - page * PAGE, gl.minimum(end - page, _SEGMENT // PAGE)
            top, weight, total = attend_segment(
                ring, pages, turn + 2 * page, staged, 64, reach, visible - page, count, scale
            )
            if SIZE > 128:
                all_total = gl.load(merged, page > 0, 0.0)
            all_top, all_weight, all_total = merge_softmax(all_top, all_weight, all_total, top, weight, total)
            if SIZE > 128:
                gl.store(merged, all_total, page + count < end)
        turn += 2 * end

        staged.store(finish_softmax(all_weight, all_total).to(pages.dtype))
        corner = out + (first_row.to(gl.int64) * KV_HEADS + kv_head) * GROUP * SIZE
        at = (member // GROUP * GROUP * KV_HEADS + member % GROUP) * SIZE + lane
        gl.store(corner + at, staged.load(row_layout(SIZE)), member < length * GROUP)


@gluon.jit
def _hopper_prefill(
    buffers: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    block_table: gl.tensor,
    table_width: gl.tensor,
    slots: gl.tensor,
    step: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    KV_HEADS: gl.constexpr,
    STAGES: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    ring, pages = new_ring(STAGES, 2), buffers_for(keys, STAGES)
    follow_previous(CHAINED)
    gl.warp_specialize(
        [
            (_attend_tiles, (ring, pages, step, buffers, scale, 0, GROUP, KV_HEADS)),
            (_attend_tiles, (ring, pages, step, buffers, scale, 1, GROUP, KV_HEADS)),
            (_copy_pages, (ring, pages, step, (keys, values), block_table, table_width, slots, KV_HEADS)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def attend_tiles(qkv: torch.Tensor, out: torch.Tensor, cache: KVCache, layout: Layout, scale: float) -> None:
    gpu, (_, kv_heads, page, size) = gpu_of(qkv.device), cache.keys.shape
    scratch = qkv.new_empty(gpu.multiprocessors, TILE_ROWS, size, dtype=torch.float32)
    _hopper_prefill[(gpu.multiprocessors,)](
        (qkv, out, scratch),
        *(describe_tiles(part.view(-1, size), page, size) for part in (cache.keys, cache.values)),
        cache.block_table,
        cache.block_table.stride(0),
        layout.slots,
        (layout.sizes, layout.tiles, layout.positions),
        scale,
        GROUP=out.shape[1] // (kv_heads * size),
        KV_HEADS=kv_heads,
        STAGES=gpu.stages(12, page * size * qkv.itemsize, TILE_ROWS * size * qkv.itemsize),
        **gpu.chained,
    )
