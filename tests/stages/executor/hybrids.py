"""Tiny Qwen3.5 models, dense and with experts: as transformers saves them, and as they are published."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.stages.executor.checkpoints import save_checkpoint

DENSE = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SPARSE = DENSE | {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 48,
}
HYBRIDS = {"dense": ("Qwen3_5Text", DENSE), "sparse": ("Qwen3_5MoeText", SPARSE)}


def save_published(folder, kind, *, fp8=False, stacked=False, **changes):
    """Inside a vision model, with a draft head beside it. Returns transformers' model of the text part."""
    family, sizes = HYBRIDS[kind]
    small = [f"model.layers.{index}.linear_attn.in_proj_{gate}" for index in range(4) for gate in "ab"]
    model = save_checkpoint(folder, family, fp8=fp8, stacked=stacked, skipped=small, **sizes | changes)

    def published(name):
        return name.replace("model.", "model.language_model.", 1)

    path = folder / "model.safetensors"
    tensors = {published(name): tensor.clone() for name, tensor in load_file(path).items()}
    unread = {name: torch.full([3], torch.nan) for name in ("model.visual.pos_embed.weight", "mtp.fc.weight")}
    save_file(tensors | unread, path, {"format": "pt"})

    text, name = json.loads((folder / "config.json").read_text()), family.removesuffix("Text")
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": getattr(transformers, f"{name}Config").model_type,
        "tie_word_embeddings": text.pop("tie_word_embeddings"),
        "vision_config": {},
    }
    del text["architectures"]
    if scheme := text.pop("quantization_config", None):
        skipped = [*map(published, scheme["modules_to_not_convert"]), "model.visual"]
        config["quantization_config"] = scheme | {"modules_to_not_convert": skipped}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text}))
    return model
