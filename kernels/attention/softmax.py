"""The arithmetic of attention, shared by the decode and prefill kernels so that their bits agree.

A tile's rows are query tokens times the query heads of one KV head, and keys come a page at a time.
The running softmax restarts at every segment, and segments merge in order. Prefill does that in a
loop; decode runs segments side by side. The results are equal because:

- a page or segment that a row cannot see changes nothing, the running maximum being finite;
- every multiply-add is explicit, so the compiler cannot fuse one here and not there;
- each warp owns whole rows, so sums run in one order. Launch 16 rows or more for each warp.

Heads wider than WIDEST are attended in shorter steps than a page, by a program for each WIDEST of the values.
"""

import math
from typing import Any

import torch

from tokenbus.kernels.backend import INTERPRETED, TensorDescriptor, tl, triton
from tokenbus.kernels.gemm.fp8 import widen_tile

WIDEST = 256
"""A warp's registers hold the weighted values of no wider a head."""
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def empty_softmax(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The maximum, the total weight and the weighted values of no keys."""
    return (
        tl.full([ROWS], -1e30, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, BLOCK], tl.float32),
    )


@triton.jit
def block_at(entry: tl.tensor) -> tl.tensor:
    """A plain load, hidden from Triton, which would spend pipeline stages on it and not on the pages."""
    if INTERPRETED:
        block = tl.load(entry)
    else:
        block = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [entry], tl.int32, True, 1)
    return block


def describe_pages(part: torch.Tensor, step: int, lanes: int, *, trimmed: bool) -> Any:
    """The `keys` or `values` that `attend_pages` takes, with `newest` if `trimmed`.

    They are read `step` positions by `lanes` at a time.
    """
    rows = part.view(-1, size := part.shape[3])
    if trimmed:  # [i, j] is row i + j
        return TensorDescriptor(rows, [len(rows), step, size], [size, size, 1], [1, step, lanes])
    return TensorDescriptor.from_tensor(rows, [step, lanes])


@triton.jit
def _load_page(pages: tl.tensor, at: tl.tensor, first_lane: tl.tensor, unwanted: tl.tensor) -> tl.tensor:
    """Part of a page, from a row and a lane. Its last `unwanted` rows may be left unread, as zeros.

    A descriptor has no mask, but reads nothing that is out of bounds. So the same page is addressed from
    an earlier row, which puts its end out of bounds.
    """
    if unwanted is None:
        page = pages.load([at, first_lane])
    else:
        shift = tl.minimum(unwanted, at)
        page = pages.load([at - shift, shift, first_lane]).reshape(pages.block_shape[1], pages.block_shape[2])
    return page


@triton.jit
def attend_pages(
    top: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    query: tl.tensor,
    query_positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    kv_head: tl.tensor,
    first_lane: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
    newest: tl.tensor = None,
) -> tl.tensor:
    """Add STEP positions at a time to a running softmax in base 2. Without MASKED, every row sees them all.

    What lies beyond the position `newest` is not read, which saves half a page on average.
    """
    # Unless it knows that the loop runs, the assembler makes each tensor-core instruction wait for the last.
    if first_step < end_step:
        tl.assume(first_step < end_step)
        for step in range(first_step, end_step):
            block = block_at(blocks + tl.minimum(step, end_step - 1) // (PAGE // STEP))
            at = (block * KV_HEADS + kv_head) * PAGE + step % (PAGE // STEP) * STEP
            unwanted = None if newest is None else tl.maximum(step * STEP + STEP - 1 - newest, 0)
            scores = tl.dot(
                query, widen_tile(_load_page(keys, at, 0, unwanted), query.dtype).T, input_precision="ieee"
            )
            if MASKED:
                behind = query_positions[:, None] - (step * STEP + tl.arange(0, STEP))[None, :]
                visible = behind >= 0
                if WINDOW:
                    visible &= behind < WINDOW
                scores = tl.where(visible, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            shares = tl.exp2(tl.fma(scores, scale, -new_top[:, None]))
            decay = tl.exp2(top - new_top)
            weight = tl.fma(weight, decay, tl.sum(shares, 1))
            weighed = widen_tile(_load_page(values, at, first_lane, unwanted), query.dtype)
            total = tl.dot(shares.to(query.dtype), weighed, total * decay[:, None], "ieee")
            top = new_top
    return top, weight, total


@triton.jit
def merge_softmax(
    top: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    next_top: tl.tensor,
    next_weight: tl.tensor,
    next_total: tl.tensor,
) -> tl.tensor:
    new_top = tl.maximum(top, next_top)
    old, new = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    weight = tl.fma(weight, old, next_weight * new)
    return new_top, weight, tl.fma(total, old[:, None], next_total * new[:, None])


@triton.jit
def add_sinks(top: tl.tensor, weight: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The weight with each row's sink: a score that has no value. It is added once, after all merging."""
    if sinks is not None:
        weight += tl.exp2(tl.fma(tl.load(sinks + head).to(tl.float32), _LOG2_E, -top))
    return weight


@triton.jit
def finish_softmax(weight: tl.tensor, total: tl.tensor) -> tl.tensor:
    return total * (1.0 / weight)[:, None]


@triton.jit
def first_visible(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position - WINDOW + 1, 0) if WINDOW else position * 0
