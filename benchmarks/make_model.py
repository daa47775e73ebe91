"""Writes a model folder with a published shape and no weights, to serve with `--load-format dummy`.

    python benchmarks/make_model.py qwen3-8b models/qwen3-8b
    python benchmarks/make_model.py glm-5.2-fp8 models/glm-5.2-fp8 --layers 8

Speed depends on the shape and not on the values, so a benchmark needs no download. The tokenizer spells
any text byte by byte, decodes every other id to a word, and has the thinking and tool markers. A shape is
in bfloat16, except that gpt-oss has MXFP4 experts. An ending changes that: -fp8 declares FP8 in blocks,
-awq and -gptq 4 bits in groups of 128, with and without zero points, and -bf16 no quantization.
"""

import argparse
import json
from itertools import chain, islice, product
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel as ByteDecoder
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40_960,
    "torch_dtype": "bfloat16",
}
QWEN3_SHAPES = {
    "qwen3-8b": {
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": False,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
    },
    "qwen3-0.6b": {
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    # No published model: small enough that a run measures everything but the model.
    "qwen3-tiny": {
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
}

QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "max_position_embeddings": 262_144,
    "dtype": "bfloat16",
}
QWEN3_5_SHAPES = {
    "qwen3.5-9b": {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
    },
    "qwen3.5-27b": {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "qwen3.5-35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
    },
    # No published model: it has the 27B's heads, and starts in seconds.
    "qwen3.5-small": {
        "num_hidden_layers": 8,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
}

LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
GLM = {
    "vocab_size": 154_880,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
}
LATENT_SHAPES = {
    "glm-4.7-flash": {
        **GLM,
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "num_hidden_layers": 47,
        "first_k_dense_replace": 1,
        "hidden_size": 2048,
        "intermediate_size": 10_240,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "max_position_embeddings": 202_752,
    },
    "glm-5.2": {
        **GLM,
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 78,
        "first_k_dense_replace": 3,
        "hidden_size": 6144,
        "intermediate_size": 12_288,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 2048,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        # The first three layers have an indexer, and then every fourth.
        "index_skip_topk_offset": 3,
        "index_topk_freq": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
        "max_position_embeddings": 1_048_576,
    },
    "deepseek-v3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "vocab_size": 129_280,
        "num_hidden_layers": 61,
        "first_k_dense_replace": 3,
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        "max_position_embeddings": 163_840,
    },
}

GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1.5e5,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
GPT_OSS_SHAPES = {
    "gpt-oss-20b": {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": {"num_hidden_layers": 36, "num_local_experts": 128},
}

GEMMA4 = {
    "model_type": "gemma4_text",
    "vocab_size": 262_144,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
GEMMA4_SHAPES = {
    "gemma-4-31b": {
        "num_hidden_layers": 60,
        "hidden_size": 5376,
        "intermediate_size": 21_504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
    },
    "gemma-4-26b-a4b": {
        "num_hidden_layers": 30,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "moe_intermediate_size": 704,
        "num_experts": 128,
        "top_k_experts": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
    },
}

SHAPES = {
    name: family | shape
    for family, shapes in [
        (QWEN3, QWEN3_SHAPES),
        (QWEN3_5, QWEN3_5_SHAPES),
        (LATENT, LATENT_SHAPES),
        (GPT_OSS, GPT_OSS_SHAPES),
        (GEMMA4, GEMMA4_SHAPES),
    ]
    for name, shape in shapes.items()
}
"""Lists with an entry for each layer are left to transformers, which derives them for any depth."""
VISION_MODELS = {"qwen3_5_text": "Qwen3_5", "qwen3_5_moe_text": "Qwen3_5Moe", "gemma4_text": "Gemma4"}
"""The decoders that are published inside a vision model."""

FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": [
        "lm_head",
        "linear_attn.in_proj_a",
        "linear_attn.in_proj_b",
        "eh_proj",
        "weights_proj",
    ],
}
INT4 = {"bits": 4, "group_size": 128, "modules_to_not_convert": FP8["modules_to_not_convert"]}
FORMATS = {
    "fp8": FP8,
    "awq": INT4 | {"quant_method": "awq"},
    "gptq": INT4 | {"quant_method": "gptq"},
    "bf16": None,
}
"""The endings of a shape's name, and the `quantization_config` of each."""
NAMES = [*SHAPES, *(f"{shape}-{ending}" for shape in SHAPES for ending in FORMATS)]

PAD, TURN_END = "<|endoftext|>", "<|im_end|>"
CONTROLS = [PAD, "<|im_start|>", TURN_END]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHAT_TEMPLATE = r"""
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {{- '<think>\n' if enable_thinking | default(true) else '<think>\n\n</think>\n\n' }}
{%- endif %}"""


def make_tokenizer(vocab_size: int) -> Tokenizer:
    splitter = ByteLevel(add_prefix_space=False)
    [(space, _)] = splitter.pre_tokenize_str(" ")
    syllables = ["".join(pair) for pair in product("bdfgklmnprst", "aeiou")]
    pieces = sorted(ByteLevel.alphabet())
    room = vocab_size - len(pieces) - len(CONTROLS) - len(MARKERS)
    words = chain(product(syllables, repeat=3), product(syllables, repeat=4))
    pieces += [space + "".join(word) for word in islice(words, room)]

    tokenizer = Tokenizer(BPE({piece: token for token, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, ByteDecoder()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(MARKERS)
    return tokenizer


def in_a_vision_model(text: dict) -> dict:
    return {
        "architectures": [f"{VISION_MODELS[text['model_type']]}ForConditionalGeneration"],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
        "text_config": text,
    }


def split_name(name: str) -> list[str]:
    """The shape, and the ending that names a format."""
    return [name, ""] if name in SHAPES else name.rsplit("-", 1)


def write_model(name: str, folder: Path, **changes: int) -> None:
    shape, ending = split_name(name)
    config = SHAPES[shape] | changes
    quantization = FORMATS.get(ending, config.pop("quantization_config", None))
    tokenizer = make_tokenizer(config["vocab_size"])
    config["eos_token_id"] = tokenizer.token_to_id(TURN_END)
    if config["model_type"] in VISION_MODELS:
        config = in_a_vision_model(config)
    if quantization:
        config["quantization_config"] = quantization
    usage = {"eos_token": TURN_END, "pad_token": PAD, "chat_template": CHAT_TEMPLATE}
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | usage, indent=2)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=NAMES, metavar="shape", help="\n".join(SHAPES))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="in place of the published number")
    arguments = parser.parse_args()
    shape, ending = split_name(arguments.shape)
    if shape.startswith("gpt-oss") and FORMATS.get(ending):
        parser.error("gpt-oss is served in MXFP4 or unquantized. End its name in -bf16, or in nothing.")
    if arguments.layers is not None and not 1 <= arguments.layers <= SHAPES[shape]["num_hidden_layers"]:
        parser.error(f"--layers must be from 1 to {SHAPES[shape]['num_hidden_layers']}.")
    if any(arguments.folder.glob("*.safetensors")):
        parser.error(f"{arguments.folder} holds a real model. Give another folder.")
    layers = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    write_model(arguments.shape, arguments.folder, **layers)
