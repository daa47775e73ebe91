"""Qwen3.5, which 3.6 and 3.8 share: gated delta layers between layers of gated attention, dense or sparse."""

from typing import Any

from tokenbus.infra.errors import StartupError
from tokenbus.stages.executor.layers.attention import Attention
from tokenbus.stages.executor.layers.delta import GatedDeltaNet
from tokenbus.stages.executor.layers.linear import GatedMlp
from tokenbus.stages.executor.layers.moe import Experts, Router, SharedExpert
from tokenbus.stages.executor.models.decoder import DecoderLayer
from tokenbus.stages.executor.models.mtp import MtpHead, MtpModules

_HEAD = MtpModules(
    layer="mtp.layers.0",
    embedding_norm="mtp.pre_fc_norm_embedding",
    state_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    final_norm="mtp.norm",
)


def qwen3_5(config: Any, index: int) -> DecoderLayer:
    mlp = GatedMlp(config.hidden_size, config.intermediate_size)
    return DecoderLayer(config, _mixer(config, index), mlp, zero_centered=True)


def qwen3_5_moe(config: Any, index: int) -> DecoderLayer:
    router = Router(config.hidden_size, config.num_experts, config.num_experts_per_tok)
    shared = SharedExpert(config.hidden_size, config.shared_expert_intermediate_size)
    experts = Experts(router, config.moe_intermediate_size, shared=shared)
    return DecoderLayer(config, _mixer(config, index), experts, zero_centered=True)


def mtp_head(config: Any) -> MtpHead:
    """Its layer is like the model's layers of full attention."""
    make_layer = qwen3_5_moe if "moe" in config.model_type else qwen3_5
    return MtpHead(config, make_layer(config, config.layer_types.index("full_attention")), _HEAD)


def _mixer(config: Any, index: int) -> Attention | GatedDeltaNet:
    if "full_attention" not in config.layer_types:
        raise StartupError("config.json's layer_types has no full_attention. Choose another model.")
    if config.layer_types[index] == "linear_attention":
        return GatedDeltaNet(config)
    bias = config.attention_bias
    return Attention(config, qk_norm=True, zero_centered=True, gated=True, qkv_bias=bias, out_bias=bias)
