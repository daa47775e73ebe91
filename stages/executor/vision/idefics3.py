"""Idefics3's and SmolVLM's SigLIP encoder and connector, from transformers' modules."""

from typing import Any

import torch
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from tokenbus.stages.executor.vision.encoder import Tower, load_module
from tokenbus.stages.executor.weights import Weights


class Idefics3Tower(Tower):
    def __init__(self, config: Any, weights: Weights, tile_size: int) -> None:
        own = config.vision_config
        own._attn_implementation = "sdpa"
        self._model = load_module(lambda: Idefics3VisionTransformer(own), weights, "model.vision_model")
        self._connector = load_module(lambda: Idefics3Connector(config), weights, "model.connector")  # type: ignore[no-untyped-call]
        # A tile is never padded, so its positions are known now, and attention needs no mask.
        embeddings, side = self._model.embeddings, tile_size // own.patch_size
        blank = torch.zeros(1, 3, tile_size, tile_size, device=weights.device, dtype=weights.dtype)
        everywhere = blank.new_ones(1, side, side, dtype=torch.bool)
        no_bias = {"patch_embedding.bias": blank.new_zeros(own.hidden_size)}
        self._positions = torch.func.functional_call(embeddings, no_bias, (blank, everywhere))

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        model = self._model
        patches = model.embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2) + self._positions
        states = model.post_layernorm(model.encoder(inputs_embeds=patches).last_hidden_state)
        vectors: torch.Tensor = self._connector(states)[0]
        return vectors
