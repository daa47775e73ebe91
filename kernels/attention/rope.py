"""All that happens between the QKV projection and attention, in one pass.

Queries and keys are normalized by head and rotated, where the model does so. Queries are rewritten in
place, or parted from their gates, and keys and values go to their rows' places in the cache.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.gemm.fp8 import saturate
from tokenbus.kernels.layout import KVCache, Layout


class HeadNorm(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    eps: float


@triton.jit
def _prepare_heads(
    source: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    weight: tl.tensor,
    angles: tl.tensor,
    position: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.arange(0, BLOCK)[None, :]
    inside = inside & (lane < HALF)
    low = tl.load(source + lane, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF + lane, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(weight + lane, lane < HALF).to(tl.float32)
        high *= scale * tl.load(weight + HALF + lane, lane < HALF).to(tl.float32)
    if angles is not None:
        cos = tl.load(angles + position * 2 * HALF + lane, lane < HALF)
        sin = tl.load(angles + position * 2 * HALF + HALF + lane, lane < HALF)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target + lane, low, inside)
    tl.store(target + HALF + lane, high, inside)


@triton.jit
def _prepare_gated_heads(
    source: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    weight: tl.tensor,
    angles: tl.tensor,
    position: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rotates only the first ROTARY lanes. It reads those twice, so it cannot work in place."""
    HALF: tl.constexpr = ROTARY // 2
    lane = tl.arange(0, BLOCK)[None, :]
    partner, turns = lane % HALF + (1 - lane // HALF) * HALF, lane < ROTARY
    own = tl.load(source + lane, inside & (lane < SIZE), 0.0).to(tl.float32)
    other = tl.load(source + partner, inside & turns, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / SIZE + eps)[:, None]
        own *= scale * tl.load(weight + lane, lane < SIZE).to(tl.float32)
        other *= scale * tl.load(weight + partner, turns, 0.0).to(tl.float32)
    cos = tl.load(angles + position * ROTARY + lane % HALF, turns, 1.0)
    sin = tl.load(angles + position * ROTARY + HALF + lane % HALF, turns, 0.0)
    tl.store(target + lane, own * cos + tl.where(lane < HALF, -other, other) * sin, inside & (lane < SIZE))


@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    gated: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    angles: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes as many of a row's heads as there are KV heads: keys, values, or some queries."""
    row, part = tl.program_id(0), tl.program_id(1)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    block = tl.load(block_table + tl.maximum(slot, 0) * table_width + position // PAGE)
    follow_previous(CHAINED)
    if slot < 0:
        return
    head = tl.arange(0, HEAD_BLOCK)[:, None]
    inside = head < KV_HEADS
    source = qkv + (row.to(tl.int64) * (HEADS + 2 * KV_HEADS) + part * KV_HEADS + head) * SIZE
    if gated is not None:
        index, target = part * KV_HEADS + head, source
        source = gated + (row.to(tl.int64) * 2 * (HEADS + KV_HEADS) + index + tl.minimum(index, HEADS)) * SIZE
    if part < HEADS // KV_HEADS:
        if gated is None:
            _prepare_heads(source, source, inside, query_weight, angles, position, eps, SIZE // 2, BLOCK // 2)
        else:
            _prepare_gated_heads(
                source, target, inside, query_weight, angles, position, eps, SIZE, ROTARY, BLOCK
            )
    else:
        at = ((block.to(tl.int64) * KV_HEADS + head) * PAGE + position % PAGE) * SIZE
        if part == HEADS // KV_HEADS:
            if gated is None:
                _prepare_heads(
                    source, keys + at, inside, key_weight, angles, position, eps, SIZE // 2, BLOCK // 2
                )
            else:
                _prepare_gated_heads(
                    source, keys + at, inside, key_weight, angles, position, eps, SIZE, ROTARY, BLOCK
                )
        else:
            # Attention multiplies masked values by zero, so an overflow here would outlive its request.
            lane = tl.arange(0, BLOCK)[None, :]
            value = tl.load(source + lane, inside & (lane < SIZE))
            finite = tl.abs(value.to(tl.float32)) < float("inf")
            tl.store(values + at + lane, tl.where(finite, value, 0.0), inside & (lane < SIZE))


def _turns(layout: Layout, angles: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What to multiply a head by, and what to multiply it by with its halves swapped."""
    cos, sin = angles[layout.positions, None].chunk(2, -1)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _places(layout: Layout, table: torch.Tensor, kv_heads: int, page: int) -> torch.Tensor:
    """Where each real row's heads go, in a cache seen as a list of heads."""
    real = layout.slots >= 0
    positions = layout.positions[real, None].long()
    blocks = table[layout.slots[real, None], positions // page].long()
    heads = torch.arange(kv_heads, device=blocks.device)
    return ((blocks * kv_heads + heads) * page + positions % page).flatten()


def _rope_and_store_ref(
    qkv: torch.Tensor,
    cache: KVCache,
    layout: Layout,
    angles: torch.Tensor | None,
    norm: HeadNorm | None,
    gated: torch.Tensor | None = None,
) -> None:
    _, kv_heads, page, size = cache.keys.shape
    heads = qkv.view(qkv.shape[0], -1, size)
    if gated is not None:
        given = gated.view(qkv.shape[0], -1, size)
        torch.cat([given[:, : -2 * kv_heads : 2], given[:, -2 * kv_heads :]], 1, out=heads)
    queries, keys, values = heads.split_with_sizes([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if norm is not None:
        queries.copy_(functional.rms_norm(queries.type_as(norm.query), [size], norm.query, norm.eps))
        keys.copy_(functional.rms_norm(keys.type_as(norm.key), [size], norm.key, norm.eps))
    if angles is not None:
        straight, crossed = layout.once(_turns, angles)
        rotated = heads[:, :-kv_heads, : angles.shape[1]]
        rotated.copy_((rotated * straight).addcmul_(rotated.roll(angles.shape[1] // 2, -1), crossed))
    places = layout.once(_places, cache.block_table, kv_heads, page)
    for part, new in ((cache.keys, keys), (cache.values, values)):
        rows = new.nan_to_num(0, 0, 0).view(-1, size)
        real = rows if rows.shape[0] == places.shape[0] else rows[: places.shape[0]]
        if part.dtype != real.dtype:  # PyTorch cannot index into FP8
            part, real = part.view(torch.int8), saturate(real).view(torch.int8)
        part.view(-1, size).index_copy_(0, places, real)


@with_reference(_rope_and_store_ref)
def rope_and_store(
    qkv: torch.Tensor,
    cache: KVCache,
    layout: Layout,
    angles: torch.Tensor | None,
    norm: HeadNorm | None,
    gated: torch.Tensor | None = None,
) -> None:
    """`angles` is [positions, head size]: the cosines, then the sines. None rotates nothing.

    `gated` is a projection in which each query is followed by its gate. The heads are then read from there,
    and `qkv` gets the queries. Its `angles` may be narrower, and rotate only the start of each head.
    """
    _, kv_heads, page, size = cache.keys.shape
    parts = qkv.shape[1] // (kv_heads * size)
    head_block, block = triton.next_power_of_2(kv_heads), triton.next_power_of_2(size)
    _rope_and_store[(len(qkv), parts)](
        qkv,
        gated,
        *cache,
        cache.block_table.stride(0),
        layout.slots,
        layout.positions,
        angles,
        *(norm or (None, None, 0.0)),
        HEADS=(parts - 2) * kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        ROTARY=0 if angles is None else angles.shape[1],
        PAGE=page,
        HEAD_BLOCK=head_block,
        BLOCK=block,
        num_warps=min(max(head_block * block // 512, 1), 8),
        **gpu_of(qkv.device).chained,
    )
