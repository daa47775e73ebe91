"""Passes over whole rows of logits: grammar masks, penalties, and the normalizer for logprobs."""

import math

import torch

from tokenbus.kernels.backend import tl, triton, with_reference
from tokenbus.kernels.layout import SampleRows

BLOCK = 4096


@triton.jit
def _mask_tokens(
    logits: tl.tensor, rows: tl.tensor, masks: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr
) -> None:
    entry, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(masks + entry * tl.cdiv(vocab, 32) + token // 32, token < vocab, -1)
    row = tl.load(rows + entry).to(tl.int64)
    tl.store(logits + row * vocab + token, float("-inf"), (word >> (token % 32)) & 1 == 0)


def _mask_tokens_ref(logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
    bits = masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device) & 1
    logits[rows] = logits[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


@with_reference(_mask_tokens_ref)
def mask_tokens(logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
    """In each of `rows`, rule out the tokens whose bit is clear in its int32 mask."""
    vocab = logits.shape[1]
    _mask_tokens[(len(rows), triton.cdiv(vocab, BLOCK))](logits, rows, masks, vocab, BLOCK)


@triton.jit
def _penalize(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    drafts: tl.tensor,
    penalties: tl.tensor,
    seen: tl.tensor,
    tokens: tl.tensor,
    tokens_width: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    repetition = tl.load(penalties + 3 * slot, slot >= 0, 1.0)
    frequency = tl.load(penalties + 3 * slot + 1, slot >= 0, 0.0)
    presence = tl.load(penalties + 3 * slot + 2, slot >= 0, 0.0)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        marks = tl.load(seen + slot * vocab + token, token < vocab)
        latest = tokens + slot * tokens_width + tl.load(positions + row)
        for back in range(tl.load(drafts + row)):
            marks += 2 * (token == tl.load(latest - back)).to(tl.int32)
        values = tl.load(logits + row * vocab + token, token < vocab)
        values = tl.where(marks == 0, values, tl.where(values > 0, values / repetition, values * repetition))
        values -= frequency * (marks // 2) + tl.where(marks > 1, presence, 0.0)
        tl.store(logits + row * vocab + token, values, token < vocab)


def _penalize_ref(
    logits: torch.Tensor, rows: SampleRows, penalties: torch.Tensor, seen: torch.Tensor, tokens: torch.Tensor
) -> None:
    for values, slot, position, drafts in zip(logits, *(column.tolist() for column in rows), strict=True):
        repetition, frequency, presence = penalties[slot].tolist()
        if slot < 0 or (repetition, frequency, presence) == (1, 0, 0):
            continue
        drafted = tokens[slot, position + 1 - drafts : position + 1]
        marks = seen[slot].index_add(0, drafted, torch.full_like(drafted, 2))
        hit = marks.nonzero()[:, 0]
        old, counts = values[hit], (marks[hit] // 2).to(values.dtype)
        new = torch.where(old > 0, old / repetition, old * repetition)
        values[hit] = new - (frequency * counts + presence * counts.sign())


@with_reference(_penalize_ref)
def penalize(
    logits: torch.Tensor, rows: SampleRows, penalties: torch.Tensor, seen: torch.Tensor, tokens: torch.Tensor
) -> None:
    """Apply each slot's `penalties`: repetition, frequency and presence.

    `seen` is [slots, vocabulary]: twice a token's count in the committed output, plus one if it is in
    the prompt, which only the repetition penalty looks at. A row's drafts count as output.
    """
    count, vocab = logits.shape
    grid = (count, triton.cdiv(vocab, BLOCK))
    _penalize[grid](logits, *rows, penalties, seen, tokens, tokens.stride(0), vocab, BLOCK)


@triton.jit
def _log_normalizer(logits: tl.tensor, out: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    top, weight = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, vocab, BLOCK):
        token = first + tl.arange(0, BLOCK)
        values = tl.load(logits + row * vocab + token, token < vocab, float("-inf"))
        new_top = tl.maximum(top, values)
        weight = weight * tl.exp(top - new_top) + tl.exp(values - new_top)
        top = new_top
    highest = tl.max(top)
    tl.store(out + row, highest + tl.log(tl.sum(weight * tl.exp(top - highest))))


def _log_normalizer_ref(logits: torch.Tensor) -> torch.Tensor:
    total = logits.logsumexp(1)
    return total.masked_fill_(total == math.inf, math.nan)


@with_reference(_log_normalizer_ref)
def log_normalizer(logits: torch.Tensor) -> torch.Tensor:
    """Each row's log-sum-exp, which is NaN if the row has NaN or plus infinity.

    PyTorch's own sums in an order that depends on the number of rows.
    """
    out = logits.new_empty(len(logits))
    _log_normalizer[(len(logits),)](logits, out, logits.shape[1], BLOCK, num_warps=16)
    return out
