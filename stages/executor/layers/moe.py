"""A mixture of experts, in the place of a layer's MLP. No shape depends on the routing."""

import torch

from tokenbus.kernels.gates import add_gated
from tokenbus.kernels.gemm.matmul import Epilogue, matmul
from tokenbus.kernels.moe.routing import combine, group, route
from tokenbus.stages.executor.layers.linear import Linear
from tokenbus.stages.executor.layers.quantization import WeightLoader


class SharedExpert:
    """An MLP that every token passes through, scaled by a sigmoid gate of its own."""

    def __init__(self, hidden: int, width: int) -> None:
        halves = {f"mlp.shared_expert.{half}_proj": width for half in ("gate", "up")}
        self.gate_up = Linear(hidden, halves, interleaved=True)
        self.down = Linear(width, {"mlp.shared_expert.down_proj": hidden})
        self.width, self.parameters = width, self.gate_up.parameters + self.down.parameters

    def load(self, loader: WeightLoader, prefix: str) -> None:
        self.gate_up.load(loader, prefix)
        self.down.load(loader, prefix)
        self._gate = loader.weights.get(f"{prefix}.mlp.shared_expert_gate.weight", 1, self.gate_up.inputs)

    def add_to(self, residual: torch.Tensor, x: torch.Tensor) -> None:
        add_gated(residual, self.down(self.gate_up.gated(x, Epilogue.SWIGLU)), x, self._gate)


class Experts:
    def __init__(
        self,
        hidden: int,
        width: int,
        *,
        count: int,
        top_k: int,
        renormalize: bool,
        shared: SharedExpert | None = None,
    ) -> None:
        """With `renormalize`, the shares of a token's `top_k` experts add up to 1."""
        self.hidden, self.width = hidden, width
        self.count, self.top_k, self.renormalize = count, top_k, renormalize
        self.shared = shared
        self.parameters = 3 * count * hidden * width + (shared.parameters if shared else 0)
        # What each chosen expert makes of a row, and 4 bytes an expert for its logit and for its group.
        self.activations = top_k * (width + hidden) + 4 * count + (shared.width + hidden if shared else 0)

    def load(self, loader: WeightLoader, prefix: str) -> None:
        if self.shared:
            self.shared.load(loader, prefix)
        self.router = loader.weights.get(f"{prefix}.mlp.gate.weight", self.count, self.hidden)
        self.gate_up, self.down = loader.read_experts(
            f"{prefix}.mlp.experts", self.count, self.hidden, self.width
        )
        self.counts = torch.zeros(self.count, dtype=torch.int32, device=self.router.device)
        """How many rows each expert had in the last step. It outlives the graph, for benchmarks to read."""

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, slots: torch.Tensor) -> None:
        """Rows that are padding go to no expert, so they cause no weights to be read."""
        # In 16 bits, experts would often tie.
        logits = x.new_empty(len(x), self.count, dtype=torch.promote_types(x.dtype, torch.float32))
        matmul(x, self.router, logits, None, Epilogue.STORE)
        routes = route(logits, slots, self.top_k, self.renormalize)
        groups = group(routes.experts, self.counts)
        inner = self.gate_up.multiply_groups(x, groups, Epilogue.SWIGLU)
        combine(residual, self.down.multiply_groups(inner, groups, Epilogue.STORE), routes)
        if self.shared:
            self.shared.add_to(residual, x)
