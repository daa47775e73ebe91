"""What the runner and the sampler need of a model, whoever defines it."""

from collections.abc import Sequence
from typing import Protocol

import torch

from tokenbus.kernels.layout import KVCache, Layout


class Shape(Protocol):
    """The sizes that buffers and the KV cache are made for."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_size(self) -> int: ...
    @property
    def cache_values_per_token(self) -> int: ...
    @property
    def intermediate_size(self) -> int:
        """A bound on a token's activations in a layer, besides its state and its heads."""


class Model(Protocol):
    """A step calls `embed`, then `run_layers` on the same rows, and then `project` on some of them."""

    device: torch.device
    dtype: torch.dtype
    logits_dtype: torch.dtype

    @property
    def shape(self) -> Shape: ...
    @property
    def layers(self) -> Sequence[object]:
        """Each has a KV cache."""

    def embed(self, token_ids: torch.Tensor, hidden: torch.Tensor) -> None: ...
    def run_layers(self, caches: list[KVCache], layout: Layout, hidden: torch.Tensor) -> None: ...
    def last_states(self, hidden: torch.Tensor) -> torch.Tensor: ...
    def project(self, hidden: torch.Tensor, logits: torch.Tensor) -> None: ...
