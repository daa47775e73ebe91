"""The pre-norm decoder that our families share. A family's file says what its layers are made of.

A decoder is built from its config alone, so its sizes are known before any weight is read.
"""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from tokenbus.kernels.gemm.matmul import Epilogue
from tokenbus.kernels.layout import Layout
from tokenbus.kernels.norm import rms_norm
from tokenbus.stages.executor.kv_cache.specs import CacheSpec, StateSpec
from tokenbus.stages.executor.layers.attention import Attention, rope_angles
from tokenbus.stages.executor.layers.delta import GatedDeltaNet
from tokenbus.stages.executor.layers.latent import LatentAttention
from tokenbus.stages.executor.layers.linear import GatedMlp, Linear
from tokenbus.stages.executor.layers.moe import Experts
from tokenbus.stages.executor.layers.norm import read_norm
from tokenbus.stages.executor.layers.quantization import DenseWeight, ShardedWeight, WeightLoader
from tokenbus.stages.executor.models.model import Shape
from tokenbus.stages.executor.models.mtp import MtpHead
from tokenbus.stages.executor.parallel.ranks import Ranks
from tokenbus.stages.executor.parallel.sharding import Sharding, Shares
from tokenbus.stages.executor.quantized.config import Quantization
from tokenbus.stages.executor.weights import ALL, Weights, read_tables

_PACKING_THREADS = 3
"""A CPU packs each weight on one core. Every thread holds a layer unpacked, so they are few."""


class DecoderLayer:
    layer_type: str | None = None
    """Which RoPE it takes, if the config has several."""
    is_last = False
    """If so, no cache depends on its MLP, which may skip the rows that nobody reads."""

    def __init__(
        self,
        config: Any,
        attention: Attention | LatentAttention | GatedDeltaNet,
        mlp: GatedMlp | Experts,
        *,
        zero_centered: bool = False,
    ) -> None:
        """With `zero_centered`, its norms scale by 1 + weight."""
        self.attention, self.mlp, self.zero_centered = attention, mlp, zero_centered
        self._hidden, self._eps = config.hidden_size, config.rms_norm_eps

    def load(self, loader: WeightLoader, prefix: str) -> None:
        self._attention_norm, self._mlp_norm = (
            read_norm(loader.weights, f"{prefix}.{name}", self._hidden, zero_centered=self.zero_centered)
            for name in ("input_layernorm", "post_attention_layernorm")
        )
        self.attention.load(loader, prefix)
        self.mlp.load(loader, prefix)
        self._norm = loader.norm_for(self._hidden)

    def __call__(self, hidden: torch.Tensor, cache: Any, layout: Layout, angles: torch.Tensor) -> None:
        """`cache` is of the kind that the attention's `cache_spec` asks for."""
        self.attention.add_to(
            hidden, self._norm(hidden, self._attention_norm, self._eps), cache, layout, angles
        )
        if layout.wanted is None or not self.is_last:
            self._add_mlp(hidden, layout.slots)
        else:
            self._add_mlp(wanted := hidden[layout.wanted], layout.slots[layout.wanted])
            hidden[layout.wanted] = wanted

    def _add_mlp(self, hidden: torch.Tensor, slots: torch.Tensor) -> None:
        self.mlp.add_to(hidden, self._norm(hidden, self._mlp_norm, self._eps), slots)

    def store(self, hidden: torch.Tensor, cache: Any, layout: Layout, angles: torch.Tensor) -> None:
        """Only write the rows' KV."""
        assert not isinstance(self.attention, GatedDeltaNet)
        self.attention.store(self._norm(hidden, self._attention_norm, self._eps), cache, layout, angles)


@dataclass(frozen=True)
class Storage:
    """How a checkpoint holds its decoder."""

    prefixes: tuple[str, ...]
    """Of its tensors' names, the head's aside. The first is the usual one."""
    tied: bool
    dtype: torch.dtype | None
    quantization: Quantization | None

    def prefix_in(self, weights: Weights) -> str:
        return next((one for one in self.prefixes if weights.has(f"{one}.norm.weight")), self.prefixes[0])


class Decoder:
    mtp_head: MtpHead | None = None
    """If the family has one. It is loaded only for drafts."""
    other_parameters = 0
    """Those outside the layers, besides the embeddings and the head. They are counted as unquantized."""
    head_shares: Shares | None = None
    """Which of the LM head's rows each rank has. All have the whole embeddings."""

    def __init__(self, config: Any, layers: list[DecoderLayer], storage: Storage) -> None:
        self.layers, self.storage, self.stored_dtype = layers, storage, storage.dtype
        layers[-1].is_last = True
        self.cache_specs: Sequence[CacheSpec | StateSpec] = [layer.attention.cache_spec for layer in layers]
        paged = [spec for spec in self.cache_specs if isinstance(spec, CacheSpec)]
        self.shape = Shape(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=max(spec.kv_heads for spec in paged),
            head_size=max(spec.head_size for spec in paged),
            activations=max(part.activations for layer in layers for part in (layer.attention, layer.mlp)),
        )
        self.projection_parameters = sum(
            layer.attention.parameters + layer.mlp.parameters for layer in layers
        )
        """Those that FP8 applies to."""
        tables = (1 if storage.tied else 2) * self.shape.vocab_size * self.shape.hidden_size
        self.parameters = self.projection_parameters + tables
        """Norms, biases and routers aside."""
        self._config, self._eps = config, config.rms_norm_eps

    @property
    def suits_gpu(self) -> bool:
        widths = self.shape.hidden_size, self.shape.head_size, *(layer.mlp.width for layer in self.layers)
        parts = (part for layer in self.layers for part in vars(layer.attention).values())
        inputs = (part.inputs for part in parts if isinstance(part, Linear))
        return not any(width % 8 for width in (*widths, *inputs))

    def split_among(self, ranks: Ranks) -> None:
        """Keep only this rank's share. Call it before `load`. `shape` stays the whole model's."""
        sharding = Sharding(ranks, self.storage.quantization)
        for owner in (self, *self.layers):
            sharding.apply(owner)
        self.cache_specs = [layer.attention.cache_spec for layer in self.layers[: len(self.cache_specs)]]
        self.head_shares = sharding.of_columns([self.shape.vocab_size])

    def load(self, weights: Weights, max_len: int, progress: Callable[[str], None]) -> None:
        progress("loading the embeddings")
        self.device, self.dtype = weights.device, weights.dtype
        self.logits_dtype = torch.promote_types(self.dtype, torch.float32)
        loader, prefix = WeightLoader(weights, self.storage.quantization), self.storage.prefix_in(weights)
        table = (self.shape.vocab_size, self.shape.hidden_size)
        [rows] = self.head_shares.own if self.head_shares else [ALL]
        self._embedding, head = read_tables(
            loader.weights, f"{prefix}.embed_tokens.weight", *table, tied=self.storage.tied, rows=rows
        )
        self._norm = read_norm(
            weights, f"{prefix}.norm", self.shape.hidden_size, zero_centered=self.layers[-1].zero_centered
        )
        layer_types = {layer.layer_type for layer in self.layers}
        self._angles = {
            kind: rope_angles(self._config, max_len, kind).to(self.device) for kind in layer_types
        }

        def load_layer(index: int) -> None:
            self.layers[index].load(loader, f"{prefix}.layers.{index}")

        with ThreadPoolExecutor(_PACKING_THREADS) as pool:
            packed = pool.submit(DenseWeight(head).packed)
            del head  # Unpacked, it can be a fifth of the model.
            loads = (pool.map if self.device.type == "cpu" else map)(load_layer, range(len(self.layers)))
            for index in range(len(self.layers)):
                progress(f"loading layer {index + 1} of {len(self.layers)}")
                next(loads)
        self._head = ShardedWeight(packed.result(), self.head_shares) if self.head_shares else packed.result()

    def outline(self, dtype: torch.dtype) -> "Decoder":
        """A copy that has the model's sizes, on the meta device."""
        outline = copy.copy(self)
        outline.device, outline.dtype, outline.logits_dtype = torch.device("meta"), dtype, torch.float32
        return outline

    def angles_for(self, layer: DecoderLayer) -> torch.Tensor:
        return self._angles[layer.layer_type]

    def embed(self, token_ids: torch.Tensor, hidden: torch.Tensor) -> None:
        torch.index_select(self._embedding, 0, token_ids, out=hidden)

    def run_layers(self, caches: list[Any], layout: Layout, hidden: torch.Tensor) -> None:
        """`hidden` begins as the embeddings, and is the residual stream throughout."""
        for layer, cache in zip(self.layers, caches, strict=True):
            layer(hidden, cache, layout, self._angles[layer.layer_type])

    def last_states(self, hidden: torch.Tensor) -> torch.Tensor:
        return rms_norm(hidden, self._norm, self._eps)

    def project(self, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        self.unembed(self.last_states(hidden), logits)

    def unembed(self, states: torch.Tensor, logits: torch.Tensor) -> None:
        self._head.multiply(states, logits, None, Epilogue.STORE)
