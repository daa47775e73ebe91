"""Keeps each sequence's length on the device, so that the host can plan a step before it has read the last.

With drafts, a step adds a number of tokens that the host learns only later. So `place_rows` works out the
positions of a step's rows from the lengths, and `accept_tokens` advances the lengths.
"""

import numpy as np
import torch

from tokenbus.kernels.backend import tl, triton, with_reference
from tokenbus.kernels.layout import SEGMENT, Layout, SampleRows


@triton.jit
def _place_rows(
    lengths: tl.tensor,
    slots: tl.tensor,
    sample_positions: tl.tensor,
    drafts: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tensor,
    spans: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    row = tl.arange(0, BLOCK)
    slot, decodes = tl.load(slots + row, row < ROWS, -1), row < tl.load(sizes)
    position = tl.load(lengths + slot, slot >= 0, 1) - 1 + tl.load(drafts + row, row < ROWS, 0)
    tl.store(sample_positions + row, position, row < ROWS)
    tl.store(positions + row, position, decodes)
    segments = tl.where(decodes, position // SEGMENT + 1, 0)
    first_span = spans + 2 * (tl.cumsum(segments) - segments)
    tl.store(sizes + 1, tl.sum(segments))
    for segment in range(tl.max(segments)):
        tl.store(first_span + 2 * segment, row, segment < segments)
        tl.store(first_span + 2 * segment + 1, segment, segment < segments)


def _place_rows_ref(lengths: torch.Tensor, rows: SampleRows, layout: Layout) -> None:
    rows.positions.copy_((lengths[rows.slots] - 1 + rows.drafts) * (rows.slots >= 0))
    decodes = int(layout.sizes[0])
    layout.positions[:decodes] = rows.positions[:decodes]
    segments = rows.positions[:decodes].numpy(force=True) // SEGMENT + 1
    owners = np.repeat(np.arange(decodes), segments)
    within = np.arange(len(owners)) - (segments.cumsum() - segments)[owners]
    layout.spans[: len(owners)] = torch.from_numpy(np.stack([owners, within], 1))
    layout.sizes[1] = len(owners)


@with_reference(_place_rows_ref)
def place_rows(lengths: torch.Tensor, rows: SampleRows, layout: Layout) -> None:
    """Fill in `rows.positions`, and the layout's spans and the positions of its decode rows."""
    count = len(rows.slots)
    block = triton.next_power_of_2(count)
    _place_rows[(1,)](lengths, *rows, layout.positions, layout.sizes, layout.spans, count, block, SEGMENT)


@triton.jit
def _accept_tokens(
    sampled: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    drafts: tl.tensor,
    tokens: tl.tensor,
    tokens_width: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
) -> None:
    """The program of a sequence's first row takes all of its rows."""
    first = tl.program_id(0)
    slot, length = tl.load(slots + first).to(tl.int64), tl.load(positions + first) + 1
    if (slot >= 0) & (tl.load(drafts + first) == 0):
        end, count, more = tokens + slot * tokens_width + length, tl.zeros([], tl.int32), slot >= 0
        while more:
            token, row = tl.load(sampled + first + count), first + count + 1
            more = (tl.load(drafts + row, row < tl.num_programs(0), 0) > 0) & (tl.load(end + count) == token)
            count += 1
        tl.debug_barrier()  # every thread has read the draft that is now replaced
        tl.store(end + count - 1, tl.maximum(tl.load(sampled + first + count - 1), 0))
        tl.store(lengths + slot, length + count)
        tl.store(counts + first, count)


def _accept_tokens_ref(
    sampled: torch.Tensor, rows: SampleRows, tokens: torch.Tensor, lengths: torch.Tensor, counts: torch.Tensor
) -> None:
    slots, positions, drafts = (column[: int((rows.slots >= 0).sum())].long() for column in rows)
    firsts = (drafts == 0).nonzero()[:, 0]
    lasts = firsts
    if len(firsts) < len(drafts):
        is_last = torch.ones_like(drafts, dtype=torch.bool)
        is_last[:-1] = (drafts[1:] == 0) | (tokens[slots, positions + 1] != sampled[: len(slots)])[:-1]
        ends = is_last.nonzero()[:, 0]
        lasts = ends[torch.searchsorted(ends, firsts)]
    tokens[slots[lasts], positions[lasts] + 1] = sampled[lasts].clamp(min=0)
    lengths[slots[lasts]] = (positions[lasts] + 2).int()
    counts[firsts] = (lasts - firsts + 1).int()


@with_reference(_accept_tokens_ref)
def accept_tokens(
    sampled: torch.Tensor, rows: SampleRows, tokens: torch.Tensor, lengths: torch.Tensor, counts: torch.Tensor
) -> None:
    """Add each sequence's accepted drafts and one more token to `tokens` and `lengths`.

    A draft is accepted if it equals the token sampled at its position, as did all drafts before it. `counts`
    gets the number of new tokens, at the sequence's first row.

    NO_TOKEN equals no draft. It is added as token 0, which the next step can embed before the host knows.
    """
    _accept_tokens[(len(sampled),)](sampled, *rows, tokens, tokens.stride(0), lengths, counts, num_warps=1)
