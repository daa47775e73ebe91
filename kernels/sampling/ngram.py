"""Drafts from n-grams: what followed the latest earlier occurrence of a sequence's last few tokens."""

import torch

from tokenbus.kernels.backend import tl, triton, with_reference
from tokenbus.kernels.layout import SampleRows

LONGEST_MATCH = 4
LOOK_BACK = 16384
BLOCK = 2048


@triton.jit
def _propose(
    all_tokens: tl.tensor,
    tokens_width: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    drafts: tl.tensor,
    match_lengths: tl.tensor,
    COUNT: tl.constexpr,
    LONGEST_MATCH: tl.constexpr,
    LOOK_BACK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    if (slot >= 0) & (tl.load(drafts + row) == 0):
        tokens, length = all_tokens + slot * tokens_width, tl.load(lengths + slot)
        oldest, ranks = tl.maximum(length - LOOK_BACK, 0), tl.zeros([BLOCK], tl.int32)
        for start in range(oldest, length, BLOCK):
            after = start + tl.arange(0, BLOCK)
            matches, matched = after < length, tl.zeros([BLOCK], tl.int32)
            for back in tl.static_range(1, LONGEST_MATCH + 1):
                earlier = tl.load(tokens + after - back, (after < length) & (after >= back), -1)
                matches &= earlier == tl.load(tokens + length - back, length >= back, -2)
                matched += matches.to(tl.int32)
            ranks = tl.maximum(ranks, tl.where(after < length, matched * LOOK_BACK + after - oldest, 0))
        best = tl.max(ranks)
        source = oldest + best % LOOK_BACK
        tl.store(match_lengths + row, best // LOOK_BACK)
        for index in range(COUNT):
            # A match near the end means that the text repeats with a short period.
            token = tl.load(tokens + source + index % (length - source))
            tl.store(tokens + length + index, token)


def _propose_ngrams_ref(
    tokens: torch.Tensor, lengths: torch.Tensor, rows: SampleRows, count: int, match_lengths: torch.Tensor
) -> None:
    for row in ((rows.slots >= 0) & (rows.drafts == 0)).nonzero()[:, 0].tolist():
        own, length = tokens[rows.slots[row]], int(lengths[rows.slots[row]])
        ends, matched = torch.arange(max(length - LOOK_BACK, 0), length, device=own.device), 0
        for back in range(1, min(LONGEST_MATCH, length) + 1):
            longer = ends[(ends >= back) & (own[ends - back] == own[length - back])]
            if not len(longer):
                break
            ends, matched = longer, back
        source = int(ends[-1])
        own[length : length + count] = own[[source + index % (length - source) for index in range(count)]]
        match_lengths[row] = matched


@with_reference(_propose_ngrams_ref)
def propose_ngrams(
    tokens: torch.Tensor, lengths: torch.Tensor, rows: SampleRows, count: int, match_lengths: torch.Tensor
) -> None:
    """Write `count` drafts after each sequence's tokens, and the length of the match at its first row."""
    sizes = (count, LONGEST_MATCH, LOOK_BACK, BLOCK)
    _propose[(len(rows.slots),)](
        tokens, tokens.stride(0), lengths, rows.slots, rows.drafts, match_lengths, *sizes
    )
