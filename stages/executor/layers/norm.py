"""The weights of RMS norms, in the two forms that checkpoints store them."""

import torch

from tokenbus.stages.executor.weights import Weights


def read_norm(weights: Weights, module: str, size: int, *, zero_centered: bool) -> torch.Tensor:
    """A zero-centered norm scales by 1 + weight, a sum that 16 bits would round coarsely."""
    weight = weights.get(f"{module}.weight", size)
    return 1 + weight.to(torch.promote_types(weight.dtype, torch.float32)) if zero_centered else weight
