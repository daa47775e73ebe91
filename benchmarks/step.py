"""Where the GPU's time goes in one decode step, beside the least that its bytes and arithmetic allow.

    python benchmarks/step.py models/qwen3-8b solo chat reasoning [--quantization fp8]

The step is the one in the middle of each workload's output, replayed as a graph. Kernels overlap, so each is
given the time from the previous one's end to its own.
"""

import argparse
import itertools
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
from timing import BYTES_A_SECOND, FLOPS, captured
from torch.profiler import ProfilerActivity, profile

from tokenbus.cli.bench.workloads import WORKLOADS
from tokenbus.infra.settings import Settings
from tokenbus.kernels.delta.state import CHUNK
from tokenbus.kernels.layout import KVCache
from tokenbus.schemas.params import SamplingParams
from tokenbus.stages.executor.layers.attention import Attention
from tokenbus.stages.executor.layers.linear import GatedMlp
from tokenbus.stages.executor.models.registry import choose_definition
from tokenbus.stages.executor.sampling.sampler import Draw
from tokenbus.stages.executor.scheduler.plan import Chunk, Limits, StepPlan
from tokenbus.stages.executor.weights import DummyWeights
from tokenbus.stages.executor.worker.graphs import Graphs
from tokenbus.stages.executor.worker.runner import Runner

LIMITS = Limits(slots=256, step_tokens=256, max_model_len=2048, block_size=64)
DECODING = [
    name for name, one in WORKLOADS.items() if one.shared_tokens + one.prompt_tokens < LIMITS.max_model_len
]


def context_of(workload):
    return workload.prompt_tokens + workload.output_tokens // 2


def lengths_of(workload):
    """Spread over a block, as they are over time."""
    streams, block = workload.streams, LIMITS.block_size
    return [context_of(workload) + (index + block // 2) % block - block // 2 for index in range(streams)]


def make_runner(model, device, workloads):
    model.load(DummyWeights(device, torch.bfloat16), LIMITS.max_model_len, lambda _: None)
    runner = Runner(model, LIMITS, Graphs(device, enabled=False))
    blocks = (sum(length // LIMITS.block_size + 1 for length in lengths_of(one)) for one in workloads)
    states = runner.states.state_blocks * max(one.streams for one in workloads) if runner.states else 0
    runner.allocate_cache(max(blocks) * len(runner.groups) + states)
    for part in (part for cache in runner.caches if isinstance(cache, KVCache) for part in cache[:2]):
        part.normal_()  # zeros would draw less power, and so run faster
    runner.inputs.tokens.random_(model.shape.vocab_size)
    return runner


def stage_step(runner, workload):
    """Returns a function that launches the step."""
    lengths, blocks = lengths_of(workload), itertools.count()
    table = [
        (group, slot, index, next(blocks))
        for group in range(len(runner.groups))
        for slot, length in enumerate(lengths)
        for index in range(length // LIMITS.block_size + 1)
    ]
    chunks = [Chunk(slot, length, 1, 1, 0) for slot, length in enumerate(lengths)]
    plan = StepPlan.empty()._replace(new_blocks=table, decodes=chunks)
    staged = runner.inputs.stage(plan, [], lengths)
    runner.inputs.lengths[: len(lengths)] = torch.tensor(lengths) + 1
    if runner.states:
        stage_states(runner.states, lengths, blocks, staged)
    options = {name: value for name, value in workload.options.items() if hasattr(SamplingParams, name)}
    job, draw = (
        SimpleNamespace(sampling=SamplingParams(**options)),
        Draw(runner.inputs, runner.logits.shape[1]),
    )
    draw.admit([SimpleNamespace(slot=slot, seed=slot, job=job) for slot in range(len(lengths))])
    rows, out = max(len(lengths), 16), runner.inputs.tokens.new_zeros(LIMITS.slots)

    def launch():
        runner._body(rows, False)
        runner._head(rows)
        draw.apply(
            runner.logits[:rows], runner.inputs.sample_rows(rows), out[:rows], filtered=draw.used_in(staged)
        )

    return launch


def stage_states(states, lengths, blocks, staged):
    """Each state stands where it would, at the start of its open chunk."""
    admitted = [
        SimpleNamespace(slot=slot, state_blocks=list(itertools.islice(blocks, states.state_blocks)))
        for slot in range(len(lengths))
    ]
    states.stage(StepPlan.empty()._replace(admitted=admitted), staged)
    states._settled_at[: len(lengths)] = torch.tensor(lengths) // CHUNK * CHUNK


def kernel_times(launch, rounds=5):
    """Each kernel's name and mean microseconds, in order."""
    graph = captured(launch)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(rounds):
            graph.replay()
        torch.cuda.synchronize()
    on_gpu = (event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    events = sorted(on_gpu, key=lambda event: event.time_range.end)
    ends = torch.tensor([event.time_range.end for event in events], dtype=torch.float64).view(rounds, -1)
    return zip((event.name for event in events[1:]), ends.diff().mean(0).tolist(), strict=False)


def parts_of(model, workload):
    """The microseconds that each part of a dense model's step cannot go below."""
    shape, cached = model.shape, sum(spec.values_per_token for spec in model.cache_specs)
    rows, layers, hidden = workload.streams, len(model.layers), shape.hidden_size
    scheme, queries = model.storage.quantization, shape.heads * shape.head_size
    size = scheme.formats[0].bits / 8 if scheme else 2

    def product(weights, size):
        return 1e6 * weights * max(size / BYTES_A_SECOND, 2 * rows / FLOPS)

    return {
        "qkv": product(layers * hidden * (queries + 2 * shape.kv_heads * shape.head_size), size),
        "out": product(layers * hidden * queries, size),
        "gate_up": product(layers * hidden * 2 * model.layers[0].mlp.width, size),
        "down": product(layers * hidden * model.layers[0].mlp.width, size),
        "head": product(hidden * shape.vocab_size, 2),
        "decode": 2e6 * sum(lengths_of(workload)) * cached / BYTES_A_SECOND,
    }


def report(name, model, workload, launch):
    plain = len(set(model.cache_specs)) == 1 and all(
        isinstance(one.attention, Attention) and isinstance(one.mlp, GatedMlp) for one in model.layers
    )
    floors = parts_of(model, workload) if plain else {}
    products, times = iter([*list(floors)[:4] * len(model.layers), "head"]), Counter()
    for kernel, microseconds in kernel_times(launch):
        part = kernel.removeprefix("_") if kernel.isidentifier() else "PyTorch"
        times[next(products) if floors and part.endswith("matmul") else part] += microseconds
    print(f"{name}: {times.total():.0f} us" + f", floor {sum(floors.values()):.0f}" * bool(floors))
    for part, microseconds in times.most_common():
        print(f"  {part:16}{microseconds:7.0f}" + (f"{floors[part]:7.0f}" if part in floors else ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a model folder; its weights are not read")
    parser.add_argument("workloads", nargs="+", choices=DECODING)
    parser.add_argument("--quantization", choices=["auto", "fp8"], default="auto")
    arguments = parser.parse_args()
    settings = Settings(model=str(arguments.folder), quantization=arguments.quantization)
    model = choose_definition(settings, arguments.folder, LIMITS.max_model_len)
    workloads = {name: WORKLOADS[name] for name in arguments.workloads}
    runner = make_runner(model, torch.device("cuda", 0), workloads.values())
    for name, workload in workloads.items():
        report(name, model, workload, stage_step(runner, workload))


if __name__ == "__main__":
    main()
