"""Rough times of forward passes, for choosing a number of drafts.

The unit is the time to read one unquantized weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tokenbus.stages.executor.layers.moe import Experts
from tokenbus.stages.executor.layers.quantization import rounds_activations
from tokenbus.stages.executor.models.decoder import Decoder, DecoderLayer
from tokenbus.stages.executor.worker.memory import weight_bytes


class _Speeds(NamedTuple):
    balanced_rows: int
    """With this many rows, a product's arithmetic takes as long as reading its weights."""
    layer: float
    """What a layer takes however small it is."""


_GPU, _CPU = _Speeds(192, 55e6), _Speeds(8, 4e6)
_FP8_ARITHMETIC = 0.7
"""The time of a product of FP8 by FP8, with its rounding, relative to one in 16 bits."""


@dataclass(frozen=True)
class PassTime:
    """Calling it with a number of rows gives the time of one network's pass."""

    device: torch.device
    layers: int
    dense: int
    """The weights that every row uses, without those of `lm_head`."""
    lm_head: int = 0
    routed: int = 0
    """The weights of experts."""
    share: float = 0
    """The part of those that one row uses."""
    reading: float = 1
    arithmetic: float = 1
    """What quantization leaves of the layers' time for each."""

    @staticmethod
    def of(model: Decoder, layers: Sequence[DecoderLayer]) -> "PassTime":
        """For layers in the model's format, and its LM head."""
        mixtures = [layer.mlp for layer in layers if isinstance(layer.mlp, Experts)]
        routed = sum(mlp.routed_parameters for mlp in mixtures)
        time = PassTime(
            model.device,
            len(layers),
            dense=sum(layer.attention.parameters + layer.mlp.parameters for layer in layers) - routed,
            lm_head=model.shape.vocab_size * model.shape.hidden_size,
            routed=routed,
            share=mixtures[0].top_k / mixtures[0].count if mixtures else 0,
        )
        if (scheme := model.storage.quantization) is None or model.device.type != "cuda":
            return time
        saved = model.parameters - weight_bytes(model, model.dtype, model.device) / model.dtype.itemsize
        rounds = scheme.has_fp8_blocks and rounds_activations(model.device, model.dtype)
        return replace(
            time, reading=1 - saved / model.projection_parameters, arithmetic=_FP8_ARITHMETIC if rounds else 1
        )

    def __call__(self, rows: int) -> float:
        speeds = _GPU if self.device.type == "cuda" else _CPU
        read = (self.dense + self.routed * (1 - (1 - self.share) ** rows)) * self.reading + self.lm_head
        multiplied = (self.dense + self.routed * self.share) * self.arithmetic + self.lm_head
        return self.layers * speeds.layer + math.hypot(read, rows * multiplied / speeds.balanced_rows)
