"""Gemma 4: each sublayer's result is normalized too, and any experts work beside the dense MLP.

Its windowed and full layers differ in their heads and their RoPE. In E2B and E4B, each layer also has an
input of its own, and the last layers attend to the KV of earlier ones.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.gates import cap_logits
from tokenbus.kernels.gemm.epilogue import Epilogue
from tokenbus.kernels.layout import Layout
from tokenbus.kernels.moe.routing import combine
from tokenbus.kernels.norm import add_normed, rms_norm
from tokenbus.stages.executor.layers.attention import Attention, window_of
from tokenbus.stages.executor.layers.layer_inputs import LayerInputGate, LayerInputs, embed_scaled
from tokenbus.stages.executor.layers.linear import GatedMlp
from tokenbus.stages.executor.layers.moe import Experts, Router
from tokenbus.stages.executor.layers.norm import read_norm, widened
from tokenbus.stages.executor.layers.quantization import WeightLoader
from tokenbus.stages.executor.models.decoder import Decoder, DecoderLayer, Storage
from tokenbus.stages.executor.weights import Weights


def _layers_with_kv(config: Any) -> int:
    return int(config.num_hidden_layers - (config.num_kv_shared_layers or 0))


def _has_layer_inputs(config: Any) -> bool:
    return bool(getattr(config, "hidden_size_per_layer_input", 0))


class Gemma4Layer(DecoderLayer):
    attention: Attention

    def __init__(self, config: Any, index: int) -> None:
        self.layer_type, hidden, bias = config.layer_types[index], config.hidden_size, config.attention_bias
        shares_kv = index >= _layers_with_kv(config)
        keys_as_values = config.attention_k_eq_v and self.layer_type == "full_attention"
        attention = Attention(
            config.per_layer_config[self.layer_type],
            window=window_of(config, index),
            qk_norm=True,
            value_norm=True,
            projections="q" if shares_kv else "qk" if keys_as_values else "qkv",
            scaled=False,
            qkv_bias=bias,
            out_bias=bias,
        )
        width = config.intermediate_size * (2 if shares_kv and config.use_double_wide_mlp else 1)
        self._dense = GatedMlp(hidden, width, activation=Epilogue.GEGLU)
        self._experts: Experts | None = None
        if getattr(config, "enable_moe_block", False):
            router = Router(hidden, config.num_experts or 0, config.top_k_experts or 0, module="router.proj")
            width = config.moe_intermediate_size
            self._experts = Experts(
                router, width, shared=self._dense, module="experts", activation=Epilogue.GEGLU
            )
        self.input_gate = LayerInputGate(config) if _has_layer_inputs(config) else None
        super().__init__(config, attention, self._experts or self._dense)

    def load(self, loader: WeightLoader, prefix: str) -> None:
        weights, hidden = loader.weights, self._hidden

        def norm(name: str) -> torch.Tensor:
            return read_norm(weights, f"{prefix}.{name}", hidden)

        self.attention.load(loader, prefix)
        self.mlp.load(loader, prefix)
        if self.input_gate:
            self.input_gate.load(loader, prefix)
        self._norm, self._scalar = loader.norm_for(hidden), weights.get(f"{prefix}.layer_scalar", 1).item()
        self._before_attention, self._after_attention = (
            norm("input_layernorm"),
            norm("post_attention_layernorm"),
        )
        self._before_dense, self._after_mlp = (norm(f"{at}_feedforward_layernorm") for at in ("pre", "post"))
        if self._experts:
            self._after_dense = norm("post_feedforward_layernorm_1")
            self._before_experts = norm("pre_feedforward_layernorm_2")
            self._after_experts = norm("post_feedforward_layernorm_2")
            self._before_router = widened(weights.get(f"{prefix}.router.scale", hidden)) * hidden**-0.5
            self._expert_scales = weights.get(f"{prefix}.router.per_expert_scale", self._experts.count)

    def __call__(
        self,
        hidden: torch.Tensor,
        cache: Any,
        layout: Layout,
        angles: torch.Tensor,
        own_input: torch.Tensor | None = None,
    ) -> None:
        eps = self._eps
        heads = self.attention.heads(self._norm(hidden, self._before_attention, eps), cache, layout, angles)
        add_normed(hidden, self.attention.out(heads), self._after_attention, eps)
        result = self._dense(self._norm(hidden, self._before_dense, eps))
        if experts := self._experts:
            result, routed = rms_norm(result, self._after_dense, eps), torch.zeros_like(hidden)
            routes = experts.router(rms_norm(hidden, self._before_router, eps), layout.slots)
            outputs = experts.outputs(self._norm(hidden, self._before_experts, eps), routes)
            combine(routed, outputs, routes, self._expert_scales)
            add_normed(result, routed, self._after_experts, eps)
        if self.input_gate and own_input is not None:
            add_normed(hidden, result, self._after_mlp, eps)
            self.input_gate.add_to(hidden, own_input, self._scalar)
        else:
            add_normed(hidden, result, self._after_mlp, eps, self._scalar)


class Gemma4Decoder(Decoder):
    def __init__(self, config: Any, layers: list[DecoderLayer], storage: Storage) -> None:
        super().__init__(config, layers, storage)
        self._layers = cast(list[Gemma4Layer], layers)
        owners = config.layer_types[: max(_layers_with_kv(config), 0)]
        last_of_type = {kind: index for index, kind in enumerate(owners)}
        if set(last_of_type) != set(config.layer_types):
            raise StartupError("config.json shares the KV of layers that have none. Choose another model.")
        self.cache_specs = self.cache_specs[: len(owners)]
        self._cache_of = [
            *range(len(owners)),
            *(last_of_type[kind] for kind in config.layer_types[len(owners) :]),
        ]
        self._inputs = LayerInputs(config) if _has_layer_inputs(config) else None
        if self._inputs:
            if config.vocab_size_per_layer_input < config.vocab_size:
                raise StartupError(
                    "config.json's vocab_size_per_layer_input is too small. Choose another model."
                )
            self.other_parameters = self._inputs.parameters
            self.shape = replace(self.shape, activations=self.shape.activations + 2 * self._inputs.width)

    def load(self, weights: Weights, max_len: int, progress: Callable[[str], None]) -> None:
        super().load(weights, max_len, progress)
        if self._inputs:
            self._inputs.load(
                WeightLoader(weights, self.storage.quantization), self.storage.prefix_in(weights)
            )

    def embed(self, token_ids: torch.Tensor, hidden: torch.Tensor) -> None:
        self._token_ids = token_ids
        embed_scaled(self._embedding, token_ids, self.shape.hidden_size, hidden)

    def run_layers(self, caches: list[Any], layout: Layout, hidden: torch.Tensor) -> None:
        inputs = self._inputs(self._token_ids, hidden) if self._inputs else [None] * len(self._layers)
        for layer, cache, own_input in zip(self._layers, self._cache_of, inputs, strict=True):
            layer(hidden, caches[cache], layout, self.angles_for(layer), own_input)

    def unembed(self, states: torch.Tensor, logits: torch.Tensor) -> None:
        super().unembed(states, logits)
        if cap := self._config.final_logit_softcapping:
            cap_logits(logits, cap)
