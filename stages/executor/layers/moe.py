"""A mixture of experts, in the place of a layer's MLP. No shape depends on the routing."""

import torch

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.gates import add_gated
from tokenbus.kernels.gemm.matmul import Epilogue, matmul
from tokenbus.kernels.moe.routing import Routes, SigmoidRule, combine, group, route, route_by_sigmoid
from tokenbus.stages.executor.layers.linear import GatedMlp, Linear
from tokenbus.stages.executor.layers.quantization import WeightLoader
from tokenbus.stages.executor.parallel.ranks import Ranks
from tokenbus.stages.executor.parallel.sharding import Sharding
from tokenbus.stages.executor.weights import ALL
from tokenbus.stages.executor.worker.device import scratch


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

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, _slots: torch.Tensor) -> None:
        add_gated(residual, self.down(self.gate_up.gated(x, Epilogue.SWIGLU)), x, self._gate)


class Router:
    """Picks each row's `top_k` of `count` experts by a softmax."""

    def __init__(
        self,
        hidden: int,
        count: int,
        top_k: int,
        *,
        renormalize: bool = True,
        module: str = "mlp.gate",
        bias: bool = False,
    ) -> None:
        """With `renormalize`, the shares of a row's experts add up to 1."""
        if not 0 < top_k <= count:
            raise StartupError(f"config.json picks {top_k} of {count} experts. Correct it.")
        self.hidden, self.count, self.top_k, self.renormalize = hidden, count, top_k, renormalize
        self._module, self._has_bias = module, bias

    def load(self, loader: WeightLoader, prefix: str) -> None:
        weights, module = loader.weights, f"{prefix}.{self._module}"
        self.weight = weights.get(f"{module}.weight", self.count, self.hidden)
        self.bias = weights.get(f"{module}.bias", self.count) if self._has_bias else None

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        # In 16 bits, experts would often tie.
        logits = x.new_empty(len(x), self.count, dtype=torch.promote_types(x.dtype, torch.float32))
        matmul(x, self.weight, logits, self.bias, Epilogue.STORE)
        return logits

    def __call__(self, x: torch.Tensor, slots: torch.Tensor) -> Routes:
        """Rows that are padding go to no expert, so they cause no weights to be read."""
        return route(self.logits(x), slots, self.top_k, self.renormalize)


class SigmoidRouter(Router):
    """Picks by each expert's sigmoid, plus a bias that training set so as to even out the experts' loads."""

    def __init__(self, hidden: int, count: int, rule: SigmoidRule) -> None:
        super().__init__(hidden, count, rule.picks)
        size, rest = divmod(count, rule.groups)
        if rule.kept_groups < rule.groups and (rest or size < 2 or size * rule.kept_groups < rule.picks):
            raise StartupError(
                f"config.json picks {rule.picks} of {count} experts from {rule.kept_groups} of {rule.groups} "
                "groups. Correct it."
            )
        self._rule = rule

    def load(self, loader: WeightLoader, prefix: str) -> None:
        super().load(loader, prefix)
        name = f"{prefix}.{self._module}.e_score_correction_bias"
        # In 16 bits it would pick other experts. A random one would crowd the rows onto a few.
        self._correction = loader.weights.stored(name, self.count).float() * loader.weights.has(name)

    def __call__(self, x: torch.Tensor, slots: torch.Tensor) -> Routes:
        return route_by_sigmoid(self.logits(x), self._correction, slots, self._rule)


class Experts:
    def __init__(
        self,
        router: Router,
        width: int,
        *,
        shared: SharedExpert | GatedMlp | None = None,
        module: str = "mlp.experts",
        activation: Epilogue = Epilogue.SWIGLU,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        """`transposed` is how they are stored: see `WeightLoader.read_experts`."""
        self.router, self.shared, self.width = router, shared, width
        self.hidden, self.count, self.top_k = hidden, count, top_k = router.hidden, router.count, router.top_k
        self.routed_parameters = 3 * count * hidden * width
        self.modules = [f"{module}.0.{kind}_proj" for kind in ("gate", "up", "down")]
        """The first expert's projections, within the layer."""
        # What each chosen expert makes of a row, and 4 bytes an expert for its logit and for its group.
        self.activations = top_k * (width + hidden) + 4 * count + (shared.width + hidden if shared else 0)
        self._module, self._activation, self._has_bias, self._transposed = (
            module,
            activation,
            bias,
            transposed,
        )
        self._own = ALL
        self._ranks: Ranks | None = None

    @property
    def parameters(self) -> int:
        return self.routed_parameters + (self.shared.parameters if self.shared else 0)

    def shard(self, sharding: Sharding) -> None:
        """Have only some of the experts, each of them whole."""
        sharding.apply(self)
        if own := sharding.of_experts(self.count):
            self._own, self._ranks = own, sharding.ranks
            self.routed_parameters = 3 * (own.stop - own.start) * self.hidden * self.width

    def load(self, loader: WeightLoader, prefix: str) -> None:
        if self.shared:
            self.shared.load(loader, prefix)
        self.router.load(loader, prefix)
        weights, module = loader.weights, f"{prefix}.{self._module}"
        self.gate_up, self.down = loader.read_experts(
            module, self.count, self.hidden, self.width, transposed=self._transposed, own=self._own
        )
        self._gate_up_bias, self._down_bias = (
            weights.get(f"{module}.{name}_proj_bias", self.count, size, rows=self._own).flatten()
            if self._has_bias
            else None
            for name, size in (("gate_up", 2 * self.width), ("down", self.hidden))
        )
        own_count = len(range(self.count)[self._own])
        self.counts = scratch(torch.zeros(own_count, dtype=torch.int32, device=weights.device))
        """How many rows each expert had in the last step. It outlives the graph, for benchmarks to read."""

    def outputs(self, x: torch.Tensor, routes: Routes) -> torch.Tensor:
        """A row for each pair, for `combine`."""
        if self._ranks is None:
            return self._run(x, routes.experts)
        experts = routes.experts - self._own.start
        foreign = (experts < 0) | (experts >= len(self.counts))
        outputs = self._run(x, experts.masked_fill_(foreign, -1)).masked_fill_(foreign.view(-1, 1), 0)
        self._ranks.all_reduce(outputs)  # One rank has each row, and `combine` adds them in routing order.
        return outputs

    def _run(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        groups = group(experts, self.counts)
        inner = self.gate_up.multiply_groups(x, groups, self._activation, self._gate_up_bias)
        return self.down.multiply_groups(inner, groups, Epilogue.STORE, self._down_bias)

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, slots: torch.Tensor) -> None:
        routes = self.router(x, slots)
        combine(residual, self.outputs(x, routes), routes)
        if self.shared:
            self.shared.add_to(residual, x, slots)
