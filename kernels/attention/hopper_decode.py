"""Decode attention for Hopper. A program attends one team's spans for one KV head.

Its 64 rows are the team's members times their query heads. The last of a row's spans to finish merges them.
"""

from typing import Any

import torch

from tokenbus.kernels.attention.hopper_softmax import attend_segment, rows_of
from tokenbus.kernels.attention.softmax import finish_softmax, merge_softmax
from tokenbus.kernels.attention.teams import form_teams
from tokenbus.kernels.backend import GluonDescriptor, follow_previous, gl, gluon, gpu_of, hopper, triton
from tokenbus.kernels.gemm.fp8 import widen_tile
from tokenbus.kernels.layout import SEGMENT, KVCache, Layout
from tokenbus.kernels.pipeline import (
    barrier,
    claim,
    copy_tile,
    indices,
    new_ring,
    product_layout,
    publish,
    receive,
    release,
    row_layout,
    wait_until_free,
)

_SEGMENT = gl.constexpr(SEGMENT)
_MERGED_ROWS, _MERGED_SPANS = gl.constexpr(8), gl.constexpr(8)
"""How many a merge reads at once. Each read waits behind all the pages that are on their way."""
# By head size and bytes a value. Where registers are limited, two programs share a multiprocessor.
_BUDGETS = {
    (64, 2): {"STAGES": 10, "CODE_STAGES": 0, "maxnreg": 128},
    (128, 2): {"STAGES": 6, "CODE_STAGES": 0, "maxnreg": 128},
    (256, 2): {"STAGES": 6, "CODE_STAGES": 0},
    (128, 1): {"STAGES": 6, "CODE_STAGES": 12},
    (256, 1): {"STAGES": 4, "CODE_STAGES": 4},
}


@gluon.jit
def _team(teams: gl.tensor, index: gl.tensor, PAGE: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    """Its entry, its segment, how far its last position lies beyond the segment's first, and its pages."""
    _, first, table = teams
    team = table + (first + index) * 3 * (2 + 64 // GROUP)
    segment = gl.load(team)
    reach = gl.load(team + 4) - segment * _SEGMENT
    return team, segment, reach, gl.minimum(reach, _SEGMENT - 1) // PAGE + 1


@gluon.jit
def _copy_pages(
    ring: gl.tensor,
    pages: gl.tensor,
    teams: gl.tensor,
    cache: gl.tensor,
    block_table: gl.tensor,
    table_width: gl.tensor,
    GROUP: gl.constexpr,
    KV_HEADS: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """What lies beyond the position is not read, as in `softmax._load_page`."""
    PAGE: gl.constexpr = pages.shape[1]
    turn = 0
    for index in range(gl.program_id(1), teams[0], gl.num_programs(1)):
        team, segment, reach, count = _team(teams, index, PAGE, GROUP)
        blocks = block_table + gl.load(team + 2) * table_width + segment * (_SEGMENT // PAGE)
        block = gl.load(blocks)
        follow_previous(CHAINED)
        for page in range(count):
            at = (block * KV_HEADS + gl.program_id(0)) * PAGE
            block = gl.load(blocks + gl.minimum(page + 1, count - 1))
            shift = gl.minimum(gl.maximum(page * PAGE + PAGE - 1 - reach, 0), at)
            for part in gl.static_range(2):
                stage = claim(ring, turn + part, cache[part].block_type.nbytes)
                buffer = pages.index(stage).reshape(cache[part].block_shape)
                copy_tile(ring, stage, cache[part], (at - shift, shift, 0), buffer)
            turn += 2


@gluon.jit
def _widen_pages(
    ring: gl.tensor,
    pages: gl.tensor,
    code_ring: gl.tensor,
    codes: gl.tensor,
    teams: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """With an FP8 cache, a group of its own moves each page from the ring of codes to the usual one."""
    PAGE: gl.constexpr = pages.shape[1]
    turn = 0
    for index in range(gl.program_id(1), teams[0], gl.num_programs(1)):
        for _ in range(2 * _team(teams, index, PAGE, GROUP)[3]):
            source = receive(code_ring, turn)
            page = codes.index(source).load(row_layout(pages.shape[2]))
            target = wait_until_free(ring, turn)
            pages.index(target).store(widen_tile(page, pages.dtype))
            publish(ring, target)
            release(code_ring, source)
            turn += 1


@gluon.jit
def _merge(
    team: gl.tensor,
    segment: gl.tensor,
    first: gl.tensor,
    complete: gl.tensor,
    buffers: gl.tensor,
    GROUP: gl.constexpr,
    HEADS: gl.constexpr,
    SIZE: gl.constexpr,
) -> None:
    """Write the results of the team's rows from `first` on, for those whose bit is set in `complete`."""
    STRIDE: gl.constexpr = HEADS * (SIZE + 4)
    layout: gl.constexpr = row_layout(SIZE)
    _, out, partials, _ = buffers
    place = first + gl.arange(0, _MERGED_ROWS, gl.SliceLayout(1, layout))
    lane, wanted = gl.arange(0, SIZE, gl.SliceLayout(0, layout))[None, :], (complete >> place) & 1 != 0
    entry, head = team + 6 + place // GROUP * 3, gl.program_id(0) * GROUP + place % GROUP
    part = partials + (gl.load(entry + 1, wanted, 0) - segment).to(gl.int64) * STRIDE + head * (SIZE + 4)
    segments = gl.where(wanted, gl.load(entry + 2, wanted, 0) // _SEGMENT + 1, 0)
    target = out + (gl.load(entry, wanted, 0) * HEADS + head)[:, None] * SIZE + lane

    weight = gl.zeros([_MERGED_ROWS], gl.float32, gl.SliceLayout(1, layout))
    top, total = weight - 1e30, gl.zeros([_MERGED_ROWS, SIZE], gl.float32, layout)
    for start in range(0, gl.max(segments, 0), _MERGED_SPANS):
        spans: gl.tensor = ()
        for i in gl.static_range(_MERGED_SPANS):
            at, left = part + (start + i) * STRIDE, start + i < segments
            own_top = gl.load(at + SIZE, left, -1e30, cache_modifier=".cg")
            own_weight = gl.load(at + SIZE + 1, left, 0.0, cache_modifier=".cg")
            own_total = gl.load(at[:, None] + lane, left[:, None], 0.0, cache_modifier=".cg")
            spans += ((own_top, own_weight, own_total),)
        for i in gl.static_range(_MERGED_SPANS):
            top, weight, total = merge_softmax(top, weight, total, spans[i][0], spans[i][1], spans[i][2])
    gl.store(target, finish_softmax(weight, total), wanted[:, None])


@gluon.jit
def _attend_teams(
    ring: gl.tensor,
    pages: gl.tensor,
    teams: gl.tensor,
    buffers: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    KV_HEADS: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    PAGE: gl.constexpr = pages.shape[1]
    SIZE: gl.constexpr = pages.shape[2]
    HEADS: gl.constexpr = GROUP * KV_HEADS
    STRIDE: gl.constexpr = HEADS * (SIZE + 4)
    qkv, out, partials, arrivals = buffers
    query = gl.allocate_shared_memory(pages.dtype, [64, SIZE], pages.layout)
    first_head, turn = gl.program_id(0) * GROUP, 0
    for index in range(gl.program_id(1), teams[0], gl.num_programs(1)):
        team, segment, reach, count = _team(teams, index, PAGE, GROUP)
        filled = gl.load(team + 1) * GROUP
        member, column = indices(64, SIZE, row_layout(SIZE))
        heads = gl.load(team + 6 + member // GROUP * 3, member < filled, 0) * (HEADS + 2 * KV_HEADS)
        line = gl.arange(0, 64, rows_of(PAGE))
        reaches = gl.load(team + 8 + line // GROUP * 3, line < filled, 0) - segment * _SEGMENT
        visible = (gl.load(team + 3) - segment * _SEGMENT) // PAGE
        follow_previous(CHAINED)
        query.store(
            gl.load(qkv + (heads + first_head + member % GROUP) * SIZE + column, member < filled, 0.0)
        )
        hopper.fence_async_shared()
        top, weight, total = attend_segment(ring, pages, turn, query, filled, reaches, visible, count, scale)
        turn += 2 * count

        place = gl.arange(0, 64, rows_of(SIZE))
        lane = gl.arange(0, SIZE, gl.SliceLayout(0, product_layout(SIZE)))[None, :]
        real, entry, head = place < filled, team + 6 + place // GROUP * 3, first_head + place % GROUP
        row = gl.load(entry, real, 0)
        if segment * _SEGMENT + reach < _SEGMENT:
            target = out + (row * HEADS + head)[:, None] * SIZE + lane
            gl.store(target, finish_softmax(weight, total), real[:, None])
        else:
            segments = gl.load(entry + 2, real, 0) // _SEGMENT + 1
            part = partials + gl.load(entry + 1, real, 0).to(gl.int64) * STRIDE + head * (SIZE + 4)
            gl.store(part[:, None] + lane, total, real[:, None])
            gl.store(part + SIZE, top, real)
            gl.store(part + SIZE + 1, weight, real)
            barrier()
            arrived = arrivals + row * HEADS + head
            last = real & (gl.atomic_add(arrived, real.to(gl.int32), real) == segments - 1)
            gl.store(arrived, 0, last)
            complete = gl.sum(last.to(gl.int64) << place, 0)
            for first in range(0, filled, _MERGED_ROWS):
                if (complete >> first) & (2**_MERGED_ROWS - 1) != 0:
                    _merge(team, segment, first, complete, buffers, GROUP, HEADS, SIZE)


@gluon.jit
def _buffers(pages: gl.tensor, dtype: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    shape: gl.constexpr = [COUNT, pages.block_shape[1], pages.block_shape[2]]
    return gl.allocate_shared_memory(dtype, shape, gl.NVMMASharedLayout(128, dtype.primitive_bitwidth))


@gluon.jit
def _hopper_decode(
    buffers: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    block_table: gl.tensor,
    table_width: gl.tensor,
    team_bounds: gl.tensor,
    team_table: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    KV_HEADS: gl.constexpr,
    STAGES: gl.constexpr,
    CODE_STAGES: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    first = gl.load(team_bounds)
    count = gl.load(team_bounds + 1) - first
    if gl.program_id(1) >= count:
        if gl.program_id(1) == 0:  # With no team at all, this kernel must still end after the previous one.
            follow_previous(CHAINED)
        return
    teams, cache = (count, first, team_table), (keys, values)
    ring, pages = new_ring(STAGES, 1), _buffers(keys, buffers[0].dtype.element_ty, STAGES)
    if CODE_STAGES == 0:
        gl.warp_specialize(
            [
                (_attend_teams, (ring, pages, teams, buffers, scale, GROUP, KV_HEADS, CHAINED)),
                (
                    _copy_pages,
                    (ring, pages, teams, cache, block_table, table_width, GROUP, KV_HEADS, CHAINED),
                ),
            ],
            worker_num_warps=[1],
            worker_num_regs=[24],
        )
    else:
        code_ring, codes = new_ring(CODE_STAGES, 1), _buffers(keys, keys.dtype, CODE_STAGES)
        gl.warp_specialize(
            [
                (_attend_teams, (ring, pages, teams, buffers, scale, GROUP, KV_HEADS, CHAINED)),
                (_widen_pages, (ring, pages, code_ring, codes, teams, GROUP)),
                (
                    _copy_pages,
                    (code_ring, codes, teams, cache, block_table, table_width, GROUP, KV_HEADS, CHAINED),
                ),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[160, 24],
        )


def _describe(part: torch.Tensor) -> Any:
    """[i, j] is row i + j."""
    _, _, page, size = part.shape
    shape, layout = [part.numel() // size, page, size], gl.NVMMASharedLayout(128, 8 * part.itemsize, rank=3)
    return GluonDescriptor(part, shape, [size, size, 1], [1, page, size], layout)


def suits(cache: KVCache, group: int) -> bool:
    _, _, page, size = cache.keys.shape
    return page == 64 and (size, cache.keys.itemsize) in _BUDGETS and group <= 64


def attend_spans(qkv: torch.Tensor, out: torch.Tensor, cache: KVCache, layout: Layout, scale: float) -> None:
    gpu, table, (_, kv_heads, page, size) = gpu_of(qkv.device), cache.block_table, cache.keys.shape
    heads = out.shape[1] // size
    teams = layout.once(form_teams, table, page, heads, 64 // (heads // kv_heads))
    # Programs end most evenly with a team each, but only the device knows how many teams there are. Those
    # that find none still take time to start, so they are limited, and take several teams if they must.
    wave = triton.cdiv(2 * gpu.multiprocessors, kv_heads)
    programs = min(max(8 * len(qkv), wave), 12 * wave)
    if cache.keys.itemsize == 1:  # A program that widens is slow to start, so each takes many teams.
        programs = max(gpu.multiprocessors // kv_heads, 1)
    _hopper_decode[(kv_heads, programs)](
        (qkv, out, layout.partials, teams.arrivals),
        _describe(cache.keys),
        _describe(cache.values),
        table,
        table.stride(0),
        teams.bounds,
        teams.table,
        scale,
        GROUP=heads // kv_heads,
        KV_HEADS=kv_heads,
        **_BUDGETS[size, cache.keys.itemsize],
        **gpu.chained,
    )
