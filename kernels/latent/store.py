"""Normalizes and rotates what a token leaves in the cache: its latent, and its key for the indexer."""

from typing import NamedTuple

import torch
from torch.nn import functional

from tokenbus.kernels.backend import follow_previous, gpu_of, tl, triton, with_reference
from tokenbus.kernels.gemm.fp8 import saturate
from tokenbus.kernels.latent.rope import Rope, load_rotated, partner_of, rotate, rotate_ref
from tokenbus.kernels.layout import LatentCache, Layout

EPS = 1e-6
"""Of these norms. transformers does not give them the config's `rms_norm_eps`."""
_EPS = tl.constexpr(EPS)


class LayerNorm(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor


@triton.jit
def _finite(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Attention multiplies masked latents by zero, which must give zero."""
    values = values.to(dtype)
    return tl.where(tl.abs(values.to(tl.float32)) < float("inf"), values, 0.0)


@triton.jit
def _rms_normed(source: tl.tensor, weight: tl.tensor, lane: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    values = tl.load(source + lane, lane < SIZE, 0.0).to(tl.float32)
    scale = tl.load(weight + lane, lane < SIZE, 0.0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) / SIZE + _EPS) * scale


@triton.jit
def _store_latents(
    projected: tl.tensor,
    query_latents: tl.tensor,
    latents: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    angles: tl.tensor,
    latent_norm: tl.tensor,
    query_norm: tl.tensor,
    QUERY: tl.constexpr,
    RANK: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A row's first program takes its latent, and the second its query's."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    block = tl.load(block_table + tl.maximum(slot, 0) * table_width + position // PAGE)
    follow_previous(CHAINED)
    source = projected + row * (QUERY + RANK + ROTARY)
    if tl.program_id(1) == 1:
        if query_norm is not None:
            normed = _rms_normed(source, query_norm, lane, QUERY)
            tl.store(query_latents + row * QUERY + lane, normed, lane < QUERY)
    elif slot >= 0:
        dtype: tl.constexpr = projected.dtype.element_ty
        target = latents + (block.to(tl.int64) * PAGE + position % PAGE) * (RANK + ROTARY) + lane
        latent = _rms_normed(source + QUERY, latent_norm, lane, RANK)
        key = load_rotated(source + QUERY + RANK, lane, angles, position, ROTARY, ROTARY, INTERLEAVED)
        tl.store(target, _finite(latent, dtype), lane < RANK)
        tl.store(target + RANK, _finite(key, dtype), lane < ROTARY)


def _store_ref(pages: torch.Tensor, table: torch.Tensor, layout: Layout, values: torch.Tensor) -> None:
    real, page = layout.slots >= 0, pages.shape[1]
    positions, values = layout.positions[real].long(), values[real].nan_to_num(0, 0, 0)
    if pages.dtype != values.dtype:  # PyTorch cannot index into FP8
        pages, values = pages.view(torch.int8), saturate(values).view(torch.int8)
    pages[table[layout.slots[real], positions // page], positions % page] = values


def _store_latents_ref(
    projected: torch.Tensor,
    cache: LatentCache,
    layout: Layout,
    rope: Rope,
    latent_norm: torch.Tensor,
    query_norm: torch.Tensor | None,
) -> torch.Tensor:
    width = cache.latents.shape[2]
    query, (latent, key) = projected[:, :-width], projected[:, -width:].tensor_split([len(latent_norm)], 1)
    latent = functional.rms_norm(latent, latent_norm.shape, latent_norm, EPS)
    key = rotate_ref(key[:, None], layout.positions, rope)[:, 0]
    _store_ref(cache.latents, cache.block_table, layout, torch.cat([latent, key], 1))
    return query if query_norm is None else functional.rms_norm(query, query_norm.shape, query_norm, EPS)


@with_reference(_store_latents_ref)
def store_latents(
    projected: torch.Tensor,
    cache: LatentCache,
    layout: Layout,
    rope: Rope,
    latent_norm: torch.Tensor,
    query_norm: torch.Tensor | None,
) -> torch.Tensor:
    """A row of `projected` has the query's part, the latent and the rotary key. Returns the query's part.

    With `query_norm`, that is a latent too, and is normalized.
    """
    (_, page, width), normed = cache.latents.shape, query_norm is not None
    query = projected[:, :-width]
    if normed:
        query = query.new_empty(query.shape)
    _store_latents[len(projected), 1 + normed](
        projected,
        query,
        cache.latents,
        cache.block_table,
        cache.block_table.stride(0),
        layout.slots,
        layout.positions,
        rope.angles,
        latent_norm,
        query_norm,
        QUERY=query.shape[1],
        RANK=len(latent_norm),
        PAGE=page,
        BLOCK=triton.next_power_of_2(max(width, query.shape[1] * normed)),
        **rope.constants,
        **gpu_of(projected.device).chained,
    )
    return query


@triton.jit
def _store_index_keys(
    projected: tl.tensor,
    stride: tl.tensor,
    keys: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    angles: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    block = tl.load(block_table + tl.maximum(slot, 0) * table_width + position // PAGE)
    follow_previous(CHAINED)
    if slot < 0:
        return
    inside = lane < SIZE
    values = tl.load(projected + row * stride + lane, inside, 0.0).to(tl.float32)
    values = tl.where(inside, values - tl.sum(values) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + _EPS)
    values = values * tl.load(weight + lane, inside, 0.0) + tl.load(bias + lane, inside, 0.0)
    partners = tl.gather(values, partner_of(lane, ROTARY, INTERLEAVED), 0)
    key = rotate(values, partners, lane, angles, position, ROTARY, INTERLEAVED)
    target = keys + (block.to(tl.int64) * PAGE + position % PAGE) * SIZE + lane
    tl.store(target, _finite(key, projected.dtype.element_ty), inside)


def _store_index_keys_ref(
    keys: torch.Tensor, cache: LatentCache, layout: Layout, rope: Rope, norm: LayerNorm
) -> None:
    normed = functional.layer_norm(keys, norm.weight.shape, *norm, EPS)
    rotated = rotate_ref(normed[:, None], layout.positions, rope)[:, 0]
    _store_ref(cache.index_keys, cache.block_table, layout, rotated)


@with_reference(_store_index_keys_ref)
def store_index_keys(
    keys: torch.Tensor, cache: LatentCache, layout: Layout, rope: Rope, norm: LayerNorm
) -> None:
    _, page, size = cache.index_keys.shape
    _store_index_keys[(len(keys),)](
        keys,
        keys.stride(0),
        cache.index_keys,
        cache.block_table,
        cache.block_table.stride(0),
        layout.slots,
        layout.positions,
        rope.angles,
        *norm,
        SIZE=size,
        PAGE=page,
        BLOCK=triton.next_power_of_2(size),
        num_warps=1,
        **rope.constants,
        **gpu_of(keys.device).chained,
    )
