"""Finds the decode spans that attend the same pages, so that one program reads those pages for all of them.

Sequences share pages through the prefix cache. A block stands for every token up to its end, so two whole
segments that end in the same block hold the same keys and values. A sequence's drafts share all of its pages.
"""

from typing import NamedTuple

import torch

from tokenbus.kernels.backend import gpu_of, tl, triton
from tokenbus.kernels.layout import SEGMENT, Layout


class Teams(NamedTuple):
    """Every span is in one team. Teams of whole segments come first, since they take longest."""

    bounds: torch.Tensor
    """int32 [2]: where the teams begin and end in `table`. They spread both ways from its middle."""
    table: torch.Tensor
    """int32 [room, 2 + most members, 3]. A team's first line has its segment, its number of members and a
    slot whose pages they attend. The second has their least and greatest position, and each further line
    a member's row, span and position."""
    arrivals: torch.Tensor
    """Scratch, int32 [decode rows, heads]: spans done so far. All zero between kernels."""


@triton.jit
def _form_teams(
    bounds: tl.tensor,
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
    """Of the spans that are alike, every MOST-th starts a team."""
    row = tl.arange(0, ROWS)
    decodes = row < tl.load(sizes)
    slot, position = tl.load(slots + row, decodes, 0), tl.load(positions + row, decodes, 0)
    segments = tl.where(decodes, position // SEGMENT + 1, 0)
    first_span = tl.cumsum(segments) - segments
    for span in range(tl.program_id(0), tl.load(sizes + 1), tl.num_programs(0)):
        own, segment = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
        # A whole segment is known by its last block, and a row's last segment by its slot.
        last_block = block_table + slot * table_width + (segment + 1) * (SEGMENT // PAGE) - 1
        pages = tl.load(last_block, segment + 1 < segments, -1 - slot)
        own_pages = tl.sum(tl.where(row == own, pages, 0))
        alike = (pages == own_pages) & (segment < segments)
        before = tl.sum((alike & (row < own)).to(tl.int32))
        if before % MOST == 0:
            place = tl.cumsum(alike.to(tl.int32)) - before
            joins = alike & (place > 0) & (place <= MOST)
            index = tl.atomic_add(bounds, -1) - 1 if own_pages >= 0 else tl.atomic_add(bounds + 1, 1)
            team = table + index * 3 * (2 + MOST)
            tl.store(team, segment)
            tl.store(team + 1, tl.sum(joins.to(tl.int32)))
            tl.store(team + 2, tl.load(slots + own))
            tl.store(team + 3, tl.min(tl.where(joins, position, tl.load(positions + own))))
            tl.store(team + 4, tl.max(tl.where(joins, position, 0)))
            member = team + 3 * (1 + place)
            tl.store(member, row, joins)
            tl.store(member + 1, first_span + segment, joins)
            tl.store(member + 2, position, joins)
    # Attention reads the teams before its `follow_previous`, so they are published before this kernel ends.
    tl.debug_barrier()
    tl.atomic_add(bounds, 0, sem="release")


def form_teams(layout: Layout, block_table: torch.Tensor, page: int, heads: int, most: int) -> Teams:
    """With at most `most` spans in each."""
    spans, most_rows = layout.spans, len(layout.arrivals)
    table = spans.new_empty(len(spans) + most_rows, 2 + most, 3)
    teams = Teams(spans.new_full([2], len(spans)), table, spans.new_zeros(most_rows, heads))
    programs = min(len(spans), 4 * gpu_of(spans.device).multiprocessors)
    rows = triton.next_power_of_2(most_rows)
    step = layout.slots, layout.positions, layout.sizes, spans
    _form_teams[(programs,)](*teams[:2], block_table, block_table.stride(0), *step, most, rows, page, SEGMENT)
    return teams
