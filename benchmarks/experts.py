"""Times a mixture of experts in this process, beside its roofline on an H100 or H200.

    python benchmarks/make_model.py qwen3-30b-a3b models/qwen3-30b-a3b
    python benchmarks/experts.py models/qwen3-30b-a3b solo think prefill [--quantization fp8]

The roofline is that of docs/performance.md: prefill arithmetic, twice as fast in FP8, plus decode traffic for
weights and KV cache. It depends on how many distinct experts a step reads. So each layer leaves its groups'
sizes on the device, where they are collected and read once, at the end. Each stream makes one request.
"""

import argparse
from dataclasses import replace
from enum import Enum
from pathlib import Path
from unittest import mock

import torch
from engine_direct import drive
from timing import BYTES_A_SECOND, FLOPS

from tokenbus.cli.bench.workloads import WORKLOADS
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.kv_cache.specs import CacheSpec
from tokenbus.stages.executor.layers.moe import Experts
from tokenbus.stages.executor.loader import load_engine
from tokenbus.stages.executor.worker.runner import Runner
from tokenbus.stages.model.config import load_card
from tokenbus.stages.model.vocab import Vocab


def experts_of(model):
    return [layer.mlp for layer in model.layers if isinstance(layer.mlp, Experts)]


def count_experts(engine, card, workload):
    """The seconds, and the mean over the layers and over the steps in which every stream decodes, if any."""
    forward, seen = Runner.forward, []
    counts = [experts.counts for experts in experts_of(engine.worker.runner.model)]

    def counted(runner, staged, prefill):
        launched = forward(runner, staged, prefill)
        if len(staged.chunks) == workload.streams and not prefill:
            seen.append(torch.stack(counts))
        return launched

    with mock.patch.object(Runner, "forward", counted):
        seconds, _ = drive(engine, card, workload)
    return seconds, (torch.stack(seen) > 0).sum(2).float().mean().item() if seen else None


def tensors_in(part):
    if isinstance(part, torch.Tensor):
        yield part
    elif isinstance(part, tuple | list) or type(part).__module__.startswith("tokenbus"):
        for inner in part if isinstance(part, tuple | list) else vars(part).values():
            yield from () if isinstance(inner, Enum) else tensors_in(inner)


def bytes_in(part):
    """Of its weights as they are held, so in any format."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(part)}.values())


def mean_keys(first, last, most):
    """How many positions the tokens of a range attend to, on average."""
    return torch.arange(first + 1, last + 1).clamp(max=most or last).double().mean().item()


def attention_costs(model, workload):
    """A prompt token's operations, and the cached values that an output token reads."""
    prompt, end = workload.prompt_tokens, workload.prompt_tokens + workload.output_tokens
    operations = values = chosen = 0
    for attention in (layer.attention for layer in model.layers):
        spec = attention.cache_spec
        if not isinstance(spec, CacheSpec):
            continue
        if spec.index_size:
            chosen = attention.top_k
            operations += 2 * attention.index_queries.width * mean_keys(0, prompt, 0)
            values += spec.index_size * mean_keys(prompt, end, 0)
        lanes, most = 2 * model.shape.heads * spec.head_size, spec.window or chosen
        if spec.is_latent:  # The floor is that of expanded keys and values, which take less arithmetic.
            lanes = attention.up.width + model.shape.heads * spec.rotary_size
        operations += 2 * lanes * mean_keys(0, prompt, most)
        values += (spec.values_per_token - spec.index_size) * mean_keys(prompt, end, most)
    return operations, values


def least_seconds(model, workload, distinct):
    """For one request of every stream, with 16-bit activations and cache."""
    shape, mixtures = model.shape, experts_of(model)
    count, top_k, quantization = mixtures[0].count, mixtures[0].top_k, model.storage.quantization
    unused = sum(3 * (count - top_k) * one.hidden * one.width for one in mixtures)
    unread = bytes_in([(one.gate_up, one.down) for one in mixtures]) * (1 - distinct / count)
    operations, values = attention_costs(model, workload)
    operations += (1 if quantization and quantization.has_fp8_blocks else 2) * (
        model.projection_parameters - unused
    )
    step = (
        bytes_in(model.layers)
        - unread
        + 2 * (shape.vocab_size * shape.hidden_size + workload.streams * values)
    )
    prefill = workload.streams * workload.prompt_tokens * operations
    return prefill / FLOPS + workload.output_tokens * step / BYTES_A_SECOND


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
    model = engine.worker.runner.model
    for name in arguments.workloads:
        workload = replace(WORKLOADS[name], requests=WORKLOADS[name].streams)
        (seconds, distinct), mixture = count_experts(engine, card, workload), experts_of(model)[0]
        even = mixture.count * (1 - (1 - mixture.top_k / mixture.count) ** workload.streams)
        least = least_seconds(model, workload, distinct := distinct or even)
        kind = "prompt" if name == "prefill" else "output"
        tokens = workload.streams * getattr(workload, f"{kind}_tokens")
        print(
            f"{name}: a layer reads {distinct:.1f} of {mixture.count} experts a step ({even:.1f} if picks "
            f"were uniform); {tokens / seconds:.0f} {kind} tokens a second, or {least / seconds:.0%} of "
            f"the roofline of {tokens / least:.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
