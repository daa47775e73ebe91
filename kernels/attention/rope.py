"""All that happens between the QKV projection and attention, in one pass.

Queries and keys are normalized by head and rotated, where the model does so. Queries are rewritten in
place, or taken from another tensor, and keys and values go to their rows' places in the cache.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.gemm.fp8 import saturate
from tokenbus.kernels.layout import KVCache, Layout

_TILE = 1024
"""The lanes that a program takes. A tile's shape sets the order of a norm's sum, so it must not follow the
number of heads, which tensor parallelism changes."""


class HeadNorm(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    eps: float
    values: bool = False
    """Whether values are normalized too. They have no weight."""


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
    TURNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rotates the first TURNS lanes of each half."""
    lane = tl.arange(0, BLOCK)[None, :]
    inside = inside & (lane < HALF)
    low = tl.load(source + lane, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF + lane, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(weight + lane, lane < HALF).to(tl.float32)
        high *= scale * tl.load(weight + HALF + lane, lane < HALF).to(tl.float32)
    if angles is not None:
        cos = tl.load(angles + position * 2 * TURNS + lane, lane < TURNS, 1.0)
        sin = tl.load(angles + position * 2 * TURNS + TURNS + lane, lane < TURNS, 0.0)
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
    projected: tl.tensor,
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
    NORM_VALUES: tl.constexpr,
    PROJECTED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A part is as many of a row's heads as there are KV heads: keys, values, or some queries.

    PROJECTED is the number of heads in a row of `projected`.
    """
    GATED: tl.constexpr = PROJECTED > HEADS + 2 * KV_HEADS
    row, part = tl.program_id(0), tl.program_id(1)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    block = tl.load(block_table + tl.maximum(slot, 0) * table_width + position // PAGE)
    follow_previous(CHAINED)
    if slot < 0:
        return
    head = tl.program_id(2) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    inside = head < KV_HEADS
    source = qkv + (row.to(tl.int64) * (HEADS + 2 * KV_HEADS) + part * KV_HEADS + head) * SIZE
    index, target = part * KV_HEADS + head, source
    if GATED:
        index += tl.minimum(index, HEADS)
    else:
        index = tl.minimum(index, HEADS + head)  # Keys stand in for any values that `projected` lacks.
    if projected is not None:
        source = projected + (row.to(tl.int64) * PROJECTED + index) * SIZE
    if part < HEADS // KV_HEADS:
        if not GATED:
            _prepare_heads(
                source,
                target,
                inside,
                query_weight,
                angles,
                position,
                eps,
                SIZE // 2,
                ROTARY // 2,
                BLOCK // 2,
            )
        else:
            _prepare_gated_heads(
                source, target, inside, query_weight, angles, position, eps, SIZE, ROTARY, BLOCK
            )
    else:
        at = ((block.to(tl.int64) * KV_HEADS + head) * PAGE + position % PAGE) * SIZE
        if part == HEADS // KV_HEADS:
            if not GATED:
                _prepare_heads(
                    source,
                    keys + at,
                    inside,
                    key_weight,
                    angles,
                    position,
                    eps,
                    SIZE // 2,
                    ROTARY // 2,
                    BLOCK // 2,
                )
            else:
                _prepare_gated_heads(
                    source, keys + at, inside, key_weight, angles, position, eps, SIZE, ROTARY, BLOCK
                )
        else:
            # Attention multiplies masked values by zero, so an overflow here would outlive its request.
            lane = tl.arange(0, BLOCK)[None, :]
            value = tl.load(source + lane, inside & (lane < SIZE), 0.0)
            if NORM_VALUES:
                value = value.to(tl.float32)
                value *= tl.rsqrt(tl.sum(value * value, 1) / SIZE + eps)[:, None]
            finite = tl.abs(value.to(tl.float32)) < float("inf")
            tl.store(values + at + lane, tl.where(finite, value, 0.0), inside & (lane < SIZE))


def _turns(layout: Layout, angles: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """What to multiply a head by, and what to multiply it by with its halves swapped."""
    cos, sin = angles[layout.positions, None].chunk(2, -1)
    still = (0, (width - angles.shape[1]) // 2)
    cos, sin = functional.pad(cos, still, value=1), functional.pad(sin, still)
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
    projected: torch.Tensor | None = None,
) -> None:
    _, kv_heads, page, size = cache.keys.shape
    heads = qkv.view(qkv.shape[0], -1, size)
    given = heads if projected is None else projected.view(qkv.shape[0], -1, size)
    lacking = heads.shape[1] - given.shape[1]
    if lacking < 0:
        torch.cat([given[:, : -2 * kv_heads : 2], given[:, -2 * kv_heads :]], 1, out=heads)
    elif lacking:
        torch.cat([given, *[given[:, -kv_heads:]] * (lacking // kv_heads)], 1, out=heads)
    queries, keys, values = heads.split_with_sizes([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if norm is not None:
        queries.copy_(functional.rms_norm(queries.type_as(norm.query), [size], norm.query, norm.eps))
        keys.copy_(functional.rms_norm(keys.type_as(norm.key), [size], norm.key, norm.eps))
        if norm.values:
            values.copy_(functional.rms_norm(values, [size], None, norm.eps))
    if angles is not None:
        width = angles.shape[1] if lacking < 0 else size
        straight, crossed = layout.once(_turns, angles, width)
        rotated = heads[:, :-kv_heads, :width]
        rotated.copy_((rotated * straight).addcmul_(rotated.roll(width // 2, -1), crossed))
    if lacking == 2 * kv_heads:
        return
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
    projected: torch.Tensor | None = None,
) -> None:
    """`angles` is [positions, lanes that turn]: the cosines, then the sines. None rotates nothing.

    Given `projected`, the heads are read from there, and `qkv` gets the queries. By its width, it holds:

    - queries that are each followed by a gate, then keys and values;
    - queries and keys, which serve as the values too;
    - or queries alone, for a cache that another layer fills.

    A lane turns with the one half a head on. With gates, the lanes that turn are all at the head's start.
    """
    _, kv_heads, page, size = cache.keys.shape
    parts = qkv.shape[1] // (kv_heads * size)
    block = triton.next_power_of_2(size)
    head_block = max(_TILE // block, 1)
    projected_heads = 0 if projected is None else projected.shape[1] // size
    given_parts = parts - 2 if projected_heads == (parts - 2) * kv_heads else parts
    _rope_and_store[(len(qkv), given_parts, triton.cdiv(kv_heads, head_block))](
        qkv,
        projected,
        *cache,
        cache.block_table.stride(0),
        layout.slots,
        layout.positions,
        angles,
        *(norm or (None, None, 0.0, False)),
        PROJECTED=projected_heads,
        HEADS=(parts - 2) * kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        ROTARY=0 if angles is None else angles.shape[1],
        PAGE=page,
        HEAD_BLOCK=head_block,
        BLOCK=block,
        num_warps=2,
        **gpu_of(qkv.device).chained,
    )
