"""Checks that the model fits, and gives what is left to the KV cache."""

from bisect import bisect_right
from functools import partial
from pathlib import Path

import psutil
import torch

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.layers.quantization import keeps_quantized
from tokenbus.stages.executor.models.decoder import Decoder
from tokenbus.stages.executor.models.model import HfDefinition
from tokenbus.stages.executor.sampling.logprobs import PROMPT_ROWS_AT_ONCE
from tokenbus.stages.executor.worker.runner import Runner

GIB = 2**30
CPU_CACHE_BYTES = 2 * GIB
"""Main memory is shared with everything else, so the cache takes this much unless one sequence needs more."""
CPU_PREFIX_BYTES = GIB // 4
"""How much of that may be touched merely to remember prefixes, unless one sequence needs more."""
CPU_CACHE_TOKENS = 2**20
"""A tiny model would otherwise get millions of blocks, whose tables take longer to make than it does."""
_GPU_RESERVE = GIB // 2
"""For graphs, kernel code and fragmentation."""
_CGROUP = Path("/sys/fs/cgroup")


def available_bytes(device: torch.device, utilization: float) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return min(free, int(total * utilization) - torch.cuda.memory_reserved(device))
    available: int = psutil.virtual_memory().available
    try:  # a container's limit, less what it cannot reclaim
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return available


def check_weights_fit(
    model: Decoder | HfDefinition, dtype: torch.dtype, device: torch.device, settings: Settings
) -> None:
    needed = model.parameters * dtype.itemsize
    if isinstance(model, Decoder) and model.storage.quantization and keeps_quantized(device):
        bits = min((one.bits for one in model.storage.quantization.formats), default=16)
        needed -= int(model.projection_parameters * (dtype.itemsize - bits / 8))
    available = available_bytes(device, settings.gpu_memory_utilization)
    if needed > available:
        raise StartupError(
            f"Too little memory: the weights need {_gib(needed)} and {device} has {_gib(available)} to use. "
            f"Choose a smaller model or {_more_memory(device)}."
        )


def cache_blocks(runner: Runner, settings: Settings) -> int:
    """Call it with the weights and the tables in place."""
    device, limits, groups = runner.model.device, runner.limits, len(runner.groups)
    spare = available_bytes(device, settings.gpu_memory_utilization) - _step_bytes(runner, settings)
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
            f"Too little memory: {limits.max_model_len} tokens of context need {_gib(least * block_bytes)} "
            f"of KV cache and {_gib(spare)} is left. {shorter} or {_more_memory(device)}."
        )
    if device.type == "cuda":
        return fitting
    enough = min(CPU_CACHE_BYTES // block_bytes, groups * CPU_CACHE_TOKENS // limits.block_size)
    return min(fitting, max(least, enough))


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


def _step_bytes(runner: Runner, settings: Settings) -> int:
    """A bound on what a step allocates: a layer's activations, and copies of logits for logprobs."""
    model, limits, shape = runner.model, runner.limits, runner.model.shape
    heads = 2 * (shape.heads + shape.kv_heads) * shape.head_size
    row = (shape.hidden_size + shape.activations + heads) * model.dtype.itemsize
    if isinstance(model, Decoder) and model.storage.quantization:  # copies that are rounded to FP8
        row += shape.hidden_size + shape.activations
    if settings.enable_lora:  # gate and up in float32, and rows of the adapters' rank
        row += (2 * shape.activations + 16 * settings.max_lora_rank) * 4
    logits = (limits.sample_rows + 2 * PROMPT_ROWS_AT_ONCE) * shape.vocab_size * 4
    # Twice, since captured work and eager work draw on different pools.
    return 2 * limits.step_tokens * row + logits + (_GPU_RESERVE if model.device.type == "cuda" else 0)


def _more_memory(device: torch.device) -> str:
    return "free the GPU, or raise --gpu-memory-utilization" if device.type == "cuda" else "free some memory"


def _gib(size: int) -> str:
    return f"{max(size, 0) / GIB:.1f} GiB"
