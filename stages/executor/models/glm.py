"""GLM-4.7-Flash and GLM-5, and the DeepSeek models that they follow: latent attention, and a biased router.

From GLM-5 and DeepSeek-V3.2 on, an indexer chooses the positions that a token attends to. In GLM-5.2 most
layers have none, and take the choice of the last layer that has.
"""

from collections.abc import Callable
from typing import Any

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.moe.routing import SigmoidRule
from tokenbus.stages.executor.layers.latent import IndexedLatentAttention, LatentAttention
from tokenbus.stages.executor.layers.linear import GatedMlp
from tokenbus.stages.executor.layers.moe import Experts, SigmoidRouter
from tokenbus.stages.executor.models.decoder import DecoderLayer
from tokenbus.stages.executor.models.model import require
from tokenbus.stages.executor.models.mtp import MtpHead, MtpModules


def deepseek_v3(config: Any, index: int) -> DecoderLayer:
    """GLM-4.7-Flash too."""
    if not config.q_lora_rank:
        require("latent attention without q_lora_rank,", "attention_bias", config.attention_bias, (False,))
    attention = LatentAttention(config, interleaved=bool(config.rope_interleave))
    return DecoderLayer(config, attention, _mlp(config, index))


def deepseek_v32(config: Any, index: int) -> DecoderLayer:
    return DecoderLayer(config, IndexedLatentAttention(config, index_interleaved=False), _mlp(config, index))


def glm5(config: Any, index: int) -> DecoderLayer:
    kinds = config.indexer_types[: config.num_hidden_layers]
    if len(kinds) < config.num_hidden_layers or kinds[0] == "shared":
        raise StartupError(
            "config.json's indexer_types must list every layer, the first as full. Correct it."
        )
    if index < len(kinds) and kinds[index] == "shared":
        return DecoderLayer(config, LatentAttention(config, interleaved=True), _mlp(config, index))
    return DecoderLayer(config, IndexedLatentAttention(config, index_interleaved=True), _mlp(config, index))


def mtp_head(make_layer: Callable[[Any, int], DecoderLayer], config: Any) -> MtpHead:
    """It is stored as the layer after the last. That has experts, and an indexer if the model has any."""
    layer = f"model.layers.{config.num_hidden_layers}"
    parts = (f"{layer}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return MtpHead(config, make_layer(config, config.num_hidden_layers), MtpModules(layer, *parts))


def _is_dense(config: Any, index: int) -> bool:
    if kinds := getattr(config, "mlp_layer_types", None):
        return index < len(kinds) and bool(kinds[index] == "dense")
    return bool(index < config.first_k_dense_replace)


def _mlp(config: Any, index: int) -> GatedMlp | Experts:
    hidden, width = config.hidden_size, config.moe_intermediate_size
    if _is_dense(config, index):
        return GatedMlp(hidden, config.intermediate_size)
    rule = SigmoidRule(
        picks=config.num_experts_per_tok,
        groups=config.n_group or 1,
        kept_groups=config.topk_group or 1,
        normalize=bool(config.norm_topk_prob),
        scale=float(config.routed_scaling_factor),
    )
    shared_width = width * (config.n_shared_experts or 0)
    shared = GatedMlp(hidden, shared_width, module="mlp.shared_experts") if shared_width else None
    return Experts(SigmoidRouter(hidden, config.n_routed_experts, rule), width, shared=shared)
