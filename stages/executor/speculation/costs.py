"""Rough times of forward passes, for choosing a number of drafts. The unit is the time to read a weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tokenbus.stages.executor.layers.moe import Experts
from tokenbus.stages.executor.models.decoder import DecoderLayer
from tokenbus.stages.executor.models.model import Shape


class _Speeds(NamedTuple):
    balanced_rows: int
    """With this many rows, a product's arithmetic takes as long as reading its weights."""
    layer: float
    """What a layer takes however small it is."""


_GPU, _CPU = _Speeds(192, 50e6), _Speeds(8, 4e6)


@dataclass(frozen=True)
class PassTime:
    """Calling it with a number of rows gives the time of one network's pass."""

    device: torch.device
    layers: int
    dense: int
    """The weights that every row uses."""
    routed: int = 0
    """The weights of experts."""
    share: float = 0
    """The part of those that one row uses."""

    @staticmethod
    def of(layers: Sequence[DecoderLayer], shape: Shape, device: torch.device) -> "PassTime":
        """For these layers and an LM head."""
        mixtures = [layer.mlp for layer in layers if isinstance(layer.mlp, Experts)]
        routed = sum(3 * mlp.count * mlp.hidden * mlp.width for mlp in mixtures)
        weights = sum(layer.attention.parameters + layer.mlp.parameters for layer in layers)
        dense = weights - routed + shape.vocab_size * shape.hidden_size
        share = mixtures[0].top_k / mixtures[0].count if mixtures else 0
        return PassTime(device, len(layers), dense, routed, share)

    def __call__(self, rows: int) -> float:
        speeds = _GPU if self.device.type == "cuda" else _CPU
        reading = self.dense + self.routed * (1 - (1 - self.share) ** rows)
        arithmetic = rows * (self.dense + self.routed * self.share) / speeds.balanced_rows
        return self.layers * speeds.layer + math.hypot(reading, arithmetic)
