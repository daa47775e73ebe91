"""Qwen2, with biases on Q, K and V, and Qwen3, with norms on Q and K and perhaps with experts."""

from typing import Any

from tokenbus.infra.errors import StartupError
from tokenbus.stages.executor.layers.attention import Attention, window_of
from tokenbus.stages.executor.layers.linear import GatedMlp
from tokenbus.stages.executor.layers.moe import Experts, Router
from tokenbus.stages.executor.models.decoder import DecoderLayer


def qwen2(config: Any, index: int) -> DecoderLayer:
    attention = Attention(config, window=window_of(config, index), qkv_bias=True)
    return DecoderLayer(config, attention, _mlp(config))


def qwen3(config: Any, index: int) -> DecoderLayer:
    return DecoderLayer(config, _qwen3_attention(config, window_of(config, index)), _mlp(config))


def qwen3_moe(config: Any, index: int) -> DecoderLayer:
    count, top_k, every = config.num_experts, config.num_experts_per_tok, config.decoder_sparse_step
    if every < 1 or (count > 0 and not 0 < top_k <= count):
        raise StartupError(
            f"config.json picks {top_k} of {count} experts, in one layer of every {every}. Correct it."
        )
    attention = _qwen3_attention(config, config.sliding_window or 0)
    if count <= 0 or (index + 1) % every or index in config.mlp_only_layers:
        return DecoderLayer(config, attention, _mlp(config))
    router = Router(config.hidden_size, count, top_k, renormalize=config.norm_topk_prob)
    return DecoderLayer(config, attention, Experts(router, config.moe_intermediate_size))


def _qwen3_attention(config: Any, window: int) -> Attention:
    bias = config.attention_bias
    return Attention(config, window=window, qk_norm=True, qkv_bias=bias, out_bias=bias)


def _mlp(config: Any) -> GatedMlp:
    return GatedMlp(config.hidden_size, config.intermediate_size)
