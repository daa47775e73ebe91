"""Counts the distinct experts that a decode step reads, and gives the roofline that follows on an H100.

    python benchmarks/make_model.py qwen3-30b-a3b models/qwen3-30b-a3b
    python benchmarks/experts.py models/qwen3-30b-a3b solo chat [--quantization fp8]

Each layer leaves its groups' sizes on the device. They are summed there and read once, at the end. The
roofline is that of docs/performance.md: prefill arithmetic, plus decode traffic for weights and KV cache.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from engine_direct import drive
from timing import BYTES_A_SECOND, FLOPS

from tokenbus.cli.bench.workloads import WORKLOADS
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.layers.moe import Experts
from tokenbus.stages.executor.loader import load_engine
from tokenbus.stages.executor.worker.runner import Runner
from tokenbus.stages.model.config import load_card
from tokenbus.stages.model.vocab import Vocab


def experts_of(model):
    return [layer.mlp for layer in model.layers if isinstance(layer.mlp, Experts)]


def count_experts(engine, card, workload):
    """The model, and the mean over its layers and over the steps in which every stream decodes."""
    forward, seen, models = Runner.forward, [], set()

    def counted(runner, plan, *rest):
        launched = forward(runner, plan, *rest)
        if len(plan.decodes) == workload.streams and not plan.prefills:
            counts = torch.stack([experts.counts for experts in experts_of(runner.model)])
            seen.append((counts > 0).sum(1))
            models.add(runner.model)
        return launched

    with mock.patch.object(Runner, "forward", counted):
        drive(engine, card, replace(workload, requests=workload.streams))
    return models.pop(), torch.stack(seen).float().mean().item()


def roofline(model, workload, distinct):
    """Output tokens a second, with 16-bit activations."""
    shape, layers, mixture = model.shape, model.layers, experts_of(model)[0]
    one_a_layer = sum(experts.parameters // experts.count for experts in experts_of(model))
    shared = model.projection_parameters - mixture.count * one_a_layer
    prompt, output = workload.prompt_tokens, workload.output_tokens
    attention = 2 * prompt * len(layers) * shape.heads * shape.head_size
    prefill = workload.streams * prompt * (2 * (shared + mixture.top_k * one_a_layer) + attention)
    weights = (shared + distinct * one_a_layer) * (1 + 2 / 128 if model.storage.quantization else 2)
    cache = (
        workload.streams * (prompt + output / 2) * sum(spec.values_per_token for spec in model.cache_specs)
    )
    step = weights + 2 * (shape.vocab_size * shape.hidden_size + cache)
    return workload.streams * output / (prefill / FLOPS + output * step / BYTES_A_SECOND)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a model folder; its weights are not read")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--quantization", choices=["auto", "fp8"], default="auto")
    arguments = parser.parse_args()
    folder, sizes = arguments.folder, {"max_model_len": 16384, "max_num_seqs": 256}
    settings = Settings(model=str(folder), load_format="dummy", quantization=arguments.quantization, **sizes)
    vocab = Vocab.load(folder)
    card = load_card(settings, folder, vocab)
    engine = load_engine(settings, card, folder, vocab, name="experts", progress=lambda _: None)
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        model, distinct = count_experts(engine, card, workload)
        mixture = experts_of(model)[0]
        even = mixture.count * (1 - (1 - mixture.top_k / mixture.count) ** workload.streams)
        print(
            f"{name}: a layer reads {distinct:.1f} of {mixture.count} experts a step ({even:.1f} if picks "
            f"were uniform); roofline {roofline(model, workload, distinct):.0f} output tokens a second"
        )


if __name__ == "__main__":
    main()
