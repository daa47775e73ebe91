"""What each use of FP8 costs a real model in perplexity. It runs on a CPU, through the kernels' references.

    python benchmarks/fp8_perplexity.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--text FILE]

The model is transformers' own in float32, with operands rounded as the server rounds them.
Each percentage is against the line before.
The default text is Python's language reference.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tokenbus.kernels.gemm.fp8 import dequantize, saturate
from tokenbus.kernels.gemm.rounding import round_rows
from tokenbus.stages.executor.quantized.formats import Float8

CONTEXT = 1024


def projections_of(model):
    return [module for name, module in model.named_modules() if name.endswith("_proj")]


def round_weights(model):
    for projection in projections_of(model):
        projection.weight.copy_(dequantize(*Float8().round(projection.weight), torch.float32))


def round_activations(model):
    for projection in projections_of(model):
        projection.register_forward_pre_hook(lambda _, x: round_rows(x[0][0]).widen(torch.float32)[None])


def round_cache(model):
    def attend(module, query, key, value, *rest, **options):
        return sdpa_attention_forward(
            module, query, saturate(key).float(), saturate(value).float(), *rest, **options
        )

    AttentionInterface.register("fp8_cache", attend)
    model.set_attn_implementation("fp8_cache")


def perplexity(model, passages):
    return math.exp(sum(model(ids[None], labels=ids[None]).loss for ids in passages) / len(passages))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--passages", type=int, default=8, help=f"of {CONTEXT} tokens each")
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else " ".join("".join(topics.values()).split())
    ids = torch.tensor(AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False))
    passages = ids[: len(ids) // CONTEXT * CONTEXT].view(-1, CONTEXT)[: arguments.passages]
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    before = perplexity(model, passages)
    print(f"unrounded: {before:.3f}, on {passages.numel()} tokens", flush=True)
    for name, change in {
        "weights": round_weights,
        "and activations": round_activations,
        "and the cache": round_cache,
    }.items():
        change(model)
        after = perplexity(model, passages)
        print(f"{name}: {after:.3f} ({after / before - 1:+.2%})", flush=True)
        before = after


if __name__ == "__main__":
    main()
