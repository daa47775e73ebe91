"""Runs a batch of inputs through a transformers network, and gives each one's vector as its job wants it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenbus.schemas.pooling import PoolingParams
from tokenbus.schemas.status import SettingValues
from tokenbus.stages.executor.pooling import heads
from tokenbus.stages.executor.pooling.batcher import Item
from tokenbus.stages.model.pooling_config import Mode, Recipe


class PoolingModel(ABC):
    def __init__(self, network: Any, recipe: Recipe) -> None:
        self._network, self._recipe = network, recipe
        self._device: torch.device = network.device
        self._pad: int | None = getattr(network.config, "pad_token_id", None)
        self._has_types = getattr(network.config, "type_vocab_size", 0) > 1

    def resolved(self) -> SettingValues:
        return {"device": str(self._device), "dtype": str(self._network.dtype).removeprefix("torch.")}

    @torch.inference_mode()
    def pool(self, items: list[Item]) -> list[bytes]:
        """Raises if the network does, or if a result is not finite."""
        outputs = self._forward(items).float().cpu()
        if not outputs.isfinite().all():
            raise FloatingPointError("the model's output is not finite; --dtype float32 may avoid that")
        alike: defaultdict[PoolingParams, list[int]] = defaultdict(list)
        for index, item in enumerate(items):
            alike[item.job.pooling].append(index)
        vectors = [b""] * len(items)
        for params, indices in alike.items():
            finished = self._finish(outputs[indices], params).numpy().astype("<f4", copy=False)
            for index, vector in zip(indices, finished, strict=True):
                vectors[index] = vector.tobytes()
        return vectors

    @abstractmethod
    def _forward(self, items: list[Item]) -> Tensor: ...

    @abstractmethod
    def _finish(self, outputs: Tensor, params: PoolingParams) -> Tensor: ...

    def _inputs(self, items: list[Item], pad: int) -> dict[str, Tensor]:
        """Padded on the right, so that a token's position does not depend on its batch."""
        lengths = np.array([len(item.ids) for item in items])
        mask = np.arange(lengths.max()) < lengths[:, None]
        arrays = {"input_ids": np.full(mask.shape, pad), "attention_mask": mask.astype(np.int64)}
        arrays["input_ids"][mask] = [token for item in items for token in item.ids]
        if self._has_types:
            types = arrays["token_type_ids"] = np.zeros(mask.shape, np.int64)
            for index, item in enumerate(items):
                if item.job.type_ids is not None:
                    types[index, : lengths[index]] = item.job.type_ids[item.row]
        return {name: torch.from_numpy(array).to(self._device) for name, array in arrays.items()}


class Embedder(PoolingModel):
    def __init__(self, network: Any, recipe: Recipe, layers: Sequence[heads.Step]) -> None:
        super().__init__(network, recipe)
        causal = any(getattr(module, "is_causal", False) for module in network.modules())
        self._modes: tuple[Mode, ...] = recipe.modes or ("lasttoken" if causal else "mean",)
        self._layers = layers

    def _forward(self, items: list[Item]) -> Tensor:
        inputs = self._inputs(items, max(self._pad or 0, 0))
        hidden = self._network(**inputs).last_hidden_state
        starts = torch.tensor([min(item.job.pool_from, len(item.ids) - 1) for item in items])
        past_prompt = torch.arange(hidden.shape[1]) >= starts[:, None]
        mask = inputs["attention_mask"].bool() & past_prompt.to(self._device)
        vectors = torch.cat([heads.pool(mode, hidden, mask) for mode in self._modes], -1)
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors

    def _finish(self, outputs: Tensor, params: PoolingParams) -> Tensor:
        if params.dimensions is None and params.activation is None:
            # The model's own `truncate_dim` cuts last, and so leaves less than unit length.
            whole = functional.normalize(outputs, dim=-1) if self._recipe.normalize else outputs
            return whole[:, : self._recipe.width]
        cut = outputs[:, : params.dimensions or self._recipe.width]
        normalize = self._recipe.normalize if params.activation is None else params.activation
        return functional.normalize(cut, dim=-1) if normalize else cut


class Classifier(PoolingModel):
    def __init__(self, network: Any, recipe: Recipe) -> None:
        super().__init__(network, recipe)
        self._activate = heads.activation(recipe.activation)

    def _forward(self, items: list[Item]) -> Tensor:
        pad = self._pad
        if pad is None or pad < 0:  # A decoder finds its last token as the last that is not padding.
            pad = min(set(range(len(items) + 1)) - {item.ids[-1] for item in items})
            self._network.config.pad_token_id = pad
        logits: Tensor = self._network(**self._inputs(items, pad)).logits
        return logits

    def _finish(self, outputs: Tensor, params: PoolingParams) -> Tensor:
        return outputs if params.activation is False else self._activate(outputs)
