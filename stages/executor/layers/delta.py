"""Gated DeltaNet, in the place of a layer's attention. It keeps a state of fixed size, and no KV."""

from dataclasses import dataclass
from typing import Any

import torch

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.delta.rule import gated_delta_rule
from tokenbus.kernels.delta.state import DeltaWeights, StateCache
from tokenbus.kernels.gemm.matmul import Epilogue
from tokenbus.kernels.gemm.narrow import narrow_matmul, new_arrivals
from tokenbus.kernels.layout import Layout
from tokenbus.stages.executor.kv_cache.specs import StateSpec
from tokenbus.stages.executor.layers.linear import Linear
from tokenbus.stages.executor.layers.quantization import DenseWeight, WeightLoader
from tokenbus.stages.executor.parallel.sharding import Sharding
from tokenbus.stages.executor.worker.device import scratch

GATE_PROJECTIONS = ("in_proj_b", "in_proj_a")
"""They are tiny, and an error in a decay compounds, so FP8 checkpoints leave them alone."""


@dataclass(frozen=True)
class NarrowWeight(DenseWeight):
    """For a product that is only stored, with no bias."""

    matrix: torch.Tensor
    arrivals: torch.Tensor

    def multiply(self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, end: Epilogue) -> None:
        narrow_matmul(x, self.matrix, out, self.arrivals)


class GatedDeltaNet:
    def __init__(self, config: Any) -> None:
        self.cache_spec = spec = StateSpec(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        )
        if min(spec) < 1 or spec.value_heads % spec.key_heads:
            raise StartupError(f"config.json's linear attention has impossible sizes, {spec}. Correct it.")
        hidden, values = config.hidden_size, spec.value_heads * spec.value_size
        self._channels = 2 * spec.key_heads * spec.key_size + values
        self.qkvz = Linear(
            hidden, {"linear_attn.in_proj_qkv": self._channels, "linear_attn.in_proj_z": values}
        )
        self.gates = Linear(hidden, {f"linear_attn.{name}": spec.value_heads for name in GATE_PROJECTIONS})
        self.out = Linear(values, {"linear_attn.out_proj": hidden})
        self.parameters = self.qkvz.parameters + self.gates.parameters + self.out.parameters
        self.activations = 2 * self.qkvz.width
        self._eps = config.rms_norm_eps

    def shard(self, sharding: Sharding) -> None:
        """Every rank keeps the whole state. The gates stay whole too, for `NarrowWeight` and its bits."""
        self.qkvz.shard(sharding)
        self.out.shard(sharding)

    def load(self, loader: WeightLoader, prefix: str) -> None:
        weights, spec = loader.weights, self.cache_spec
        sizes = spec.key_size, spec.value_size
        if weights.device.type == "cuda" and any(size < 16 or size.bit_count() > 1 for size in sizes):
            raise StartupError(
                "On a GPU, linear attention's head sizes must be powers of two, from 16. Pass --device cpu."
            )
        for linear in (self.qkvz, self.gates, self.out):
            linear.load(loader, prefix)
        match self.gates.weight:
            case DenseWeight(torch.Tensor() as matrix) if matrix.is_cuda and matrix.itemsize == 2:
                self.gates.weight = NarrowWeight(matrix, scratch(new_arrivals(matrix)))
        prefix, wide = f"{prefix}.linear_attn", torch.promote_types(weights.dtype, torch.float32)
        self._weights = DeltaWeights(
            convolution=weights.get(f"{prefix}.conv1d.weight", self._channels, 1, spec.taps)[
                :, 0
            ].T.contiguous(),
            rate=-weights.stored(f"{prefix}.A_log", spec.value_heads).to(wide).exp(),
            bias=weights.stored(f"{prefix}.dt_bias", spec.value_heads).to(wide),
            norm=weights.get(f"{prefix}.norm.weight", spec.value_size),
            eps=self._eps,
        )

    def add_to(
        self,
        residual: torch.Tensor,
        x: torch.Tensor,
        cache: StateCache,
        layout: Layout,
        _angles: torch.Tensor,
    ) -> None:
        self.out.add_to(residual, gated_delta_rule(self.qkvz(x), self.gates(x), self._weights, cache, layout))
