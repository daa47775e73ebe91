"""Writes a model folder with a Qwen3 or Qwen3.5 shape and no weights, to serve with `--load-format dummy`.

    python benchmarks/make_model.py qwen3-8b models/qwen3-8b

Speed depends on the shape and not on the values, so a benchmark needs no download. The tokenizer spells
any text byte by byte, decodes every other id to a word, and has the thinking and tool markers. A shape
that ends in -fp8 is declared as FP8 in blocks, as Qwen publishes it.
"""

import argparse
import json
from itertools import chain, islice, product
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel as ByteDecoder
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

VOCAB_SIZE = 151_936
FAMILY = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": VOCAB_SIZE,
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40_960,
    "torch_dtype": "bfloat16",
}
SHAPES = {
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

HYBRID_FAMILY = {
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
HYBRID_SHAPES = {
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
FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", "linear_attn.in_proj_a", "linear_attn.in_proj_b"],
}
NAMES = [shape + suffix for shape in SHAPES | HYBRID_SHAPES for suffix in ("", "-fp8")]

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
    """As Qwen3.5 is published."""
    name = "Qwen3_5Moe" if "num_experts" in text else "Qwen3_5"
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": False,
        "text_config": text,
    }


def write_model(name: str, folder: Path, **changes: int) -> None:
    shape = name.removesuffix("-fp8")
    config = (FAMILY | SHAPES[shape] if shape in SHAPES else HYBRID_FAMILY | HYBRID_SHAPES[shape]) | changes
    tokenizer = make_tokenizer(config["vocab_size"])
    config["eos_token_id"] = tokenizer.token_to_id(TURN_END)
    if shape in HYBRID_SHAPES:
        config = in_a_vision_model(config)
    if shape != name:
        config["quantization_config"] = FP8
    usage = {"eos_token": TURN_END, "pad_token": PAD, "chat_template": CHAT_TEMPLATE}
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | usage, indent=2)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=NAMES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if any(arguments.folder.glob("*.safetensors")):
        parser.error(f"{arguments.folder} holds a real model. Give another folder.")
    write_model(arguments.shape, arguments.folder)
