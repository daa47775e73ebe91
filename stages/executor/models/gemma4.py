"""Gemma 4: each sublayer's result is normalized too, and any experts work beside the dense MLP.

Its windowed and full layers differ in their heads and their RoPE.
"""

from typing import Any

import torch

from tokenbus.kernels.gates import cap_logits
from tokenbus.kernels.gemm.epilogue import Epilogue
from tokenbus.kernels.layout import Layout
from tokenbus.kernels.moe.routing import combine
from tokenbus.kernels.norm import add_normed, rms_norm
from tokenbus.stages.executor.layers.attention import Attention, window_of
from tokenbus.stages.executor.layers.linear import GatedMlp
from tokenbus.stages.executor.layers.moe import Experts, Router
from tokenbus.stages.executor.layers.norm import read_norm, widened
from tokenbus.stages.executor.layers.quantization import WeightLoader
from tokenbus.stages.executor.models.decoder import Decoder, DecoderLayer
from tokenbus.stages.executor.models.model import require


def gemma4(config: Any, index: int) -> DecoderLayer:
    for setting in ("hidden_size_per_layer_input", "num_kv_shared_layers"):  # E2B and E4B have these.
        require("Gemma 4", setting, getattr(config, setting, 0) or 0, (0,))
    return Gemma4Layer(config, index)


class Gemma4Layer(DecoderLayer):
    attention: Attention

    def __init__(self, config: Any, index: int) -> None:
        self.layer_type, hidden, bias = config.layer_types[index], config.hidden_size, config.attention_bias
        attention = Attention(
            config.per_layer_config[self.layer_type],
            window=window_of(config, index),
            qk_norm=True,
            value_norm=True,
            keys_as_values=config.attention_k_eq_v and self.layer_type == "full_attention",
            scaled=False,
            qkv_bias=bias,
            out_bias=bias,
        )
        self._dense = GatedMlp(hidden, config.intermediate_size, activation=Epilogue.GEGLU)
        self._experts: Experts | None = None
        if getattr(config, "enable_moe_block", False):
            router = Router(hidden, config.num_experts or 0, config.top_k_experts or 0, module="router.proj")
            width = config.moe_intermediate_size
            self._experts = Experts(
                router, width, shared=self._dense, module="experts", activation=Epilogue.GEGLU
            )
        super().__init__(config, attention, self._experts or self._dense)

    def load(self, loader: WeightLoader, prefix: str) -> None:
        weights, hidden = loader.weights, self._hidden

        def norm(name: str) -> torch.Tensor:
            return read_norm(weights, f"{prefix}.{name}", hidden)

        self.attention.load(loader, prefix)
        self.mlp.load(loader, prefix)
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

    def __call__(self, hidden: torch.Tensor, cache: Any, layout: Layout, angles: torch.Tensor) -> None:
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
        add_normed(hidden, result, self._after_mlp, eps, self._scalar)


class Gemma4Decoder(Decoder):
    def embed(self, token_ids: torch.Tensor, hidden: torch.Tensor) -> None:
        """As in training, the factor is rounded to the model's type."""
        super().embed(token_ids, hidden)
        hidden *= torch.tensor(self.shape.hidden_size**0.5, dtype=self.dtype).item()

    def project(self, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        super().project(hidden, logits)
        if cap := self._config.final_logit_softcapping:
            cap_logits(logits, cap)
