"""Multi-head latent attention, and the indexer that makes it sparse.

The cache keeps one latent a token, from which `kv_b_proj` could make each head's key and value. Instead, its
key half is absorbed into the queries, and its value half is applied to each head's mix of latents.
"""

import math
from typing import Any

import torch

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.latent.attention import Queries, latent_attention
from tokenbus.kernels.latent.head_matmul import head_matmul
from tokenbus.kernels.latent.indexer import choose_keys
from tokenbus.kernels.latent.rope import Rope
from tokenbus.kernels.latent.store import LayerNorm, store_index_keys, store_latents
from tokenbus.kernels.layout import LatentCache, Layout
from tokenbus.stages.executor.kv_cache.specs import CacheSpec
from tokenbus.stages.executor.layers.linear import Linear
from tokenbus.stages.executor.layers.quantization import WeightLoader
from tokenbus.stages.executor.parallel.sharding import Sharding

INDEX_PROJECTIONS = ("self_attn.indexer.wk", "self_attn.indexer.weights_proj")
"""One product, whose second part checkpoints keep in 16 bits. `--quantization fp8` leaves both alone."""
_CHOSEN = "chosen keys"


def _softmax_scale(config: Any) -> float:
    """YaRN's `mscale_all_dim` sharpens the whole of a score, and not only its rotated part."""
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    return float(scale)


class LatentUp(Linear):
    """`kv_b_proj`, as a matrix for each head's key and one for its value."""

    def __init__(self, rank: int, heads: int, key_size: int, value_size: int) -> None:
        super().__init__(rank, {"self_attn.kv_b_proj": heads * (key_size + value_size)})
        self.heads, self.key_size, self.value_size = heads, key_size, value_size

    def shard(self, sharding: Sharding) -> None:
        """Every rank attends with all heads, since they share one cache."""

    def load(self, loader: WeightLoader, prefix: str) -> None:
        """In the model's type, however it is stored."""
        weight = loader.weights.get(f"{prefix}.self_attn.kv_b_proj.weight", self.width, self.inputs)
        keys, values = weight.view(self.heads, -1, self.inputs).tensor_split([self.key_size], 1)
        self._keys, self._values = keys.mT.contiguous(), values.contiguous()

    def absorb(self, queries: torch.Tensor) -> torch.Tensor:
        """Queries that meet a latent as these would meet its key."""
        return head_matmul(queries, self._keys)

    def expand(self, latents: torch.Tensor) -> torch.Tensor:
        """Each head's value of its own latent."""
        return head_matmul(latents, self._values)


class LatentAttention:
    """It attends to the positions that the step's latest indexer chose, or to all if there is none."""

    def __init__(self, config: Any, *, interleaved: bool) -> None:
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        rank, rotary, query_rank = config.kv_lora_rank, config.qk_rope_head_dim, config.q_lora_rank
        if min(rank, rotary, config.qk_nope_head_dim, config.v_head_dim) < 1 or rotary % 2:
            raise StartupError("config.json gives latent attention impossible sizes. Correct it.")
        queries = heads * (config.qk_nope_head_dim + rotary)
        first = {"self_attn.q_a_proj": query_rank} if query_rank else {"self_attn.q_proj": queries}
        self.down = Linear(hidden, first | {"self_attn.kv_a_proj_with_mqa": rank + rotary}, bias)
        self.query_up = Linear(query_rank, {"self_attn.q_b_proj": queries}) if query_rank else None
        self.up = LatentUp(rank, heads, config.qk_nope_head_dim, config.v_head_dim)
        self.out = Linear(heads * config.v_head_dim, {"self_attn.o_proj": hidden}, bias)
        self.cache_spec = CacheSpec(1, rank, rotary_size=rotary)
        self.activations = 2 * self.down.width + queries + self.out.inputs
        self._interleaved, self._scale = interleaved, _softmax_scale(config)

    def _linears(self) -> list[Linear]:
        return [part for part in vars(self).values() if isinstance(part, Linear)]

    @property
    def parameters(self) -> int:
        return sum(linear.parameters for linear in self._linears())

    def load(self, loader: WeightLoader, prefix: str) -> None:
        for linear in self._linears():
            linear.load(loader, prefix)
        weights, module, rank = loader.weights, f"{prefix}.self_attn", self.cache_spec.head_size
        self._latent_norm = weights.get(f"{module}.kv_a_layernorm.weight", rank)
        self._query_norm = (
            weights.get(f"{module}.q_a_layernorm.weight", self.query_up.inputs) if self.query_up else None
        )

    def store(self, x: torch.Tensor, cache: LatentCache, layout: Layout, angles: torch.Tensor) -> None:
        """Only write what the rows leave in the cache."""
        self._store_latents(x, cache, layout, angles)

    def _store_latents(
        self, x: torch.Tensor, cache: LatentCache, layout: Layout, angles: torch.Tensor
    ) -> torch.Tensor:
        rope = Rope(angles, self._interleaved)
        return store_latents(self.down(x), cache, layout, rope, self._latent_norm, self._query_norm)

    def add_to(
        self,
        residual: torch.Tensor,
        x: torch.Tensor,
        cache: LatentCache,
        layout: Layout,
        angles: torch.Tensor,
    ) -> None:
        query, rope = self._store_latents(x, cache, layout, angles), Rope(angles, self._interleaved)
        chosen = self._choose(x, query, cache, layout, angles)
        heads = (self.query_up(query) if self.query_up else query).view(len(x), self.up.heads, -1)
        plain, rotary = heads.tensor_split([self.up.key_size], 2)
        queries = Queries(self.up.absorb(plain), rotary)
        mixed = latent_attention(queries, cache, layout, rope, self._scale, chosen)
        self.out.add_to(residual, self.up.expand(mixed).flatten(1))

    def _choose(
        self, x: torch.Tensor, query: torch.Tensor, cache: LatentCache, layout: Layout, angles: torch.Tensor
    ) -> torch.Tensor | None:
        return layout.handed_on.get(_CHOSEN)


class IndexedLatentAttention(LatentAttention):
    """With an indexer of its own. Only the order of its scores matters, so they are left unscaled."""

    def __init__(self, config: Any, *, index_interleaved: bool) -> None:
        super().__init__(config, interleaved=True)
        heads, size = config.index_n_heads, config.index_head_dim
        if min(heads, config.index_topk, config.q_lora_rank or 0) < 1 or size < config.qk_rope_head_dim:
            raise StartupError("config.json gives the indexer impossible sizes. Correct it.")
        outputs = dict(zip(INDEX_PROJECTIONS, (size, heads), strict=True))
        self.index_keys = Linear(config.hidden_size, outputs)
        self.index_queries = Linear(config.q_lora_rank, {"self_attn.indexer.wq_b": heads * size})
        self.cache_spec = self.cache_spec._replace(index_size=size)
        self.top_k, self._index_interleaved = config.index_topk, index_interleaved
        self.activations += self.index_queries.width + 4 * self.top_k  # This choice and the last, in int32.

    def load(self, loader: WeightLoader, prefix: str) -> None:
        super().load(loader, prefix)
        names = (f"{prefix}.self_attn.indexer.k_norm.{part}" for part in LayerNorm._fields)
        self._key_norm = LayerNorm(*(loader.weights.get(name, self.cache_spec.index_size) for name in names))

    def store(self, x: torch.Tensor, cache: LatentCache, layout: Layout, angles: torch.Tensor) -> None:
        super().store(x, cache, layout, angles)
        self._store_keys(x, cache, layout, Rope(angles, self._index_interleaved))

    def _store_keys(self, x: torch.Tensor, cache: LatentCache, layout: Layout, rope: Rope) -> torch.Tensor:
        """Returns the weights of the indexer's heads, which the same product gives."""
        keys, weights = self.index_keys(x).tensor_split([self.cache_spec.index_size], 1)
        store_index_keys(keys, cache, layout, rope, self._key_norm)
        return weights

    def _choose(
        self, x: torch.Tensor, query: torch.Tensor, cache: LatentCache, layout: Layout, angles: torch.Tensor
    ) -> torch.Tensor:
        rope = Rope(angles, self._index_interleaved)
        weights = self._store_keys(x, cache, layout, rope)
        queries = self.index_queries(query).view(*weights.shape, -1)
        layout.handed_on[_CHOSEN] = choose_keys(queries, weights, cache, layout, rope, self.top_k)
        return layout.handed_on[_CHOSEN]
