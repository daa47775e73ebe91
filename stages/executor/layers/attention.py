"""Grouped-query attention over the paged KV cache, and its rotary position embedding."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenbus.kernels.attention.paged import attention
from tokenbus.kernels.attention.rope import HeadNorm, rope_and_store
from tokenbus.kernels.gates import gate_heads
from tokenbus.kernels.layout import KVCache, Layout
from tokenbus.stages.executor.kv_cache.specs import CacheSpec
from tokenbus.stages.executor.layers.linear import Linear
from tokenbus.stages.executor.layers.norm import read_norm, widened
from tokenbus.stages.executor.layers.quantization import WeightLoader
from tokenbus.stages.executor.parallel.sharding import Sharding, Shares
from tokenbus.stages.executor.weights import ALL

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")
"""The others change their frequencies as a sequence grows, which would void its cached keys."""


def head_size_of(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def window_of(config: Any, index: int) -> int:
    """For a config with `layer_types`."""
    return int(config.sliding_window or 0) if config.layer_types[index] == "sliding_attention" else 0


def rope_of(config: Any, layer_type: str | None) -> dict[str, Any]:
    """`layer_type` is for a config that has a RoPE for each."""
    return dict(config.rope_parameters[layer_type] if layer_type else config.rope_parameters)


def rope_angles(config: Any, max_len: int, layer_type: str | None = None) -> torch.Tensor:
    """[positions, the lanes of a head that turn]: the cosines, then the sines."""
    rope, config = rope_of(config, layer_type), config.per_layer_config[layer_type] if layer_type else config
    size = int(head_size_of(config) * (rope.get("partial_rotary_factor") or 1))
    if rope["rope_type"] == "default":
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    frequencies = frequencies[: size // 2]  # Proportional RoPE pads them with zeros.
    turns = torch.arange(max_len, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([turns.cos(), turns.sin()], 1) * scale


class Attention:
    def __init__(
        self,
        config: Any,
        *,
        window: int = 0,
        rotary: bool = True,
        qk_norm: bool = False,
        zero_centered: bool = False,
        gated: bool = False,
        value_norm: bool = False,
        projections: str = "qkv",
        scaled: bool = True,
        sinks: bool = False,
        qkv_bias: bool = False,
        out_bias: bool = False,
    ) -> None:
        """With `gated`, the query projection also gives each head a sigmoid gate on its output.

        `value_norm`, and scores that are not `scaled` by the head's size, need `qk_norm`. With the
        `projections` "qk", the keys' serves for the values too. With "q", it reads another layer's cache.
        """
        hidden, size = config.hidden_size, head_size_of(config)
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        widths = {"q": queries * (1 + gated), "k": keys, "v": keys}
        self.qkv = Linear(hidden, {f"self_attn.{part}_proj": widths[part] for part in projections}, qkv_bias)
        self.out = Linear(queries, {"self_attn.o_proj": hidden}, out_bias)
        self.cache_spec = CacheSpec(config.num_key_value_heads, size, window)
        self.parameters = self.qkv.parameters + self.out.parameters
        self._rotary, self._qk_norm, self._eps = rotary, qk_norm, config.rms_norm_eps
        self._heads_width = queries + 2 * keys
        self.activations = self.qkv.width * (self.qkv.width != self._heads_width)
        self._zero_centered, self._gated = zero_centered, gated
        self._value_norm, self._scaled, self._has_sinks = value_norm, scaled, sinks
        self._head_norm: HeadNorm | None = None
        self._sinks: torch.Tensor | None = None
        self._own_heads = ALL
        self._shares: Shares | None = None

    def shard(self, sharding: Sharding) -> None:
        """Attend with this rank's heads, and cache only their keys and values."""
        spec = self.cache_spec
        self.out.shard(sharding)
        if (groups := sharding.head_groups(spec.kv_heads, spec.head_size)) == 1:
            self.qkv.shard(sharding)
            return
        self.qkv.narrow(sharding.of_heads(list(self.qkv.outputs.values()), groups))
        self.cache_spec = spec._replace(kv_heads=spec.kv_heads // groups)
        self._heads_width //= groups
        [self._own_heads] = sharding.of_heads([self.out.inputs // spec.head_size], groups).own
        self._shares = sharding.of_heads([self.out.inputs], groups)

    def load(self, loader: WeightLoader, prefix: str) -> None:
        self.qkv.load(loader, prefix)
        self.out.load(loader, prefix)
        if self._qk_norm:
            parts, size = "qk" if len(self.qkv.outputs) > 1 else "qq", self.cache_spec.head_size
            names = (f"{prefix}.self_attn.{part}_norm" for part in parts)
            query, key = (
                read_norm(loader.weights, name, size, zero_centered=self._zero_centered) for name in names
            )
            if not self._scaled:  # The kernels divide by this.
                query = widened(query) * size**0.5
            self._head_norm = HeadNorm(query, key, self._eps, self._value_norm)
        if self._has_sinks:
            heads = self.out.inputs // self.cache_spec.head_size
            self._sinks = loader.weights.get(f"{prefix}.self_attn.sinks", heads, rows=self._own_heads)

    def add_to(
        self, residual: torch.Tensor, x: torch.Tensor, cache: KVCache, layout: Layout, angles: torch.Tensor
    ) -> None:
        self.out.add_to(residual, self.heads(x, cache, layout, angles))

    def heads(self, x: torch.Tensor, cache: KVCache, layout: Layout, angles: torch.Tensor) -> torch.Tensor:
        """What `out` projects."""
        qkv, projected = self.store(x, cache, layout, angles)
        heads = attention(qkv, cache, layout, self.cache_spec.window, self._sinks)
        if self._gated and projected is not None:
            gate_heads(heads, projected, self.cache_spec.head_size)
        return self._shares.gather(heads) if self._shares else heads

    def store(
        self, x: torch.Tensor, cache: KVCache, layout: Layout, angles: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Write the rows' KV. Returns their heads, and the projection if that has another form."""
        qkv, projected = self.qkv(x), None
        if self.qkv.width != self._heads_width:
            qkv, projected = qkv.new_empty(len(qkv), self._heads_width), qkv
        rope_and_store(qkv, cache, layout, angles if self._rotary else None, self._head_norm, projected)
        return qkv, projected
