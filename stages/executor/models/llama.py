"""Llama, and SmolLM3, which leaves RoPE out of some layers."""

from typing import Any

from tokenbus.stages.executor.layers.attention import Attention, window_of
from tokenbus.stages.executor.layers.linear import GatedMlp
from tokenbus.stages.executor.models.decoder import DecoderLayer


def llama(config: Any, index: int) -> DecoderLayer:
    attention = Attention(config, qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    return DecoderLayer(config, attention, _mlp(config))


def smollm3(config: Any, index: int) -> DecoderLayer:
    bias, rotary = config.attention_bias, bool(config.no_rope_layers[index])  # despite its name, 1 rotates
    attention = Attention(
        config, window=window_of(config, index), rotary=rotary, qkv_bias=bias, out_bias=bias
    )
    return DecoderLayer(config, attention, _mlp(config))


def _mlp(config: Any) -> GatedMlp:
    return GatedMlp(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
