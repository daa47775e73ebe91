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


class SigmoidRule(NamedTuple):
    """Experts are picked by their sigmoid plus a bias, from the best groups. Shares leave the bias out."""

    picks: int
    groups: int
    kept_groups: int
    """A group is judged by the sum of its two best experts."""
    normalize: bool
    scale: float


@triton.jit
def _rank_best(scores: tl.tensor, PICKS: tl.constexpr) -> tl.tensor:
    """Each of the best scores' rank, and PICKS for the others."""
    index = tl.arange(0, scores.shape[0])
    ranks = tl.full(scores.shape, PICKS, tl.int32)
    for rank in tl.static_range(PICKS):
        best = index == tl.argmax(scores, 0, tie_break_left=True)
        ranks, scores = tl.where(best, rank, ranks), tl.where(best, -float("inf"), scores)
    return ranks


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
    ranks = _rank_best(scores, PICKS)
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


@triton.jit
def _route_by_sigmoid(
    logits: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    PICKS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    biases = tl.load(bias + expert, expert < EXPERTS, 0.0)
    follow_previous(CHAINED)
    odds = tl.sigmoid(tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, 0.0))
    scores = odds + biases
    # As in `_route`, even a row of NaN must pick different experts.
    scores = tl.where(expert < EXPERTS, tl.where(scores > -1e30, scores, -1e30), -float("inf"))
    if KEPT_GROUPS < GROUPS:
        belongs = tl.arange(0, GROUP_BLOCK)[:, None] == expert[None, :] // (EXPERTS // GROUPS)
        members = tl.where(belongs, scores[None, :], -float("inf"))
        best, leader = tl.max(members, 1, return_indices=True)
        second = tl.max(tl.where(expert[None, :] == leader[:, None], -float("inf"), members), 1)
        kept = _rank_best(best + second, KEPT_GROUPS) < KEPT_GROUPS
        scores = tl.max(tl.where(kept[:, None], members, -float("inf")), 0)
    ranks = _rank_best(scores, PICKS)
    picked = ranks < PICKS
    if NORMALIZE:
        odds /= tl.sum(tl.where(picked, odds, 0.0)) + 1e-20
    tl.store(experts + row * PICKS + ranks, tl.where(tl.load(slots + row) >= 0, expert, -1), picked)
    tl.store(shares + row * PICKS + ranks, odds * scale, picked)


def _route_by_sigmoid_ref(
    logits: torch.Tensor, bias: torch.Tensor, slots: torch.Tensor, rule: SigmoidRule
) -> Routes:
    odds = logits.sigmoid()
    scores = odds + bias
    if rule.kept_groups < rule.groups:
        members = scores.view(len(scores), rule.groups, -1)
        order = members.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
        members[torch.arange(len(scores))[:, None], order[:, rule.kept_groups :]] = -torch.inf
    experts = scores.argsort(dim=1, descending=True, stable=True)[:, : rule.picks]
    shares = odds.gather(1, experts)
    if rule.normalize:
        shares /= shares.sum(1, keepdim=True) + 1e-20
    return Routes(experts.int().masked_fill(slots[:, None] < 0, -1).contiguous(), shares * rule.scale)


@with_reference(_route_by_sigmoid_ref)
def route_by_sigmoid(
    logits: torch.Tensor, bias: torch.Tensor, slots: torch.Tensor, rule: SigmoidRule
) -> Routes:
    """A group must have two experts or more, and the kept groups enough for the picks."""
    rows, experts = logits.shape
    routes = Routes(slots.new_empty(rows, rule.picks), logits.new_empty(rows, rule.picks))
    blocks, chained = map(triton.next_power_of_2, (experts, rule.groups)), gpu_of(logits.device).chained
    _route_by_sigmoid[(rows,)](logits, bias, slots, *routes, *rule, experts, *blocks, num_warps=1, **chained)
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
