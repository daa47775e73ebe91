"""Runs a batch of inputs through a transformers network, pools their tokens, and gives each its vector."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenbus.infra.errors import StartupError
from tokenbus.schemas.pooling import PoolingParams
from tokenbus.schemas.status import SettingValues
from tokenbus.stages.executor.pooling.batcher import Item
from tokenbus.stages.executor.weights import CheckpointWeights, DummyWeights, Weights
from tokenbus.stages.model.pooling_config import Layer, Mode, PoolingConfig

Step = Callable[[Tensor], Tensor]


def _pool_tokens(mode: Mode, hidden: Tensor, mask: Tensor) -> Tensor:
    """`hidden` is [inputs, positions, width], and `mask` marks one run of positions in each input."""
    positions = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    if mode in ("cls", "lasttoken"):
        chosen = (mask.int() if mode == "cls" else mask * positions).argmax(1)
        return hidden[torch.arange(len(hidden), device=mask.device), chosen].float()
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(1).float()
    weights = (mask * positions if mode == "weightedmean" else mask).float()
    total = weights.sum(1, keepdim=True)
    sums = torch.bmm(weights[:, None], hidden.float())[:, 0]
    return sums / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def activation(name: str) -> Step:
    step: Step = nn.Softmax(-1) if name == "Softmax" else getattr(nn, name)()
    return step


def load_layer(layer: Layer, width: int, folder: Path | None, device: torch.device) -> Step:
    """A module after the pooling, for inputs of `width`. Without a folder, its weights are random."""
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


class PoolingModel(ABC):
    def __init__(self, network: Any, pooler: PoolingConfig) -> None:
        self._network, self._pooler = network, pooler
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
            raise FloatingPointError("the model's output is not finite")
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
    def __init__(self, network: Any, pooler: PoolingConfig, layers: Sequence[Step]) -> None:
        super().__init__(network, pooler)
        causal = any(getattr(module, "is_causal", False) for module in network.modules())
        self._modes: tuple[Mode, ...] = pooler.modes or ("lasttoken" if causal else "mean",)
        self._layers = layers

    def _forward(self, items: list[Item]) -> Tensor:
        inputs = self._inputs(items, max(self._pad or 0, 0))
        hidden = self._network(**inputs).last_hidden_state
        starts = torch.tensor([min(item.job.pool_from, len(item.ids) - 1) for item in items])
        past_prompt = torch.arange(hidden.shape[1]) >= starts[:, None]
        mask = inputs["attention_mask"].bool() & past_prompt.to(self._device)
        vectors = torch.cat([_pool_tokens(mode, hidden, mask) for mode in self._modes], -1)
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors

    def _finish(self, outputs: Tensor, params: PoolingParams) -> Tensor:
        if params.dimensions is None and params.activation is None:
            # The model's own `truncate_dim` cuts last, and so leaves less than unit length.
            whole = functional.normalize(outputs, dim=-1) if self._pooler.normalize else outputs
            return whole[:, : self._pooler.width]
        cut = outputs[:, : params.dimensions or self._pooler.width]
        normalize = self._pooler.normalize if params.activation is None else params.activation
        return functional.normalize(cut, dim=-1) if normalize else cut


class Classifier(PoolingModel):
    def __init__(self, network: Any, pooler: PoolingConfig) -> None:
        super().__init__(network, pooler)
        self._activate = activation(pooler.activation)

    def _forward(self, items: list[Item]) -> Tensor:
        pad = self._pad
        if pad is None or pad < 0:  # A decoder finds its last token as the last that is not padding.
            pad = min(set(range(len(items) + 1)) - {item.ids[-1] for item in items})
            self._network.config.pad_token_id = pad
        logits: Tensor = self._network(**self._inputs(items, pad)).logits
        return logits

    def _finish(self, outputs: Tensor, params: PoolingParams) -> Tensor:
        return outputs if params.activation is False else self._activate(outputs)
