"""Seeded sampling: the arg-max of logit / temperature + Gumbel noise.

The noise is a hash of (seed, position, token id) and of nothing else. So a sample comes out the same
in any batch, after a preemption, on another executor, and with or without speculation.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from tokenbus.kernels.backend import tl, triton, with_reference
from tokenbus.kernels.layout import SampleRows

BLOCK = 4096
NO_TOKEN = -1
"""What is drawn from a row that has NaN or plus infinity, or nothing but minus infinity."""
_NO_TOKEN = tl.constexpr(NO_TOKEN)


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    """A bijection on uint32 in which every input bit affects every output bit."""
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def _noise(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    low, high, step = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), _scramble(position.to(tl.uint32))
    inner, outer = _scramble(low ^ step) ^ high, _scramble(high + step) ^ low
    bits = _scramble(_scramble(token.to(tl.uint32) + _scramble(inner)) ^ _scramble(outer))
    # The winners are the draws nearest zero. A series keeps their precision, which 1 - uniform loses.
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def _best_of_block(
    logits: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    cutoffs: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    token = block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * vocab + token, token < vocab, float("-inf"))
    cutoff = -1e38 if cutoffs is None else tl.load(cutoffs + row)
    # A GPU's maximum would drop NaN. As infinity it wins the row, whatever the cutoff.
    scores = tl.where(scores == scores, scores, float("inf"))
    scores = tl.where(scores < cutoff, float("-inf"), scores)
    temperature = tl.load(temperatures + slot)
    if (temperature > 0) & (tl.max(scores) > float("-inf")):
        scores = scores / temperature + _noise(tl.load(seeds + slot), tl.load(positions + row), token)
    score, index = tl.max(scores, 0, return_indices=True)
    tl.store(best_scores + row * tl.num_programs(1) + block, score)
    tl.store(best_tokens + row * tl.num_programs(1) + block, block * BLOCK + index)


@triton.jit
def _best_of_row(
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0), tl.arange(0, BLOCK)
    if tl.load(slots + row) >= 0:
        scores = tl.load(best_scores + row * blocks + block, block < blocks, float("-inf"))
        score, best = tl.max(scores, 0, return_indices=True)
        token = tl.load(best_tokens + row * blocks + best)
        tl.store(out + row, tl.where(tl.abs(score) < float("inf"), token, _NO_TOKEN))


def _scramble_ref(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """In place."""
    bits ^= bits >> 16
    bits *= 0x21F0AAAD
    bits ^= bits >> 15
    bits *= 0x735A2D97
    bits ^= bits >> 15
    return bits


def _noise_ref(seeds: NDArray[np.int64], positions: NDArray[np.int32], vocab: int) -> NDArray[np.float32]:
    low, high = seeds.astype(np.uint32), (seeds >> 32).astype(np.uint32)
    step = _scramble_ref(positions.astype(np.uint32))
    inner, outer = _scramble_ref(low ^ step) ^ high, _scramble_ref(high + step) ^ low
    bits = _scramble_ref(np.arange(vocab, dtype=np.uint32) + _scramble_ref(inner))
    bits ^= _scramble_ref(outer)
    uniform = torch.from_numpy(_scramble_ref(bits).astype(np.float32))
    uniform.add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_().numpy()


def _sample_ref(
    logits: torch.Tensor,
    rows: SampleRows,
    temperatures: torch.Tensor,
    seeds: torch.Tensor,
    cutoffs: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Mostly in NumPy, which can shift a uint32, and finds a maximum over ten times as fast on a CPU."""
    slots, positions = rows.slots.numpy(force=True), rows.positions.numpy(force=True)
    count = int((slots >= 0).sum())
    slots, positions, given = slots[:count], positions[:count], logits.numpy(force=True)[:count]
    least = -1e38 if cutoffs is None else cutoffs.numpy(force=True)[:count, None]
    scores, temperature = np.where(given < least, -math.inf, given), temperatures.numpy(force=True)[slots]
    if (heated := temperature > 0).any():
        warm = slice(None) if heated.all() else heated  # a slice copies nothing
        noise = _noise_ref(seeds.numpy(force=True)[slots[warm], None], positions[warm, None], given.shape[1])
        with np.errstate(over="ignore"):
            scores[warm] = scores[warm] / temperature[warm, None] + noise
    best = scores.argmax(1)  # the first NaN, if there is one
    out[:count] = torch.from_numpy(np.where(np.isfinite(scores[np.arange(count), best]), best, NO_TOKEN))


@with_reference(_sample_ref)
def sample(
    logits: torch.Tensor,
    rows: SampleRows,
    temperatures: torch.Tensor,
    seeds: torch.Tensor,
    cutoffs: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Write each row's token to `out`, or NO_TOKEN.

    `temperatures` and `seeds` go by slot, and `cutoffs` by row. Temperature 0 takes the first maximum.
    """
    count, vocab = logits.shape
    blocks = triton.cdiv(vocab, BLOCK)
    scores = logits.new_empty(count, blocks)
    best = torch.empty_like(scores, dtype=torch.int32)
    place = (rows.slots, rows.positions)
    _best_of_block[(count, blocks)](logits, scores, best, *place, temperatures, seeds, cutoffs, vocab, BLOCK)
    _best_of_row[(count,)](scores, best, out, rows.slots, blocks, triton.next_power_of_2(blocks), num_warps=1)
