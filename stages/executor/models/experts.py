"""A mixture of experts, in the place of a layer's MLP. No shape depends on the routing."""

import torch

from tokenbus.kernels.grouped_matmul import grouped_matmul
from tokenbus.kernels.matmul import Epilogue, matmul
from tokenbus.kernels.routing import combine, group, route
from tokenbus.stages.executor.models.architecture import Architecture, Mixture
from tokenbus.stages.executor.models.matrices import Matrices
from tokenbus.stages.executor.models.weights import Weights


class Experts:
    def __init__(self, shape: Architecture, mixture: Mixture, weights: Weights, prefix: str) -> None:
        self.mixture = mixture
        self.router = weights.get(f"{prefix}.gate.weight", mixture.experts, shape.hidden_size)
        self.gate_up, self.down = Matrices(weights, shape.quantization).read_experts(
            f"{prefix}.experts", mixture.experts, shape.hidden_size, mixture.width
        )
        self.counts = torch.zeros(mixture.experts, dtype=torch.int32, device=weights.device)
        """How many rows each expert had in the last step. It outlives the graph, for benchmarks to read."""

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, slots: torch.Tensor) -> None:
        """Rows that are padding go to no expert, so they cause no weights to be read."""
        # In 16 bits, experts would often tie.
        logits = x.new_empty(len(x), len(self.router), dtype=torch.promote_types(x.dtype, torch.float32))
        matmul(x, self.router, logits, None, Epilogue.STORE)
        routes = route(logits, slots, self.mixture.picks, self.mixture.normalized)
        groups = group(routes.experts, self.counts)
        inner = grouped_matmul(x, self.gate_up, groups, Epilogue.SWIGLU)
        combine(residual, grouped_matmul(inner, self.down, groups, Epilogue.STORE), routes)
