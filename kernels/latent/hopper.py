"""Latent attention for Hopper, with the published sizes: latents of 512, and rotary keys of 64.

Two groups of warps attend the same 64 rows. Each scores half of 64 keys, and then weighs half of the lanes of
all of them, since one group's registers hold no more. Triton alone would have each group score every key.
Shared memory holds the queries and two tiles of keys, so one is copied while the other is used.
"""

from typing import Any

from tokenbus.kernels.attention.softmax import merge_softmax
from tokenbus.kernels.backend import follow_previous, gl, gluon, hopper
from tokenbus.kernels.gemm.fp8 import widen_tile
from tokenbus.kernels.latent.rope import load_rotated
from tokenbus.kernels.latent.work import count_items, find_item, last_key, store_result
from tokenbus.kernels.layout import SEGMENT
from tokenbus.kernels.pipeline import barrier

RANK, ROTARY, ROWS, WARPS = 512, 64, 64, 8
_RANK, _ROTARY, _ROWS, _KEYS, _SEGMENT = map(gl.constexpr, (RANK, ROTARY, ROWS, 64, SEGMENT))
_copies = hopper.async_copy
# The second name is that of Triton 3.6.
_async_load = getattr(_copies, "async_load", None) or _copies.async_copy_global_to_shared


@gluon.constexpr_function
def _halves(columns: int) -> Any:
    """A product of which each group holds half of the columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.constexpr_function
def _copied(bits: int) -> Any:
    """Sixteen bytes a thread, and 64 lanes of a row at a time."""
    return gl.BlockedLayout([1, 128 // bits], [64 // bits, bits // 2], [8, 1], [1, 0])


@gluon.jit
def _rows(layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(1, layout))


@gluon.jit
def _lanes(COUNT: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _buffers(dtype: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    """For tiles of 64 latents, and for their rotary lanes."""
    BITS: gl.constexpr = dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMASharedLayout(8 * BITS, BITS)
    latents = gl.allocate_shared_memory(dtype, [COUNT, 64, _RANK], layout)
    return latents, gl.allocate_shared_memory(dtype, [COUNT, 64, _ROTARY], layout)


@gluon.jit
def _places(source: gl.tensor, first: gl.tensor, PAGE: gl.constexpr) -> gl.tensor:
    """The cache's rows for a step. Keys beyond the item's last repeat it, and so cost no traffic."""
    latents, blocks, end = source
    key = gl.minimum(first + _rows(_copied(latents.dtype.element_ty.primitive_bitwidth)), end - 1)
    return gl.load(blocks + key // PAGE) * PAGE + key % PAGE


@gluon.jit
def _start_copy(stages: gl.tensor, source: gl.tensor, first: gl.tensor, places: gl.tensor) -> None:
    layout: gl.constexpr = places.type.layout.parent
    rows, stage = source[0] + places.to(gl.int64)[:, None] * (_RANK + _ROTARY), first // _KEYS % 2
    _async_load(stages[0].index(stage), rows + _lanes(_RANK, layout))
    _async_load(stages[1].index(stage), rows + _RANK + _lanes(_ROTARY, layout))
    _copies.commit_group()


@gluon.jit
def _widen(codes: gl.tensor, widened: gl.tensor) -> gl.tensor:
    LANES: gl.constexpr = codes.shape[1]
    for first in gl.static_range(0, LANES, 64):
        tile = codes.slice(first, 64, 1).load(_copied(8))
        widened.slice(first, 64, 1).store(widen_tile(tile, widened.dtype))
    return widened


@gluon.jit
def _attend_segment(
    memory: gl.tensor,
    source: gl.tensor,
    start: gl.tensor,
    last: gl.tensor,
    scale: gl.tensor,
    PAGE: gl.constexpr,
) -> gl.tensor:
    """The softmax of the segment from `start`, whose first keys are on their way. A row sees up to `last`."""
    query, stages, widened, operand = memory
    SCORES: gl.constexpr = _halves(_KEYS)
    TOTAL: gl.constexpr = _halves(_RANK)
    top = gl.full([_ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    # The shares are summed by column, so that the groups need to meet only for the maximum.
    weights, total = gl.zeros([_ROWS, _KEYS], gl.float32, SCORES), gl.zeros([_ROWS, _RANK], gl.float32, TOTAL)
    end, places = gl.minimum(start + _SEGMENT, source[2]), _places(source, start + _KEYS, PAGE)
    gl.assume(start < end)
    for first in range(start, end, _KEYS):
        _copies.wait_group(0)
        hopper.fence_async_shared()
        barrier()
        if first + _KEYS < source[2]:
            _start_copy(stages, source, first + _KEYS, places)
        places = _places(source, first + 2 * _KEYS, PAGE)
        latent, key = stages[0].index(first // _KEYS % 2), stages[1].index(first // _KEYS % 2)
        if latent.dtype != operand.dtype:
            latent, key = _widen(latent, widened[0].index(0)), _widen(key, widened[1].index(0))
            hopper.fence_async_shared()
            barrier()

        unused = gl.zeros([_ROWS, _KEYS], gl.float32, SCORES)
        scoring = hopper.warpgroup_mma(query[0], latent.permute([1, 0]), unused, use_acc=False, is_async=True)
        scoring = hopper.warpgroup_mma(query[1], key.permute([1, 0]), scoring, is_async=True)
        scores = hopper.warpgroup_mma_wait(0, [scoring])
        scores = gl.where(first + _lanes(_KEYS, SCORES) <= last[:, None], scores, float("-inf"))
        new_top = gl.maximum(top, gl.max(scores, 1) * scale)
        shares = gl.exp2(gl.fma(scores, scale, -new_top[:, None]))
        decay, top = gl.exp2(top - new_top), new_top
        operand.store(shares.to(operand.dtype))
        hopper.fence_async_shared()
        weights = gl.fma(weights, decay[:, None], shares)
        total *= gl.convert_layout(decay, gl.SliceLayout(1, TOTAL), assert_trivial=True)[:, None]
        barrier()
        total = hopper.warpgroup_mma(operand, latent, total)
    top = gl.convert_layout(top, gl.SliceLayout(1, TOTAL), assert_trivial=True)
    return top, gl.convert_layout(gl.sum(weights, 1), gl.SliceLayout(1, TOTAL), assert_trivial=True), total


@gluon.jit
def _members(length: gl.tensor, HEADS: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Of each of the program's rows: its token in the item, its head, and whether it exists."""
    member = gl.program_id(0) * _ROWS + _rows(layout)
    return gl.minimum(member // HEADS, length - 1), member % HEADS, member < length * HEADS


@gluon.jit(do_not_specialize=["rows"])
def hopper_attend(
    queries: gl.tensor,
    latents: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    step: gl.tensor,
    rows: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
    PAGE: gl.constexpr,
    CHOSEN: gl.constexpr,
    PREFILL: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """`attention._attend`, with the same arguments."""
    absorbed, rotary, row_stride, head_stride, angles = queries
    dtype: gl.constexpr = out.dtype.element_ty
    TOTAL: gl.constexpr = _halves(_RANK)
    query, stages = _buffers(dtype, 1), _buffers(latents.dtype.element_ty, 2)
    query = query[0].index(0), query[1].index(0)
    widened = stages if latents.dtype.element_ty == dtype else _buffers(dtype, 1)
    memory = query, stages, widened, gl.allocate_shared_memory(dtype, [_ROWS, _KEYS], query[0].layout)
    follow_previous(CHAINED)
    for item in range(gl.program_id(1), count_items(step, rows, CHOSEN, PREFILL), gl.num_programs(1)):
        first_row, length, position, blocks, start, end = find_item(step, item, CHOSEN, PREFILL)
        if (start < end) & (gl.program_id(0) * _ROWS < length * HEADS):
            barrier()  # Both groups have finished with the last item's buffers.
            token, head, _ = _members(length, HEADS, _copied(16))
            heads = absorbed + ((first_row + token) * HEADS + head)[:, None] * _RANK
            _async_load(query[0], heads + _lanes(_RANK, _copied(16)))
            source = latents, blocks, end
            _start_copy(stages, source, start, _places(source, start, PAGE))
            heads = rotary + ((first_row + token) * row_stride + head * head_stride)[:, None]
            lane, positions = _lanes(_ROTARY, _copied(16)), (position + token)[:, None]
            query[1].store(load_rotated(heads, lane, angles, positions, _ROTARY, _ROTARY, INTERLEAVED))

            last = last_key(position + _members(length, HEADS, _halves(_KEYS))[0], CHOSEN)
            if PREFILL:
                top = gl.full([_ROWS], -1e30, gl.float32, gl.SliceLayout(1, TOTAL))
                weight, total = gl.zeros_like(top), gl.zeros([_ROWS, _RANK], gl.float32, TOTAL)
                for first in range(0, end, _SEGMENT):
                    part = _attend_segment(memory, source, first, last, scale, PAGE)
                    top, weight, total = merge_softmax(top, weight, total, part[0], part[1], part[2])
            else:
                top, weight, total = _attend_segment(memory, source, start, last, scale, PAGE)

            token, head, real = _members(length, HEADS, TOTAL)
            store_result(
                (top, weight, total),
                out + ((first_row + token) * HEADS + head) * _RANK,
                partials + (gl.cast(item, gl.int64) * HEADS + head) * (_RANK + 4),
                PREFILL or last_key(position, CHOSEN) < _SEGMENT,
                *(real, _lanes(_RANK, TOTAL), _RANK),
            )
