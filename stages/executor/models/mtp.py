"""A head for multi-token prediction: one more layer, which guesses the token after next.

It takes the model's state at a position, after the final norm, and the next token's embedding. It normalizes
both, joins them with the embedding first, and projects them to the layer's width. The layer's output, after a
norm of its own, goes to the model's LM head, and stands in for the model's state in the next guess.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn import functional

from tokenbus.kernels.layout import Layout
from tokenbus.kernels.norm import rms_norm
from tokenbus.stages.executor.kv_cache.specs import CacheSpec, StateSpec
from tokenbus.stages.executor.layers.norm import read_norm
from tokenbus.stages.executor.layers.quantization import WeightLoader
from tokenbus.stages.executor.weights import Weights

if TYPE_CHECKING:
    from tokenbus.stages.executor.models.decoder import Decoder, DecoderLayer


class MtpModules(NamedTuple):
    """The names of a head's parts in a checkpoint."""

    layer: str
    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str


class MtpHead:
    def __init__(self, config: Any, layer: "DecoderLayer", modules: MtpModules) -> None:
        self.layer = layer
        self.modules, self._hidden, self._eps = modules, config.hidden_size, config.rms_norm_eps

    @property
    def cache_spec(self) -> CacheSpec | StateSpec:
        return self.layer.attention.cache_spec

    def is_in(self, weights: Weights) -> bool:
        """Even in part, so that `load` says what is missing."""
        return any(weights.has(f"{module}.weight") for module in self.modules)

    def load(self, model: "Decoder", weights: Weights) -> None:
        modules, hidden = self.modules, self._hidden
        self._model, self._angles = model, model.angles_for(self.layer)
        self._projection = weights.get(f"{modules.projection}.weight", hidden, 2 * hidden)
        self._embedding_norm, self._state_norm, self._final_norm = (
            read_norm(weights, name, hidden, zero_centered=self.layer.zero_centered)
            for name in (modules.embedding_norm, modules.state_norm, modules.final_norm)
        )
        self.layer.load(WeightLoader(weights, model.storage.quantization), modules.layer)

    def store(self, states: torch.Tensor, token_ids: torch.Tensor, cache: Any, layout: Layout) -> None:
        """Write the rows' KV, which is all that later guesses need of them."""
        self.layer.store(self._join(states, token_ids), cache, layout, self._angles)

    def predict(
        self, states: torch.Tensor, token_ids: torch.Tensor, cache: Any, layout: Layout, logits: torch.Tensor
    ) -> torch.Tensor:
        """Returns the states that the `logits` came from."""
        hidden = self._join(states, token_ids)
        self.layer(hidden, cache, layout, self._angles)
        states = rms_norm(hidden, self._final_norm, self._eps)
        self._model.unembed(states, logits)
        return states

    def _join(self, states: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
        embeddings = torch.empty_like(states)
        self._model.embed(token_ids, embeddings)
        halves = (
            rms_norm(embeddings, self._embedding_norm, self._eps),
            rms_norm(states, self._state_norm, self._eps),
        )
        # Drafts need no equal bits, and PyTorch's product has no kernels to compile at start-up.
        return functional.linear(torch.cat(halves, 1), self._projection)
