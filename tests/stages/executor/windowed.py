"""Tiny gpt-oss and Gemma 4 models: as transformers saves them, and as Gemma 4 is published."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.stages.executor.harness import save_model

GPT_OSS = {"num_hidden_layers": 4, "sliding_window": 21, "num_local_experts": 6, "num_experts_per_tok": 2}
GEMMA = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": 21,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 1,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 8.0,
}
"""As in the published ones, a full layer has half the KV of a windowed one."""
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
SMALL = {
    "attention_k_eq_v": False,
    "num_key_value_heads": 2,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 256,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
"""As in E2B."""
WINDOWED = {
    "gpt-oss": ("GptOss", GPT_OSS),
    "gemma": ("Gemma4Text", GEMMA),
    "gemma with experts": ("Gemma4Text", GEMMA | EXPERTS),
    "small gemma": ("Gemma4Text", GEMMA | SMALL),
}


def save_windowed(folder, kind, **changes):
    """Returns transformers' model."""
    family, sizes = WINDOWED[kind]
    model = save_model(folder, family, **sizes | changes)
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("sinks"):
            tensor.normal_(2, 2)
        elif name.endswith("gate_up_proj_bias"):  # enough to reach the clamps
            tensor.normal_(0, 4)
        elif name.endswith(("layer_scalar", "per_expert_scale")):
            tensor.uniform_(0.5, 1.1)
        elif name.endswith("k_norm.weight"):  # Gemma does not scale its scores, and keeps these small.
            tensor *= 1.5 * len(tensor) ** -0.5
    model.save_pretrained(folder)
    return model


def publish_gemma(folder, wrapper="Gemma4", model_type="gemma4"):
    """Put the decoder inside a vision model, and spell its config as Google does."""
    path = folder / "model.safetensors"
    tensors = {
        name.replace("model.", "model.language_model.", 1): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    unread = {"model.embed_vision.embedding_projection.weight": torch.full([3], torch.nan)}
    save_file(tensors | unread, path, {"format": "pt"})
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"], text["per_layer_config"]
    scheme = {"quantization_config": text.pop("quantization_config", None)}
    text |= {name: GEMMA[name] for name in ("global_head_dim", "num_global_key_value_heads")}
    text |= {"use_bidirectional_attention": "vision", "model_type": f"{model_type}_text"}
    config = {"architectures": [f"{wrapper}ForConditionalGeneration"], "model_type": model_type}
    config |= {"tie_word_embeddings": True, "vision_config": {}, "audio_config": None, "text_config": text}
    (folder / "config.json").write_text(json.dumps(config | scheme))
