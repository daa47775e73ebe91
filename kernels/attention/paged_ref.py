"""The PyTorch reference of `paged.attention`. It gathers pages, and attends like sequences together."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.nn import functional

from tokenbus.kernels.layout import KVCache, Layout

KEYS_AT_ONCE = 32768
PLAIN_QUERIES_AT_ONCE = 128


class Batch(NamedTuple):
    """Sequences with equally many rows in this step, their keys padded to the longest."""

    sequences: int
    rows: torch.Tensor
    pages: torch.Tensor
    """By sequence, KV head and position, in a cache seen as a list of one head's pages."""
    mask: torch.Tensor
    """[sequences, 1, tokens, keys]: 0 where a key is visible, and minus infinity elsewhere."""


def attention(
    qkv: torch.Tensor, cache: KVCache, layout: Layout, window: int, sinks: torch.Tensor | None = None
) -> torch.Tensor:
    if sinks is not None:
        return plain_attention(qkv, cache, layout, window, sinks=sinks)
    _, kv_heads, page, size = cache.keys.shape
    queries = qkv[:, : -2 * kv_heads * size]
    batches = layout.once(_batches, cache.block_table, kv_heads, page, window, qkv.dtype)
    if batches and batches[0].rows.shape[0] == qkv.shape[0]:  # all rows, in order
        return _attend(queries, cache, batches[0])
    out = qkv.new_zeros(queries.shape)
    for batch in batches:
        out.index_copy_(0, batch.rows, _attend(queries.index_select(0, batch.rows), cache, batch))
    return out


def _attend(queries: torch.Tensor, cache: KVCache, batch: Batch) -> torch.Tensor:
    (count, _, tokens, _), (_, kv_heads, _, size) = batch.mask.shape, cache.keys.shape
    query = queries.type_as(batch.mask)
    keys, values = _gather(cache.keys, batch), _gather(cache.values, batch)
    if tokens == 1:  # the heads that share keys stand in for tokens, and read them once
        query = query.view(count, kv_heads, -1, size)
        mixed = functional.scaled_dot_product_attention(query, keys, values, batch.mask)
    else:
        query = query.view(count, tokens, -1, size).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(query, keys, values, batch.mask, enable_gqa=True)
        mixed = mixed.transpose(1, 2)
    return mixed.reshape(queries.shape).type_as(queries)


def plain_attention(
    qkv: torch.Tensor,
    cache: KVCache,
    layout: Layout,
    window: int,
    cap: float = 0,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """For what PyTorch does not fuse. `cap` squashes scores as Gemma 2 does, and has no kernel on a GPU."""
    _, kv_heads, page, size = cache.keys.shape
    queries = qkv[:, : -2 * kv_heads * size]
    out = qkv.new_zeros(queries.shape)
    for batch in layout.once(_batches, cache.block_table, kv_heads, page, window, qkv.dtype):
        keys, values = _gather(cache.keys, batch), _gather(cache.values, batch)
        all_rows = torch.split(batch.rows.view(batch.sequences, -1), PLAIN_QUERIES_AT_ONCE, 1)
        for rows, mask in zip(all_rows, torch.split(batch.mask, PLAIN_QUERIES_AT_ONCE, 2), strict=True):
            query = queries[rows].to(keys.dtype).view(*rows.shape, kv_heads, -1, size)
            scores = torch.einsum("sthgd,shkd->shgtk", query, keys).div_(math.sqrt(size) * (cap or 1))
            scores = (scores.tanh_().mul_(cap) if cap else scores).add_(mask[:, None])
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(kv_heads, -1, 1, 1).expand_as(scores[..., :1])], -1)
            shares = scores.softmax(-1)[..., : keys.shape[2]]
            out[rows] = torch.einsum("shgtk,shkd->sthgd", shares, values).flatten(2).to(out.dtype)
    return out


def _gather(part: torch.Tensor, batch: Batch) -> torch.Tensor:
    """[sequences, KV heads, positions, head size]"""
    pages = part.flatten(0, 1).index_select(0, batch.pages)
    return pages.view(batch.sequences, part.shape[1], -1, part.shape[3]).type_as(batch.mask)


def _batches(
    layout: Layout, table: torch.Tensor, kv_heads: int, page: int, window: int, dtype: torch.dtype
) -> list[Batch]:
    batches, device, dtype = [], layout.slots.device, torch.promote_types(dtype, torch.float32)
    for group in _groups(layout):
        rows = torch.tensor(group, device=device)
        positions = layout.positions[rows]
        first = max(int(positions.min()) - window + 1, 0) // page if window else 0
        end = int(positions.max()) // page + 1
        blocks = table[layout.slots[rows[:, 0]], first:end]
        pages = blocks[:, None, :] * kv_heads + torch.arange(kv_heads, device=device)[:, None]
        behind = positions[:, None, :, None] - torch.arange(first * page, end * page, device=device)
        hidden = (behind < 0) | (behind >= (window or math.inf))
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
        batches.append(Batch(len(group), rows.flatten(), pages.flatten(), mask))
    return batches


def _groups(layout: Layout) -> list[list[list[int]]]:
    """A prefill chunk goes alone. Decode rows go together when their lengths are alike, to bound padding."""
    decodes, slots = int(layout.sizes[0]), layout.slots.tolist()
    alike: dict[int, list[list[int]]] = defaultdict(list)
    for row, position in enumerate(layout.positions[:decodes].tolist()):
        alike[max(position.bit_length(), 8)].append([row])
    groups = []
    for bits, members in alike.items():
        most = max(KEYS_AT_ONCE >> bits, 1)
        groups += [members[start : start + most] for start in range(0, len(members), most)]
    chunks: dict[int, list[int]] = defaultdict(list)
    for row in range(decodes, len(slots)):
        chunks[slots[row]].append(row)
    return groups + [[chunk] for slot, chunk in chunks.items() if slot >= 0]
