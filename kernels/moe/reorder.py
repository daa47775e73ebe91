"""Puts each pair's inputs in the order of its expert's columns, for weights that act-order has shuffled."""

import torch

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.moe.routing import Groups

_SHARES = 8
"""Programs for each expert and run of columns. They take its pairs in turn."""


@triton.jit(do_not_specialize=["rows"])
def _reorder_inputs(
    x: tl.tensor,
    orders: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    DEPTH: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    expert, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    follow_previous(CHAINED)
    order = tl.load(orders + expert * DEPTH + column, column < DEPTH, 0)
    for place in range(tl.program_id(2), tl.load(counts + expert), tl.num_programs(2)):
        pair = tl.load(pairs + expert * rows + place).to(tl.int64)
        tl.store(
            out + pair * DEPTH + column, tl.load(x + pair // PAIRS_A_ROW * DEPTH + order), column < DEPTH
        )


def _reorder_inputs_ref(x: torch.Tensor, orders: torch.Tensor, groups: Groups) -> torch.Tensor:
    out = x.new_empty(groups.pairs.shape[1] * groups.picks, x.shape[1])
    for expert, count in enumerate(groups.counts.tolist()):
        pairs = groups.pairs[expert, :count].long()
        out[pairs] = x[pairs // (len(out) // len(x))][:, orders[expert]]
    return out


@with_reference(_reorder_inputs_ref)
def reorder_inputs(x: torch.Tensor, orders: torch.Tensor, groups: Groups) -> torch.Tensor:
    """One row for each pair, left unwritten for padding. `x` has a row for each token, or for each pair."""
    (experts, rows), depth, block = groups.pairs.shape, x.shape[1], 2048
    out, grid = (
        x.new_empty(rows * groups.picks, depth),
        (experts, triton.cdiv(depth, block), min(rows, _SHARES)),
    )
    sizes = rows, depth, len(out) // len(x), block
    _reorder_inputs[grid](x, orders, out, groups.counts, groups.pairs, *sizes, **gpu_of(x.device).chained)
    return out
