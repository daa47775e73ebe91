"""Per-layer embeddings, as the small Gemmas have them: a token brings each layer a short input of its own."""

from typing import Any

import torch

from tokenbus.kernels.gates import geglu
from tokenbus.kernels.norm import add_normed
from tokenbus.stages.executor.layers.linear import Linear
from tokenbus.stages.executor.layers.norm import read_norm
from tokenbus.stages.executor.layers.quantization import WeightLoader


def embed_scaled(table: torch.Tensor, token_ids: torch.Tensor, size: int, out: torch.Tensor) -> None:
    """Times the root of `size`, which is rounded to the table's type as it was in training."""
    torch.index_select(table, 0, token_ids, out=out)
    out *= torch.tensor(size**0.5, dtype=table.dtype).item()


class LayerInputs:
    """Makes all layers' inputs, from a table and from the token's embedding."""

    def __init__(self, config: Any) -> None:
        self._size, self._eps = config.hidden_size_per_layer_input, config.rms_norm_eps
        self.width = config.num_hidden_layers * self._size
        self._table_shape = config.vocab_size_per_layer_input, self.width
        self._projection = Linear(config.hidden_size, {"per_layer_model_projection": self.width})
        self.parameters = config.vocab_size_per_layer_input * self.width + self._projection.parameters

    def load(self, loader: WeightLoader, prefix: str) -> None:
        self._table = loader.weights.get(f"{prefix}.embed_tokens_per_layer.weight", *self._table_shape)
        self._norm = read_norm(loader.weights, f"{prefix}.per_layer_projection_norm", self._size)
        self._projection.load(loader, prefix)

    def __call__(self, token_ids: torch.Tensor, embeddings: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """[rows, size] for each layer."""
        inputs = embeddings.new_empty(len(embeddings), self.width)
        embed_scaled(self._table, token_ids, self._size, inputs)
        projected = self._projection(embeddings).view(-1, self._size)
        eps = self._eps * self._projection.inputs  # in place of dividing the projection by the root of that
        add_normed(inputs.view_as(projected), projected, self._norm, eps, 2**-0.5)
        return inputs.view(len(inputs), -1, self._size).unbind(1)


class LayerInputGate:
    """Lets one layer's input into the residual stream."""

    def __init__(self, config: Any) -> None:
        hidden, size, self._eps = config.hidden_size, config.hidden_size_per_layer_input, config.rms_norm_eps
        self._gate = Linear(hidden, {"per_layer_input_gate": size})
        self._out = Linear(size, {"per_layer_projection": hidden})

    def load(self, loader: WeightLoader, prefix: str) -> None:
        self._gate.load(loader, prefix)
        self._out.load(loader, prefix)
        self._norm = read_norm(loader.weights, f"{prefix}.post_per_layer_input_norm", self._gate.inputs)

    def add_to(self, residual: torch.Tensor, own_input: torch.Tensor, factor: float) -> None:
        """`factor` scales the sum."""
        gated = self._gate(residual)
        geglu(gated, own_input)
        add_normed(residual, self._out(gated), self._norm, self._eps, factor)
