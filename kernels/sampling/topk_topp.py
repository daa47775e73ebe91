"""Min-p, top-k and top-p, in that order, as one number a row: the lowest logit that may be sampled.

Nothing is sorted. A bisection finds the value, and the maxima of the row's tiles let each round skip
most of them. Logits that tie with it are kept.
"""

import math
from typing import NamedTuple

import torch

from tokenbus.kernels.backend import tl, triton, with_reference

TILE = 128
TILES_AT_ONCE = 32
_NEGLIGIBLE = tl.constexpr(28.0)
"""A whole vocabulary of tokens e**28 times less likely than the first is lost in float32's rounding."""


class Filters(NamedTuple):
    """Each tensor has one entry a slot."""

    temperature: torch.Tensor
    """0 is greedy, and needs no cutoff."""
    min_p: torch.Tensor
    top_k: torch.Tensor
    """0 is off."""
    top_p: torch.Tensor


@triton.jit
def _load_tiles(
    values: tl.tensor, vocab: tl.tensor, tile: tl.tensor, wanted: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    at = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    loaded = tl.load(values + at, wanted[:, None] & (at < vocab), float("-inf"))
    return tl.where(loaded == loaded, loaded, float("-inf"))


@triton.jit
def _tile_maxima(
    logits: tl.tensor, maxima: tl.tensor, vocab: tl.tensor, TILE: tl.constexpr, AT_ONCE: tl.constexpr
) -> None:
    row, count = tl.program_id(0).to(tl.int64), tl.cdiv(vocab, TILE)
    tile = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    values = _load_tiles(logits + row * vocab, vocab, tile, tile < count, TILE)
    tl.store(maxima + row * count + tile, tl.max(values, 1), tile < count)


@triton.jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    middle = low * 0.5 + high * 0.5
    return tl.where(middle > low, middle, high)


@triton.jit
def _kth_greatest(values: tl.tensor, low: tl.tensor, high: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Or `low`, if that is higher. Each round moves an end onto a real value, so rounds are few."""
    while low < high:
        kept = values >= _between(low, high)
        if tl.sum(kept.to(tl.int32)) >= k:
            low = tl.min(tl.where(kept, values, float("inf")))
        else:
            high = tl.max(tl.where(kept, float("-inf"), values))
    return low


@triton.jit
def _weigh(
    values: tl.tensor,
    vocab: tl.tensor,
    maxima: tl.tensor,
    tiles: tl.tensor,
    level: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """The weight of the values from `level` up, the least of them, and the greatest of the others.

    A value weighs exp(sharpness * (value - top)), so a sharpness of 0 counts them. Only the tiles that
    reach the level are read, by way of a list in the scratch `tiles`.
    """
    reach = (maxima >= level).to(tl.int32)
    tl.debug_barrier()
    tl.store(tiles + tl.cumsum(reach) - 1, tl.arange(0, maxima.shape[0]), reach != 0)
    tl.debug_barrier()
    count = tl.sum(reach)
    weight = tl.zeros([AT_ONCE, TILE], tl.float32)
    above, below = weight + float("inf"), weight + tl.max(tl.where(reach != 0, float("-inf"), maxima))
    for first in range(0, count, AT_ONCE):
        entry = first + tl.arange(0, AT_ONCE)
        loaded = _load_tiles(values, vocab, tl.load(tiles + entry, entry < count, 0), entry < count, TILE)
        kept = loaded >= level
        weight += tl.where(kept, tl.exp(sharpness * (tl.where(kept, loaded, top) - top)), 0.0)
        above = tl.minimum(above, tl.where(kept, loaded, float("inf")))
        below = tl.maximum(below, tl.where(kept, float("-inf"), loaded))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _cutoffs(
    logits: tl.tensor,
    all_maxima: tl.tensor,
    all_tiles: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    vocab: tl.tensor,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    temperature = tl.load(temperatures + slot, slot >= 0, 0.0)
    level = tl.full([], -1e38, tl.float32)
    if temperature > 0:
        count, tile = tl.cdiv(vocab, TILE), tl.arange(0, BLOCK)
        values, tiles = logits + row * vocab, all_tiles + row * count
        maxima = tl.load(all_maxima + row * count + tile, tile < count, float("-inf"))
        top = tl.minimum(tl.max(maxima), 1e38)
        min_p, top_k, top_p = tl.load(min_ps + slot), tl.load(top_ks + slot), tl.load(top_ps + slot)
        if min_p > 0:
            level = tl.maximum(level, top + temperature * tl.log(min_p))
        for by_mass in range(2):
            if tl.where(by_mass == 1, top_p < 1, top_k > 0):
                sharpness, needed = by_mass / temperature, top_k.to(tl.float32)
                if by_mass == 1:
                    level = tl.maximum(level, top - temperature * _NEGLIGIBLE)
                    mass, level, _ = _weigh(
                        values, vocab, maxima, tiles, level, top, sharpness, TILE, AT_ONCE
                    )
                    needed = mass * top_p
                else:  # the maxima are some of the values, so their answer cannot be above the true one
                    level = _kth_greatest(maxima, level, top, top_k)
                high = top
                while level < high:
                    weight, above, below = _weigh(
                        values, vocab, maxima, tiles, _between(level, high), top, sharpness, TILE, AT_ONCE
                    )
                    level = tl.where(weight >= needed, above, level)
                    high = tl.where(weight >= needed, high, below)
    tl.store(out + row, level)


def _cutoffs_ref(logits: torch.Tensor, slots: torch.Tensor, filters: Filters) -> torch.Tensor:
    out = logits.new_full([len(logits)], -1e38)
    settings = zip(slots.tolist(), *(column[slots].tolist() for column in filters), strict=True)
    for row, (slot, temperature, min_p, top_k, top_p) in enumerate(settings):
        if slot < 0 or temperature == 0:
            continue
        kept = logits[row].nan_to_num(-math.inf, 1e38, -math.inf)
        if min_p > 0:
            kept = kept[kept >= kept.max() + temperature * math.log(min_p)]
        if 0 < top_k < len(kept):
            kept = kept[kept >= kept.topk(top_k).values[-1]]
        if top_p < 1:
            kept = kept.sort(descending=True).values
            mass = (kept.double() / temperature).softmax(0).cumsum(0)
            kept = kept[: int((mass < top_p).sum()) + 1]
        out[row] = kept.min()
    return out


@with_reference(_cutoffs_ref)
def cutoffs(logits: torch.Tensor, slots: torch.Tensor, filters: Filters) -> torch.Tensor:
    rows, vocab = logits.shape
    count = triton.cdiv(vocab, TILE)
    maxima, out = logits.new_empty(rows, count), logits.new_empty(rows)
    tiles = torch.empty_like(maxima, dtype=torch.int32)
    _tile_maxima[(rows, triton.cdiv(count, TILES_AT_ONCE))](logits, maxima, vocab, TILE, TILES_AT_ONCE)
    block = triton.next_power_of_2(count)
    _cutoffs[(rows,)](
        logits, maxima, tiles, out, slots, *filters, vocab, TILE, TILES_AT_ONCE, block, num_warps=8
    )
    return out
