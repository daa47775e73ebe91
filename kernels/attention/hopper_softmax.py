"""`softmax.attend_pages` in Gluon, with the same bits, for Hopper's decode and prefill kernels.

A warp copies pages into a ring: a page's keys take one turn, and its values the next. A group of warps
attends 64 rows, and works out one page's softmax while its tensor cores weigh the previous page's values.
"""

from typing import Any

from tokenbus.kernels.backend import gl, gluon, hopper
from tokenbus.kernels.pipeline import product_layout, receive, release


@gluon.constexpr_function
def rows_of(columns: int) -> Any:
    """The layout of one value for each row of a product."""
    return gl.SliceLayout(1, product_layout(columns))


@gluon.jit
def empty_softmax(KEYS: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """The maximum and the weight are laid out for a product of KEYS columns."""
    total = gl.zeros([64, SIZE], gl.float32, product_layout(SIZE))
    return gl.full([64], -1e30, gl.float32, rows_of(KEYS)), gl.zeros([64], gl.float32, rows_of(KEYS)), total


@gluon.jit
def _beside(values: gl.tensor, total: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, total.type.layout), assert_trivial=True)


@gluon.jit
def _as_operand(shares: gl.tensor, pages: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(pages.shape[2]), 2)
    return gl.convert_layout(shares.to(pages.dtype), layout, assert_trivial=True)


@gluon.jit
def _start_scores(ring: gl.tensor, pages: gl.tensor, turn: gl.tensor, query: gl.tensor) -> gl.tensor:
    PAGE: gl.constexpr = pages.shape[1]
    stage = receive(ring, turn)
    keys, unused = pages.index(stage).permute([1, 0]), gl.zeros([64, PAGE], gl.float32, product_layout(PAGE))
    return stage, hopper.warpgroup_mma(query, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_values(
    ring: gl.tensor, pages: gl.tensor, turn: gl.tensor, shares: gl.tensor, total: gl.tensor, decay: gl.tensor
) -> gl.tensor:
    stage = receive(ring, turn)
    total *= _beside(decay, total)[:, None]
    return stage, hopper.warpgroup_mma(shares, pages.index(stage), total, is_async=True)


@gluon.jit
def _softmax(
    top: gl.tensor,
    weight: gl.tensor,
    scores: gl.tensor,
    reach: gl.tensor,
    scale: gl.tensor,
    MASKED: gl.constexpr,
) -> gl.tensor:
    """`reach` is how far each row's position lies beyond the page's first."""
    if MASKED:
        key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(key[None, :] <= reach[:, None], scores, float("-inf"))
    new_top = gl.maximum(top, gl.max(scores, 1) * scale)
    shares = gl.exp2(gl.fma(scores, scale, -new_top[:, None]))
    decay = gl.exp2(top - new_top)
    return new_top, gl.fma(weight, decay, gl.sum(shares, 1)), shares, decay


@gluon.jit
def attend_segment(
    ring: gl.tensor,
    pages: gl.tensor,
    turn: gl.tensor,
    query: gl.tensor,
    filled: gl.tensor,
    reach: gl.tensor,
    visible: gl.tensor,
    count: gl.tensor,
    scale: gl.tensor,
) -> gl.tensor:
    """The softmax of `count` pages, from `turn` on. Every row sees the whole of the first `visible` of them.

    `reach` is how far each row's position lies beyond the segment's first. Only `filled` rows are in use.
    """
    PAGE: gl.constexpr = pages.shape[1]
    top, weight, total = empty_softmax(PAGE, pages.shape[2])
    # Idle rows get shares of zero. Tensor cores draw less power on zeros, and a full batch runs 2% faster.
    top = gl.where(gl.arange(0, 64, rows_of(PAGE)) < filled, top, 1e30)
    stage, scoring = _start_scores(ring, pages, turn, query)
    scores = hopper.warpgroup_mma_wait(0, [scoring])
    release(ring, stage)
    top, weight, shares, decay = _softmax(top, weight, scores, reach, scale, True)

    edge = gl.maximum(gl.minimum(visible, count), 1)
    for MASKED in gl.static_range(2):
        for page in range(edge if MASKED else 1, count if MASKED else edge):
            previous = _as_operand(shares, pages)
            key_stage, scoring = _start_scores(ring, pages, turn + 2 * page, query)
            value_stage, weighing = _start_values(ring, pages, turn + 2 * page - 1, previous, total, decay)
            scores = hopper.warpgroup_mma_wait(1, [scoring])
            release(ring, key_stage)
            top, weight, shares, decay = _softmax(top, weight, scores, reach - page * PAGE, scale, MASKED)
            # This returns at once, but it keeps the assembler from moving the next wait before the softmax.
            receive(ring, turn + 2 * page - 1)
            total, previous, shares, weight = hopper.warpgroup_mma_wait(
                0, [weighing, previous, shares, weight]
            )
            release(ring, value_stage)

    last = _as_operand(shares, pages)
    stage, weighing = _start_values(ring, pages, turn + 2 * count - 1, last, total, decay)
    total, last = hopper.warpgroup_mma_wait(0, [weighing, last])
    release(ring, stage)
    return _beside(top, total), _beside(weight, total), total
