"""What the executor knows of a model, whoever defines it: before its weights are loaded, and after."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.layout import Layout
from tokenbus.stages.executor.kv_cache.specs import CacheSpec, StateSpec


class NotDefinedHere(StartupError):
    """We do not define this model, though transformers may."""


def require(family: str, setting: str, value: object, known: Sequence[object]) -> None:
    if value not in known:
        raise NotDefinedHere(f"tokenbus does not define {family} with {setting} {value!r}.")


@dataclass(frozen=True)
class Shape:
    """The sizes that a step's buffers are made for."""

    vocab_size: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    """This and `kv_heads` are the most that any layer has."""
    activations: int
    """A bound on the values that a token has in a layer at once, besides its state and its heads."""


@dataclass(frozen=True)
class HfDefinition:
    """A model that transformers defines. It is here because the package `hf` is slow to import."""

    name: str
    network_class: Any
    config: Any
    parameters: int
    stored_dtype: torch.dtype | None
    skeleton: Any
    """The network on the meta device."""


class Model(Protocol):
    """A step calls `embed`, then `run_layers` on the same rows, and then `project` on some of them."""

    shape: Shape
    device: torch.device
    dtype: torch.dtype
    logits_dtype: torch.dtype

    @property
    def cache_specs(self) -> Sequence[CacheSpec | StateSpec]: ...
    def embed(self, token_ids: torch.Tensor, hidden: torch.Tensor) -> None: ...
    def run_layers(self, caches: list[Any], layout: Layout, hidden: torch.Tensor) -> None: ...
    def last_states(self, hidden: torch.Tensor) -> torch.Tensor: ...
    def project(self, hidden: torch.Tensor, logits: torch.Tensor) -> None: ...
