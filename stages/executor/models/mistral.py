"""Mistral, whose sliding window applies to every layer, and Ministral, which says to which."""

from typing import Any

from tokenbus.stages.executor.layers.attention import Attention, window_of
from tokenbus.stages.executor.layers.linear import GatedMlp
from tokenbus.stages.executor.models.decoder import DecoderLayer


def mistral(config: Any, index: int) -> DecoderLayer:
    return _layer(config, config.sliding_window or 0)


def ministral(config: Any, index: int) -> DecoderLayer:
    return _layer(config, window_of(config, index))


def _layer(config: Any, window: int) -> DecoderLayer:
    return DecoderLayer(
        config, Attention(config, window=window), GatedMlp(config.hidden_size, config.intermediate_size)
    )
