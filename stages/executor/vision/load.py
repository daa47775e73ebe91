"""Builds a vision model's encoder. Call it before the KV cache is sized, which then leaves it its memory."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from tokenbus.schemas.images import Vision
from tokenbus.stages.executor.device import Graphs
from tokenbus.stages.executor.models.weights import Weights
from tokenbus.stages.executor.vision.encoder import TileEncoder
from tokenbus.stages.executor.vision.tower import Tower
from tokenbus.stages.folder import for_transformers
from tokenbus.stages.images.families import read_processor


def load_encoder(vision: Vision, folder: Path, weights: Weights, graphs: Graphs) -> TileEncoder:
    with for_transformers(folder) as path:
        config: Any = AutoConfig.from_pretrained(path, trust_remote_code=False)
    tower = _towers()[vision.family](config, weights, vision.tile_size)
    levels = _levels(read_processor(folder)).to(weights.device, weights.dtype)
    return TileEncoder(tower, vision, levels, config.text_config.hidden_size, graphs)


def _towers() -> dict[str, type[Tower]]:
    from tokenbus.stages.executor.vision.idefics3 import Idefics3Tower  # slow to import

    return {"Idefics3ForConditionalGeneration": Idefics3Tower}


def _levels(processor: dict[str, Any]) -> torch.Tensor:
    """Rounded where transformers' processors round."""
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    levels = np.tile(np.arange(256.0) * scale, (3, 1)).astype(np.float32)
    if processor.get("do_normalize", True):
        mean, std = (np.array(processor.get(key, 0.5), np.float32) for key in ("image_mean", "image_std"))
        levels = (levels - mean.reshape(-1, 1)) / std.reshape(-1, 1)
    return torch.from_numpy(levels)
