"""Answers a network's calls to attention from the paged cache, for one step.

The kernels have one shape for all layers and one scale. So heads are padded with zeros, KV heads are repeated
where a layer has fewer, and queries take the rest of the model's scale.
"""

import math
from typing import Any

import torch
from torch.nn import functional

from tokenbus.kernels.attention import attention
from tokenbus.kernels.attention_twin import capped_attention
from tokenbus.kernels.layout import KVCache, Layout
from tokenbus.kernels.rope import rope_and_store
from tokenbus.stages.executor.models.generic.survey import Call


class PagedAttention:
    def __init__(self, calls: list[Call], caches: list[KVCache], layout: Layout) -> None:
        self._layers = zip(calls, caches, strict=True)
        self._layout = layout

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any
    ) -> torch.Tensor:
        """From [1, heads, rows, size], already rotated, to [1, rows, heads, size]."""
        call, cache = next(self._layers)
        kv_heads, size = cache.keys.shape[1], cache.keys.shape[3]
        if not math.isclose(rest := call.scale * math.sqrt(size), 1):
            query = query * rest
        parts = [_fit(query, call.heads, size), _fit(key, kv_heads, size), _fit(value, kv_heads, size)]
        qkv = torch.cat(parts, 1).to(cache.keys.dtype).flatten(1).contiguous()
        rope_and_store(qkv, cache, self._layout, None, None)
        if call.cap:
            mixed = capped_attention(qkv, cache, self._layout, call.window, call.cap)
        else:
            mixed = attention(qkv, cache, self._layout, call.window)
        return mixed.view(1, -1, call.heads, size)[..., : call.value_size].to(value.dtype).contiguous()


def _fit(part: torch.Tensor, heads: int, size: int) -> torch.Tensor:
    part = part[0].transpose(0, 1)
    if part.shape[1] < heads:
        part = part.repeat_interleave(heads // part.shape[1], 1)
    return functional.pad(part, (0, size - part.shape[2])) if part.shape[2] < size else part
