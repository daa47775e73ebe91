"""Finds the decode spans that attend the same pages, so that one program reads those pages for all of them.

Sequences share pages through the prefix cache, and so do a sequence's drafts. A block stands for every token
up to its end, so two whole segments that end in the same block hold the same keys and values.
"""

from typing import NamedTuple

import torch

from tokenbus.kernels.backend import gpu_of, tl, triton
from tokenbus.kernels.layout import SEGMENT, Layout


class Teams(NamedTuple):
    """Every span is in one team. Each row's last span comes first, alone, and then the whole segments."""

    length: torch.Tensor
    """int32 [1]"""
    table: torch.Tensor
    """int32 [teams, 2 + most members, 2]: the segment and the number of members, the first member's slot and
    position, and then each member's row and span."""
    arrivals: torch.Tensor
    """Scratch, int32 [decode rows, heads]: spans done so far. All zero between kernels."""


@triton.jit
def _form_teams(
    count: tl.tensor,
    table: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tensor,
    spans: tl.tensor,
    MOST: tl.constexpr,
    ROWS: tl.constexpr,
    PAGE: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """Of the spans that are alike, every MOST-th starts a team. A row's last span is like no other."""
    row = tl.arange(0, ROWS)
    decodes = row < tl.load(sizes)
    blocks = block_table + tl.load(slots + row, decodes, 0) * table_width
    segments = tl.where(decodes, tl.load(positions + row, decodes, 0) // SEGMENT + 1, 0)
    first_span = tl.cumsum(segments) - segments
    for span in range(tl.program_id(0), tl.load(sizes + 1), tl.num_programs(0)):
        own, segment = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
        block = tl.load(blocks + (segment + 1) * (SEGMENT // PAGE) - 1, segment + 1 < segments, -1 - row)
        own_block = tl.sum(tl.where(row == own, block, 0))
        alike = block == own_block
        before = tl.sum((alike & (row < own)).to(tl.int32))
        if before % MOST == 0:
            place = tl.cumsum(alike.to(tl.int32)) - before
            joins = alike & (place > 0) & (place <= MOST)
            index = own
            if own_block >= 0:
                index = tl.atomic_add(count, 1)
            team = table + index * 2 * (2 + MOST)
            tl.store(team, segment)
            tl.store(team + 1, tl.sum(joins.to(tl.int32)))
            tl.store(team + 2, tl.load(slots + own))
            tl.store(team + 3, tl.load(positions + own))
            tl.store(team + 2 + 2 * place, row, joins)
            tl.store(team + 3 + 2 * place, first_span + segment, joins)
    # Attention reads the teams before its `follow_previous`, so they are published before this kernel ends.
    tl.debug_barrier()
    tl.atomic_add(count, 0, sem="release")


def form_teams(layout: Layout, block_table: torch.Tensor, page: int, heads: int, most: int) -> Teams:
    """With at most `most` spans in each."""
    spans = layout.spans
    table, arrivals = spans.new_empty(len(spans), 2 + most, 2), spans.new_zeros(len(layout.arrivals), heads)
    teams = Teams(layout.sizes[:1].clone(), table, arrivals)
    programs = min(len(spans), 4 * gpu_of(spans.device).multiprocessors)
    rows = triton.next_power_of_2(len(layout.arrivals))
    step = layout.slots, layout.positions, layout.sizes, spans
    _form_teams[(programs,)](*teams[:2], block_table, block_table.stride(0), *step, most, rows, page, SEGMENT)
    return teams
