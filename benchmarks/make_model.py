"""Writes a model folder with a Qwen3 shape and no weights, to serve with `--load-format dummy`.

    python benchmarks/make_model.py qwen3-8b models/qwen3-8b

Speed depends on the shape and not on the values, so a benchmark needs no download. The tokenizer spells
any text byte by byte, decodes every other id to a word, and has the thinking and tool markers.
"""

import argparse
import json
from itertools import islice, product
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
    pieces += [space + "".join(word) for word in islice(product(syllables, repeat=3), room)]

    tokenizer = Tokenizer(BPE({piece: token for token, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, ByteDecoder()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(MARKERS)
    return tokenizer


def write_model(shape: str, folder: Path, **changes: int) -> None:
    config = FAMILY | SHAPES[shape] | changes
    tokenizer = make_tokenizer(config["vocab_size"])
    config["eos_token_id"] = tokenizer.token_to_id(TURN_END)
    usage = {"eos_token": TURN_END, "pad_token": PAD, "chat_template": CHAT_TEMPLATE}
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | usage, indent=2)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if any(arguments.folder.glob("*.safetensors")):
        parser.error(f"{arguments.folder} holds a real model. Give another folder.")
    write_model(arguments.shape, arguments.folder)
