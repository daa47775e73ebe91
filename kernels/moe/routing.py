"""Sends each row to its best experts, and adds up what they return.

A pair is one row's use of one expert, numbered `row * picks + rank`. All shapes follow from the number of
rows, so that a graph can hold them, and a row's sum is always taken in the order of rank.
"""

from typing import NamedTuple

import torch

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference


class Routes(NamedTuple):
    experts: torch.Tensor
    """int32 [rows, picks], the best first, and the lower of two that tie. -1 in a row that is padding."""
    shares: torch.Tensor
    """[rows, picks], of the logits' type."""


class Groups(NamedTuple):
    counts: torch.Tensor
    """int32 [experts]"""
    pairs: torch.Tensor
    """int32 [experts, rows]: each expert's pairs in rising order, and anything after its count."""
    picks: int


@triton.jit
def _route(
    logits: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    PICKS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    follow_previous(CHAINED)
    scores = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, 0.0)
    # Even a row of NaN must pick different experts, or it would overflow a group and harm other rows.
    scores = tl.where(expert < EXPERTS, tl.where(scores > -1e38, scores, -1e38), -float("inf"))
    odds = tl.exp(scores - tl.max(scores))
    ranks = tl.full([BLOCK], PICKS, tl.int32)
    for rank in tl.static_range(PICKS):
        best = expert == tl.argmax(scores, 0, tie_break_left=True)
        ranks, scores = tl.where(best, rank, ranks), tl.where(best, -float("inf"), scores)
    picked = ranks < PICKS
    whole = tl.sum(tl.where(picked, odds, 0.0) if NORMALIZE else odds)
    tl.store(experts + row * PICKS + ranks, tl.where(tl.load(slots + row) >= 0, expert, -1), picked)
    tl.store(shares + row * PICKS + ranks, odds / whole, picked)


def _route_ref(logits: torch.Tensor, slots: torch.Tensor, picks: int, normalize: bool) -> Routes:
    experts = logits.argsort(dim=1, descending=True, stable=True)[:, :picks]
    shares = logits.softmax(1).gather(1, experts)
    if normalize:
        shares /= shares.sum(1, keepdim=True)
    return Routes(experts.int().masked_fill(slots[:, None] < 0, -1).contiguous(), shares)


@with_reference(_route_ref)
def route(logits: torch.Tensor, slots: torch.Tensor, picks: int, normalize: bool) -> Routes:
    """The shares are a softmax over all experts or, to `normalize`, over those picked."""
    rows, experts = logits.shape
    routes = Routes(slots.new_empty(rows, picks), logits.new_empty(rows, picks))
    block, chained = triton.next_power_of_2(experts), gpu_of(logits.device).chained
    _route[(rows,)](logits, slots, *routes, experts, picks, normalize, block, num_warps=1, **chained)
    return routes


@triton.jit(do_not_specialize=["rows"])
def _group(
    experts: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program collects one expert's pairs."""
    expert, count = tl.program_id(0), 0
    follow_previous(CHAINED)
    for first in range(0, rows * PICKS, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (tl.load(experts + pair, pair < rows * PICKS, -1) == expert).to(tl.int32)
        tl.store(pairs + expert * rows + count + tl.cumsum(mine, 0) - 1, pair, mine != 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


def _group_ref(experts: torch.Tensor, counts: torch.Tensor) -> Groups:
    ordered, order = experts.flatten().sort(stable=True)
    ordered, order = ordered[ordered >= 0].long(), order[ordered >= 0]
    counts.copy_(ordered.bincount(minlength=len(counts)))
    places = torch.arange(len(order), device=order.device) - (counts.cumsum(0) - counts)[ordered]
    pairs = counts.new_empty(len(counts), len(experts))
    pairs[ordered, places] = order.int()
    return Groups(counts, pairs, experts.shape[1])


@with_reference(_group_ref)
def group(experts: torch.Tensor, counts: torch.Tensor) -> Groups:
    """Sort the pairs by expert. `counts` is overwritten."""
    rows, picks = experts.shape
    pairs, chained = counts.new_empty(len(counts), rows), gpu_of(experts.device).chained
    _group[(len(counts),)](experts, counts, pairs, rows, picks, 2048, num_warps=8, **chained)
    return Groups(counts, pairs, picks)


@triton.jit
def _combine(
    residual: tl.tensor,
    outputs: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    follow_previous(CHAINED)
    inside = column < WIDTH
    if tl.load(experts + row * PICKS) >= 0:
        total = tl.load(residual + row * WIDTH + column, inside).to(tl.float32)
        for rank in tl.static_range(PICKS):
            pair = row * PICKS + rank
            share = tl.load(shares + pair)
            if scales is not None:
                share *= tl.load(scales + tl.load(experts + pair)).to(tl.float32)
            total += tl.load(outputs + pair * WIDTH + column, inside).to(tl.float32) * share
        tl.store(residual + row * WIDTH + column, total, inside)


def _combine_ref(
    residual: torch.Tensor, outputs: torch.Tensor, routes: Routes, scales: torch.Tensor | None = None
) -> None:
    shares = routes.shares if scales is None else routes.shares * scales[routes.experts]
    weighted = outputs.view(*shares.shape, -1) * shares[:, :, None]
    residual += weighted.sum(1).masked_fill(routes.experts[:, :1] < 0, 0)


@with_reference(_combine_ref)
def combine(
    residual: torch.Tensor, outputs: torch.Tensor, routes: Routes, scales: torch.Tensor | None = None
) -> None:
    """Add each pair's row of `outputs`, times its share and its expert's scale, to its row of `residual`."""
    (rows, width), picks, block = residual.shape, routes.experts.shape[1], 1024
    grid, chained = (rows, triton.cdiv(width, block)), gpu_of(residual.device).chained
    _combine[grid](residual, outputs, *routes, scales, width, picks, block, **chained)
