"""What the kernels of latent attention share: which rows meet which keys, and where the results go.

An item of work is a decode row's span, or a prefill tile. A row attends to a list of keys: its sequence's
cache, or else the CHOSEN places that an indexer listed for it. That list serves as a block table with
blocks of one, and each such prefill row is a tile of its own.
"""

import torch

from tokenbus.kernels.attention.softmax import empty_softmax, finish_softmax, merge_softmax
from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton
from tokenbus.kernels.layout import SEGMENT, Layout

_SEGMENT = tl.constexpr(SEGMENT)


def padded(size: int) -> int:
    """A size that a product can have."""
    return int(max(triton.next_power_of_2(size), 16))


@triton.jit
def last_key(position: tl.tensor, CHOSEN: tl.constexpr) -> tl.tensor:
    return tl.minimum(position, CHOSEN - 1) if CHOSEN else position


@triton.jit
def count_items(step: tl.tensor, rows: tl.tensor, CHOSEN: tl.constexpr, PREFILL: tl.constexpr) -> tl.tensor:
    sizes = step[0]
    return rows - tl.load(sizes) if PREFILL and CHOSEN else tl.load(sizes + 1 + PREFILL)


@triton.jit
def find_item(step: tl.tensor, item: tl.tensor, CHOSEN: tl.constexpr, PREFILL: tl.constexpr) -> tl.tensor:
    """Its first row, number of rows and first position, its list of blocks, and its range of keys."""
    sizes, items, slots, positions, table, table_width = step
    length, start = item * 0 + 1, item * 0
    if PREFILL and CHOSEN:
        row = tl.load(sizes) + item
    elif PREFILL:
        row, length = tl.load(items + 2 * item), tl.load(items + 2 * item + 1)
    else:
        row, start = tl.load(items + 2 * item), tl.load(items + 2 * item + 1) * _SEGMENT
    slot, position = tl.load(slots + row), tl.load(positions + row)
    end = tl.where(slot >= 0, last_key(position + length - 1, CHOSEN) + 1, 0)
    if not PREFILL:
        end = tl.minimum(end, start + _SEGMENT)
    blocks = table + (row if CHOSEN else slot).to(tl.int64) * table_width
    return row.to(tl.int64), length, position, blocks, start, end


@triton.jit
def store_result(
    softmax: tl.tensor,
    target: tl.tensor,
    part: tl.tensor,
    is_whole: tl.tensor,
    real: tl.tensor,
    lane: tl.tensor,
    RANK: tl.constexpr,
) -> None:
    """The finished rows go to `target`. Those of one span among several go to `part`, for `merge_spans`."""
    top, weight, total = softmax
    inside = real[:, None] & (lane < RANK)
    if is_whole:
        tl.store(target[:, None] + lane, finish_softmax(weight, total), inside)
    else:
        tl.store(part[:, None] + lane, total, inside)
        tl.store(part + RANK, top, real)
        tl.store(part + RANK + 1, weight, real)


@triton.jit
def _merge_spans(
    out: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tensor,
    spans: tl.tensor,
    partials: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The program that meets a row's first span merges all of its spans, for one head."""
    follow_previous(CHAINED)
    head, lane = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, BLOCK)[None, :]
    for span in range(tl.program_id(1), tl.load(sizes + 1), tl.num_programs(1)):
        row = tl.load(spans + 2 * span)
        segments = last_key(tl.load(positions + row), CHOSEN) // _SEGMENT + 1
        if (tl.load(spans + 2 * span + 1) == 0) & (segments > 1):
            top, weight, total = empty_softmax(1, BLOCK)
            for segment in tl.range(segments, loop_unroll_factor=4):
                part = partials + (tl.cast(span + segment, tl.int64) * HEADS + head) * (RANK + 4)
                weighed = tl.load(part[:, None] + lane, lane < RANK, 0.0)
                top, weight, total = merge_softmax(
                    top, weight, total, tl.load(part + RANK), tl.load(part + RANK + 1), weighed
                )
            target = out + (row * HEADS + head[:, None]) * RANK + lane
            tl.store(target, finish_softmax(weight, total), lane < RANK)


def merge_spans(out: torch.Tensor, layout: Layout, chosen: int) -> None:
    rows, heads, rank = out.shape
    # An odd number of programs shares the work evenly when all rows have 2, 4 or 8 spans.
    _merge_spans[heads, min(rows, len(layout.arrivals)) | 1](
        *(out, layout.positions, layout.sizes, layout.spans, layout.partials),
        *(heads, rank, padded(rank), chosen),
        **gpu_of(out.device).chained,
    )
