"""Tiny models with latent attention, as they are published."""

from safetensors.torch import load_file, save_file

from tests.stages.executor.checkpoints import save_checkpoint

LATENT = {
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 40,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 40,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
}
# With 24 heads, two scores are not both 0 in practice. transformers would break such a tie at random.
SPARSE = LATENT | {"index_topk": 24, "index_n_heads": 24, "index_head_dim": 32}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
GROUPED = {"n_group": 4, "topk_group": 2, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}
LATENTS = {
    "glm-4.7-flash": ("Glm4MoeLite", LATENT),
    "glm-5.2": ("GlmMoeDsa", SPARSE | {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2}),
    "deepseek-v3": ("DeepseekV3", LATENT | GROUPED),
    "deepseek-v3.2": ("DeepseekV32", SPARSE | GROUPED),
}


def save_latent(folder, kind, *, fp8=False, stacked=False, bfloat16=False, **changes):
    """Returns transformers' model, in float32 and with the weights that the checkpoint stands for."""
    family, sizes = LATENTS[kind]
    unrounded = [f"model.layers.{index}.self_attn.indexer.weights_proj" for index in range(5)]
    model = save_checkpoint(folder, family, fp8=fp8, stacked=stacked, skipped=unrounded, **sizes | changes)
    tensors, state = load_file(folder / "model.safetensors"), model.state_dict()
    if bfloat16:
        tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        for parameter in model.parameters():
            parameter.data.copy_(parameter.bfloat16())
    for name in state:
        if name.endswith("e_score_correction_bias"):  # As large as trained ones, which 16 bits would blur.
            tensors[name] = state[name].normal_(9, 0.1)
    save_file(
        {name: one.clone() for name, one in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return model
