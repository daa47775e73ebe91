"""Linear layers in any weight format, and the gated MLP that is made of two."""

from dataclasses import dataclass, field

import torch

from tokenbus.kernels.gemm.matmul import Epilogue
from tokenbus.stages.executor.layers.quantization import ShardedWeight, Weight, WeightLoader
from tokenbus.stages.executor.parallel.sharding import Sharding, Shares
from tokenbus.stages.executor.quantized.parts import interleave
from tokenbus.stages.executor.weights import ALL


@dataclass
class Linear:
    """One or more of a checkpoint's projections of the same input, run as one product."""

    inputs: int
    outputs: dict[str, int]
    """Each projection's name within its layer, and its width."""
    has_bias: bool = False
    interleaved: bool = False
    """Whether the projections' rows alternate, as `gated` needs. If not, they follow one another."""
    weight: Weight = field(init=False, repr=False)
    bias: torch.Tensor | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.width = sum(self.outputs.values())
        self._rows = [ALL] * len(self.outputs)
        """Those of each projection that this rank has."""
        self._shares: Shares | None = None

    @property
    def modules(self) -> list[str]:
        return list(self.outputs)

    @property
    def parameters(self) -> int:
        """Those that this rank has."""
        sizes = zip(self.outputs.values(), self._rows, strict=True)
        return self.inputs * sum(len(range(size)[rows]) for size, rows in sizes)

    def shard(self, sharding: Sharding) -> None:
        """Have only this rank's rows, and get the rest of each product from the other ranks."""
        widths = list(self.outputs.values())
        # Gate and up make one result.
        self._shares = sharding.of_columns(widths[:1] if self.interleaved else widths)
        if self._shares:
            self._rows = self._shares.own * (len(widths) if self.interleaved else 1)

    def narrow(self, shares: Shares) -> None:
        """Have only this rank's rows, and give only their product."""
        self._rows, self.width = shares.own, shares.width

    def columns(self, part: int) -> slice:
        """Where one projection's outputs are."""
        sizes = list(self.outputs.values())
        return (
            slice(part, None, len(sizes))
            if self.interleaved
            else slice(sum(sizes[:part]), sum(sizes[: part + 1]))
        )

    def load(self, loader: WeightLoader, prefix: str) -> None:
        modules = {f"{prefix}.{name}": size for name, size in self.outputs.items()}
        join = interleave if self.interleaved else torch.cat
        weight = loader.read(modules, self.inputs, join, self._rows).packed()
        self.weight = ShardedWeight(weight, self._shares) if self._shares else weight
        biased = zip(modules.items(), self._rows, strict=True) if self.has_bias else ()
        biases = [loader.weights.get(f"{name}.bias", size, rows=rows) for (name, size), rows in biased]
        self.bias = join(biases) if biases else None

    def multiply(self, x: torch.Tensor, out: torch.Tensor, end: Epilogue) -> torch.Tensor:
        self.weight.multiply(x, out, self.bias, end)
        return out

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.multiply(x, x.new_empty(x.shape[0], self.width), Epilogue.STORE)

    def gated(self, x: torch.Tensor, end: Epilogue) -> torch.Tensor:
        return self.multiply(x, x.new_empty(x.shape[0], self.width // 2), end)

    def add_to(self, residual: torch.Tensor, x: torch.Tensor) -> None:
        self.multiply(x, residual, Epilogue.ADD)


class GatedMlp:
    def __init__(
        self,
        hidden: int,
        width: int,
        *,
        bias: bool = False,
        activation: Epilogue = Epilogue.SWIGLU,
        module: str = "mlp",
    ) -> None:
        self.activation = activation
        halves = {f"{module}.{half}_proj": width for half in ("gate", "up")}
        self.gate_up = Linear(hidden, halves, bias, interleaved=True)
        self.down = Linear(width, {f"{module}.down_proj": hidden}, bias)
        self.width = self.activations = width
        self.parameters = self.gate_up.parameters + self.down.parameters

    def load(self, loader: WeightLoader, prefix: str) -> None:
        self.gate_up.load(loader, prefix)
        self.down.load(loader, prefix)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.gate_up.gated(x, self.activation))

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, _slots: torch.Tensor) -> None:
        self.down.add_to(residual, self.gate_up.gated(x, self.activation))
