"""The weights of RMS norms, in the two forms that checkpoints store them."""

import torch

from tokenbus.stages.executor.weights import Weights


def widened(weight: torch.Tensor) -> torch.Tensor:
    """In 32 bits or more, for a weight that something is folded into."""
    return weight.to(torch.promote_types(weight.dtype, torch.float32))


def read_norm(weights: Weights, module: str, size: int, *, zero_centered: bool = False) -> torch.Tensor:
    """A zero-centered norm scales by 1 + weight, a sum that 16 bits would round coarsely."""
    name = f"{module}.weight"
    weight = weights.get(name, size)
    if not zero_centered:
        return weight
    scale = widened(weight)
    return 1 + scale if weights.has(name) else scale  # Random weights are drawn around 1 already.
