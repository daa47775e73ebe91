"""What follows an embedding model's last layer: the pooling of its tokens, and the modules after that."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenbus.infra.errors import StartupError
from tokenbus.stages.executor.weights import CheckpointWeights, DummyWeights, Weights
from tokenbus.stages.model.pooling_config import Layer, Mode

Step = Callable[[Tensor], Tensor]


def pool(mode: Mode, hidden: Tensor, mask: Tensor) -> Tensor:
    """`hidden` is [inputs, positions, width], and `mask` marks one run of positions in each input."""
    places = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    if mode in ("cls", "lasttoken"):
        chosen = (mask.int() if mode == "cls" else mask * places).argmax(1)
        return hidden[torch.arange(len(hidden), device=mask.device), chosen].float()
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(1).float()
    weights = (mask * places if mode == "weightedmean" else mask).float()
    total = weights.sum(1, keepdim=True)
    sums = torch.bmm(weights[:, None], hidden.float())[:, 0]
    return sums / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def activation(name: str) -> Step:
    step: Step = nn.Softmax(-1) if name == "Softmax" else getattr(nn, name)()
    return step


def load_layer(layer: Layer, width: int, folder: Path | None, device: torch.device) -> Step:
    """`width` is its input's. Without a folder, its weights are random."""
    if layer.kind == "Normalize":
        return lambda vectors: functional.normalize(vectors, dim=-1)
    if folder is not None and not (folder / layer.path / "model.safetensors").is_file():
        raise StartupError(f"The model's module {layer.path} has no model.safetensors. Convert its weights.")
    weights: Weights = (
        DummyWeights(device, torch.float32)
        if folder is None
        else CheckpointWeights(folder / layer.path, device, torch.float32)
    )
    if layer.kind == "LayerNorm":
        scale, shift = weights.get("norm.weight", width), weights.get("norm.bias", width)
        return lambda vectors: functional.layer_norm(vectors, (width,), scale, shift)
    matrix = weights.get("linear.weight", layer.width, width)
    bias = weights.get("linear.bias", layer.width) if layer.bias else None
    activate = activation(layer.activation)
    return lambda vectors: activate(functional.linear(vectors, matrix, bias))
