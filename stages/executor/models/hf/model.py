"""A transformers network as a `Model`, cut where a step needs it: after the embedding and before the head."""

import math
from typing import Any

import torch
from torch.nn import functional

from tokenbus.kernels.attention.paged import attention
from tokenbus.kernels.attention.paged_ref import plain_attention
from tokenbus.kernels.attention.rope import rope_and_store
from tokenbus.kernels.layout import KVCache, Layout
from tokenbus.schemas.model import ModelCard
from tokenbus.stages.executor.kv_cache.specs import CacheSpec
from tokenbus.stages.executor.models.hf.hooks import (
    PAGED,
    Unfit,
    decoder_of,
    handled_by,
    returning,
    use_attention,
)
from tokenbus.stages.executor.models.hf.introspection import Call, Introspection
from tokenbus.stages.executor.models.model import Shape

LARGEST_GPU_HEAD = 512
"""The attention kernel's scratch space has room for two parts of a head."""


class HfModel:
    def __init__(self, network: Any, card: ModelCard, dtype: torch.dtype) -> None:
        self.network, self.dtype = network, dtype
        self.device: torch.device = network.device
        self.logits_dtype = torch.promote_types(dtype, torch.float32)
        self._decoder, self._embedding = decoder_of(network), network.get_input_embeddings()
        self._token_ids = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        seen = Introspection(card.max_model_len)
        output = seen.run(network)
        use_attention(network, PAGED)
        self._output_type = type(output)
        self._calls = seen.calls
        self.shape = self._measure(card, output.last_hidden_state)
        self.cache_specs = [
            CacheSpec(self.shape.kv_heads, self.shape.head_size, call.window) for call in self._calls
        ]

    def embed(self, token_ids: torch.Tensor, hidden: torch.Tensor) -> None:
        self._token_ids = token_ids.long()[None]  # some decoders look them up again in each layer
        hidden.copy_(self._embedding(self._token_ids)[0])

    def run_layers(self, caches: list[KVCache], layout: Layout, hidden: torch.Tensor) -> None:
        """`hidden` begins as the embeddings, and ends as the last states."""
        positions = layout.positions.long()[None]
        with (
            handled_by(PagedAttention(self._calls, caches, layout)),
            returning(self._embedding, hidden[None]),
        ):
            output = self._decoder(input_ids=self._token_ids, position_ids=positions, use_cache=False)
        hidden.copy_(output.last_hidden_state[0])

    def last_states(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden

    def project(self, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        token_ids = self._token_ids.new_zeros(1, len(hidden))
        with torch.no_grad(), returning(self._decoder, self._output_type(last_hidden_state=hidden[None])):
            output = self.network(input_ids=token_ids, use_cache=False)
        logits.copy_(output.logits[0, :, : self.shape.vocab_size])

    def _measure(self, card: ModelCard, states: torch.Tensor) -> Shape:
        calls, hidden = self._calls, states.shape[-1]
        embedded = self._embedding(self._token_ids).shape[-1]
        if states.dim() != 3 or embedded != hidden or card.hidden_size not in (0, hidden):
            raise Unfit("has embeddings and last states that are not both of its hidden size")
        heads, kv_heads = calls[0].heads, math.lcm(*(call.kv_heads for call in calls))
        size = max(16, *(-(-max(call.key_size, call.value_size) // 8) * 8 for call in calls))
        if self.device.type == "cuda" and size > LARGEST_GPU_HEAD:
            raise Unfit(f"has heads of size {size}, and the GPU's kernel takes up to {LARGEST_GPU_HEAD}")

        # Nothing is fused, so a layer holds several of its widest products at once, for each expert in use.
        matrices = [matrix.shape[-2:] for matrix in self._decoder.parameters() if matrix.dim() > 1]
        widest = max(
            width for sizes in matrices for width in sizes if width < card.vocab_size or width == hidden
        )
        experts = getattr(self._decoder.config, "num_experts_per_tok", None)
        step = 4 * widest * (experts if isinstance(experts, int) else 1) + 4 * (heads + 2 * kv_heads) * size
        if any(call.cap for call in calls):
            step += 6 * card.max_model_len  # masks and scores
        return Shape(card.vocab_size, hidden, heads, kv_heads, size, step)


class PagedAttention:
    """Answers a network's calls to attention from the paged cache, for one step.

    The kernels have one shape for all layers and one scale. So heads are padded with zeros, KV heads are
    repeated where a layer has fewer, and queries take the rest of the model's scale.
    """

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
            mixed = plain_attention(qkv, cache, self._layout, call.window, call.cap)
        else:
            mixed = attention(qkv, cache, self._layout, call.window)
        return mixed.view(1, -1, call.heads, size)[..., : call.value_size].to(value.dtype).contiguous()


def _fit(part: torch.Tensor, heads: int, size: int) -> torch.Tensor:
    part = part[0].transpose(0, 1)
    if part.shape[1] < heads:
        part = part.repeat_interleave(heads // part.shape[1], 1)
    return functional.pad(part, (0, size - part.shape[2])) if part.shape[2] < size else part
