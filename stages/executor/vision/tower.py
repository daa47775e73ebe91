"""What differs between vision models, inside the executor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tokenbus.stages.executor.models.weights import Weights

M = TypeVar("M", bound=torch.nn.Module)


class Tower(ABC):
    @abstractmethod
    def __init__(self, config: Any, weights: Weights, tile_size: int) -> None:
        """`config` is transformers', of the whole model."""

    @abstractmethod
    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """From one normalized tile, [1, 3, size, size], to [tile tokens, the decoder's width].

        It is captured in a CUDA graph, so it must never wait for the device.
        """


def load_module(build: Callable[[], M], weights: Weights, prefix: str) -> M:
    with torch.device("meta"):
        module = build()
    state = {name: weights.get(f"{prefix}.{name}", *one.shape) for name, one in module.state_dict().items()}
    module.load_state_dict(state, assign=True)
    return module.eval().requires_grad_(False)
