"""What a model needs of its device's memory, and how much is left for the KV cache."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.layers.latent import LatentUp
from tokenbus.stages.executor.layers.linear import Linear
from tokenbus.stages.executor.layers.moe import Experts
from tokenbus.stages.executor.layers.quantization import bytes_a_weight
from tokenbus.stages.executor.lora.peft import count_values
from tokenbus.stages.executor.models.decoder import Decoder
from tokenbus.stages.executor.models.model import HfDefinition, Model
from tokenbus.stages.executor.quantized.formats import Format
from tokenbus.stages.executor.sampling.logprobs import PROMPT_ROWS_AT_ONCE
from tokenbus.stages.executor.scheduler.plan import Limits
from tokenbus.stages.executor.sharing.segments import mapped_gpu_bytes
from tokenbus.stages.executor.worker.graphs import Graphs
from tokenbus.stages.executor.worker.runner import Footprint, Runner

GIB = 2**30
CPU_CACHE_BYTES = 2 * GIB
"""Main memory is shared with everything else, so the cache takes this much unless one sequence needs more."""
CPU_PREFIX_BYTES = GIB // 4
"""How much of that may be touched merely to remember prefixes, unless one sequence needs more."""
CPU_CACHE_TOKENS = 2**20
"""A tiny model would otherwise get millions of blocks, whose tables take longer to make than it does."""
_GPU_RESERVE = GIB // 2
"""For graphs, kernel code and fragmentation."""
STANDBY_SHARE = 0.045
"""The most of the KV cache that gives way to a standby. With the segments' padding, that is under 5%."""
_PROCESS_BYTES = 5 * GIB // 8
"""What one more executor takes before its first tensor: its context on a GPU, or its libraries on a CPU."""
_SOLE_UTILIZATION = 0.9
"""From this --gpu-memory-utilization on, no other model is meant to share the GPU."""
_SCRATCH_TOKENS = 256
_CGROUP = Path("/sys/fs/cgroup")


def available_bytes(device: torch.device, utilization: float) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return min(free, int(total * utilization) - torch.cuda.memory_reserved(device) - mapped_gpu_bytes())
    available: int = psutil.virtual_memory().available
    try:  # a container's limit, less what it cannot reclaim
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(
            available, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"])
        )
    except (OSError, ValueError, KeyError):
        return available


class Needs(NamedTuple):
    """In bytes. Small things are left out, such as norms and routers, so a model needs no less."""

    weights: int
    cache: int = 0
    """For one sequence of the greatest length."""
    buffers: int = 0


@dataclass(frozen=True)
class Plan:
    """How a model is to run. None of this needs its weights."""

    model: Decoder | HfDefinition
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype
    limits: Limits
    outline: Model | None
    """The model on the meta device. Some that transformers defines cannot run there."""


def weight_bytes(model: Decoder | HfDefinition, dtype: torch.dtype, device: torch.device) -> int:
    if isinstance(model, HfDefinition):
        return model.parameters * dtype.itemsize
    table = model.shape.vocab_size * model.shape.hidden_size
    head = bytes_a_weight(None, model.stored_dtype, dtype, device)
    is_shared = model.storage.tied and head == dtype.itemsize
    prefix = model.storage.prefixes[0]
    layers = (
        _layer_bytes(model, one, f"{prefix}.layers.{i}", dtype, device) for i, one in enumerate(model.layers)
    )
    own_head = model.head_shares.width * model.shape.hidden_size if model.head_shares else table
    tables = (table + model.other_parameters) * dtype.itemsize + (0 if is_shared else own_head * head)
    return int(tables) + sum(layers)


def _layer_bytes(model: Decoder, layer: object, prefix: str, dtype: torch.dtype, device: torch.device) -> int:
    total = 0.0
    for part in {id(part): part for part in _matrices_in(layer)}.values():
        kept = _format_of(model, [f"{prefix}.{module}" for module in part.modules])
        size = bytes_a_weight(kept, model.stored_dtype, dtype, device)
        if isinstance(part, LatentUp):  # It is neither quantized nor packed.
            size = dtype.itemsize
        total += size * (part.parameters if isinstance(part, Linear) else part.routed_parameters)
    return int(total)


def _format_of(model: Decoder, modules: list[str]) -> Format | None:
    """Projections that are fused with an unquantized one are widened."""
    if (scheme := model.storage.quantization) is None:
        return None
    formats = [scheme.likely_format_of(module) for module in modules]
    return formats[0] if all(formats) else None


def _matrices_in(owner: object) -> Iterator[Linear | Experts]:
    if isinstance(owner, Linear | Experts):
        yield owner
    for part in vars(owner).values():
        if hasattr(part, "load"):
            yield from _matrices_in(part)


def stranded_bytes(plan: Plan) -> int:
    """About the most that loading leaves unusable on a GPU, where weights pin the memory of temporaries.

    Those are of one matrix at a time. For Qwen3-8B in AWQ this gives 0.75 GiB, and 0.6 GiB was measured.
    """
    if plan.device.type != "cuda" or not isinstance(plan.model, Decoder):
        return 0
    parts = (part for layer in plan.model.layers for part in _matrices_in(layer))
    return max(8 * part.parameters if isinstance(part, Linear) else part.routed_parameters for part in parts)


def needs_of(plan: Plan, settings: Settings, draft_model: Decoder | None) -> Needs:
    model, device, dtype, limits = plan.model, plan.device, plan.dtype, plan.limits
    weights = weight_bytes(model, dtype, device)
    if (outline := plan.outline) is None:
        return Needs(weights)
    footprint = Footprint()
    if (asked := settings.speculation) and asked.method != "none":  # An unasked head gives way.
        limits = replace(limits, drafts=asked.num_speculative_tokens)
        if draft_model:
            weights += weight_bytes(draft_model, dtype, device)
            footprint = Footprint.of_draft_model(draft_model, dtype)
        elif asked.method == "mtp" and isinstance(model, Decoder) and (head := model.mtp_head):
            weights += _layer_bytes(model, head.layer, head.modules.layer, dtype, device)
            footprint = Footprint(cache_specs=(head.cache_spec,))

    # A runner on the meta device has all the sizes, and takes no memory.
    graphs = Graphs(outline.device, enabled=False)
    runner = Runner(outline, limits, graphs, cache_dtype=plan.cache_dtype, footprint=footprint)
    buffers = _step_bytes(runner, settings, device)
    if device.type == "cuda":  # A CPU's tables take memory only as they are written.
        tables = [*vars(runner).values(), *vars(runner.inputs).values()]
        buffers += sum(one.nbytes for one in tables if isinstance(one, torch.Tensor))
        buffers += limits.slots * outline.shape.vocab_size * 4  # the counts of the penalties
        if settings.enable_lora and isinstance(model, Decoder):
            buffers += settings.max_loras * count_values(model, settings.max_lora_rank) * dtype.itemsize
    given = (settings.num_gpu_blocks_override or 0) * len(runner.groups)
    return Needs(
        weights, max(_blocks_for(runner, limits.max_model_len), given) * _block_bytes(runner), buffers
    )


def check_weights_fit(needed: int, device: torch.device, settings: Settings) -> None:
    available = available_bytes(device, settings.gpu_memory_utilization)
    if needed > available:
        raise StartupError(
            f"Too little memory: the weights need {gib(needed)} and {device} has {gib(available)} to use. "
            "Choose a smaller model, or free some memory."
        )


def cache_blocks(runner: Runner, settings: Settings) -> int:
    """Call it with the weights and the tables in place."""
    device, limits, groups = runner.model.device, runner.limits, len(runner.groups)
    spare = available_bytes(device, settings.gpu_memory_utilization) - _step_bytes(runner, settings, device)
    block_bytes, least = _block_bytes(runner), _blocks_for(runner, limits.max_model_len)
    fitting = max(spare // block_bytes, 0)
    if runner.states:
        fitting = min(fitting, runner.states.most_blocks)
    if (given := settings.num_gpu_blocks_override) is not None:  # Each of its blocks holds every layer.
        if not least <= given * groups <= fitting:
            raise StartupError(
                f"--num-gpu-blocks-override {given} does not fit: the longest sequence needs "
                f"{-(-least // groups)} blocks and memory holds {fitting // groups}. Choose a number between "
                "them, or lower --max-model-len."
            )
        return given * groups
    if fitting < least:
        longest = bisect_right(range(1, limits.max_model_len), fitting, key=partial(_blocks_for, runner))
        shorter = f"Pass --max-model-len {longest}" if longest else "Choose a smaller model"
        raise StartupError(
            f"Too little memory: {limits.max_model_len} tokens of context need {gib(least * block_bytes)} "
            f"of KV cache and {gib(spare)} is left. {shorter} or {_more_memory(device)}."
        )
    if device.type == "cuda":
        return fitting
    enough = min(CPU_CACHE_BYTES // block_bytes, groups * CPU_CACHE_TOKENS // limits.block_size)
    return min(fitting, max(least, enough))


def scratch_blocks(runner: Runner) -> int:
    """How many blocks follow the cache's own, for a standby to try itself out on."""
    return _blocks_for(runner, min(_SCRATCH_TOKENS, runner.limits.max_model_len))


def blocks_beside_standby(blocks: int, runner: Runner, settings: Settings) -> int | None:
    """How many of the `cache_blocks` are left with a standby, or None if there is no room for one.

    What STANDBY_SHARE does not cover lies beyond --gpu-memory-utilization, unless the GPU is shared.
    """
    device, utilization = runner.model.device, settings.gpu_memory_utilization
    within = available_bytes(device, utilization)
    overall = available_bytes(device, 1) if utilization >= _SOLE_UTILIZATION else within
    step = _step_bytes(runner, settings, device)
    # Weights are not among the reserved bytes. A CPU's buffers take no memory until they are used.
    standby = _PROCESS_BYTES + (torch.cuda.memory_reserved(device) + step if device.type == "cuda" else 0)

    def fitting(available: int) -> int:
        return (available - step - standby) // _block_bytes(runner) - scratch_blocks(runner)

    least = max(math.ceil((1 - STANDBY_SHARE) * blocks), _blocks_for(runner, runner.limits.max_model_len))
    left = blocks if settings.num_gpu_blocks_override else min(max(fitting(within), least), blocks)
    if runner.states:
        left = min(left, runner.states.most_blocks - scratch_blocks(runner))
    return left if left <= fitting(overall) else None


def has_room_for_process(device: torch.device) -> bool:
    """For the standby of a model without a cache."""
    return available_bytes(device, 1) > 2 * _PROCESS_BYTES


def reserved_blocks(blocks: int, runner: Runner, settings: Settings) -> int:
    """How many to leave untouched until running requests need them. Such main memory costs nothing."""
    if runner.model.device.type == "cuda" or settings.num_gpu_blocks_override is not None:
        return 0
    usual = max(CPU_PREFIX_BYTES // _block_bytes(runner), _blocks_for(runner, runner.limits.max_model_len))
    return max(blocks - usual, 0)


def _blocks_for(runner: Runner, length: int) -> int:
    """A state counts twice: a sequence that starts from a snapshot needs room for that and for its copy."""
    states = 2 * runner.states.state_blocks if runner.states else 0
    return runner.groups.most_blocks(length, runner.limits.block_size, runner.limits.step_tokens) + states


def _block_bytes(runner: Runner) -> int:
    drafter = runner.footprint.token_bytes * runner.limits.block_size
    if runner.states:
        return runner.states.block_bytes + drafter
    return runner.groups.values_per_token * runner.limits.block_size * runner.cache_dtype.itemsize + drafter


def _step_bytes(runner: Runner, settings: Settings, device: torch.device) -> int:
    """A bound on what a step allocates: a layer's activations, and copies of logits for logprobs."""
    model, limits, shape = runner.model, runner.limits, runner.model.shape
    heads = 2 * (shape.heads + shape.kv_heads) * shape.head_size
    row = (shape.hidden_size + shape.activations + heads) * model.dtype.itemsize
    if isinstance(model, Decoder) and model.storage.quantization:  # copies in FP8, or in act-order
        row += shape.hidden_size + shape.activations
    if settings.tensor_parallel_size > 1:  # what the ranks exchange, before it is put in order
        row += 2 * (shape.hidden_size + shape.activations) * model.dtype.itemsize
    if settings.enable_lora:  # gate and up in float32, and rows of the adapters' rank
        row += (2 * shape.activations + 16 * settings.max_lora_rank) * 4
    logits = (limits.sample_rows + 2 * PROMPT_ROWS_AT_ONCE) * shape.vocab_size * 4
    if settings.tensor_parallel_size > 1:
        logits *= 3
    # Twice, since captured work and eager work draw on different pools.
    return 2 * limits.step_tokens * row + logits + (_GPU_RESERVE if device.type == "cuda" else 0)


def _more_memory(device: torch.device) -> str:
    return "free the GPU, or raise --gpu-memory-utilization" if device.type == "cuda" else "free some memory"


def gib(size: int) -> str:
    return f"{max(size, 0) / GIB:.1f} GiB"
