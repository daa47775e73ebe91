"""Checks that the model fits, and gives what is left to the KV cache."""

from pathlib import Path

import psutil
import torch

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.limits import Limits
from tokenbus.stages.executor.models.architecture import Architecture
from tokenbus.stages.executor.models.generic.definition import Definition
from tokenbus.stages.executor.models.matrices import keeps_fp8
from tokenbus.stages.executor.models.model import Shape
from tokenbus.stages.executor.sampling.logprobs import PROMPT_ROWS_AT_ONCE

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
    shape: Architecture | Definition, dtype: torch.dtype, device: torch.device, settings: Settings
) -> None:
    needed = shape.parameters * dtype.itemsize
    if isinstance(shape, Architecture) and shape.quantization and keeps_fp8(device):
        needed -= shape.projection_parameters * (dtype.itemsize - 1)
    available = available_bytes(device, settings.gpu_memory_utilization)
    if needed > available:
        raise StartupError(
            f"Too little memory: the weights need {_gib(needed)} and {device} has {_gib(available)} to use. "
            f"Choose a smaller model or {_more_memory(device)}."
        )


def cache_blocks(
    shape: Shape, dtype: torch.dtype, device: torch.device, limits: Limits, settings: Settings
) -> int:
    """Call it with the weights and the tables in place."""
    block_bytes = _block_bytes(shape, dtype, limits)
    spare = available_bytes(device, settings.gpu_memory_utilization) - _step_bytes(
        shape, dtype, device, limits
    )
    if settings.enable_lora:  # gate and up in float32, and rows of the adapters' rank; twice, as below
        spare -= 2 * limits.step_tokens * (2 * shape.intermediate_size + 16 * settings.max_lora_rank) * 4
    fitting, least = max(spare // block_bytes, 0), limits.blocks_per_sequence
    if (blocks := settings.num_gpu_blocks_override) is not None:
        if not least <= blocks <= fitting:
            raise StartupError(
                f"--num-gpu-blocks-override {blocks} does not fit: the longest sequence needs {least} blocks "
                f"and memory holds {fitting}. Choose a number between them, or lower --max-model-len."
            )
        return blocks
    if fitting < least:
        shorter = (
            f"Pass --max-model-len {fitting * limits.block_size}" if fitting else "Choose a smaller model"
        )
        raise StartupError(
            f"Too little memory: {limits.max_model_len} tokens of context need {_gib(least * block_bytes)} "
            f"of KV cache and {_gib(spare)} is left. {shorter} or {_more_memory(device)}."
        )
    if device.type == "cuda":
        return fitting
    enough = min(CPU_CACHE_BYTES // block_bytes, CPU_CACHE_TOKENS // limits.block_size)
    return min(fitting, max(least, enough))


def reserved_blocks(
    blocks: int, shape: Shape, dtype: torch.dtype, device: torch.device, limits: Limits, settings: Settings
) -> int:
    """How many to leave untouched until running requests need them. Such main memory costs nothing."""
    if device.type == "cuda" or settings.num_gpu_blocks_override is not None:
        return 0
    usual = max(CPU_PREFIX_BYTES // _block_bytes(shape, dtype, limits), limits.blocks_per_sequence)
    return max(blocks - usual, 0)


def _block_bytes(shape: Shape, dtype: torch.dtype, limits: Limits) -> int:
    return shape.cache_values_per_token * limits.block_size * dtype.itemsize


def _step_bytes(shape: Shape, dtype: torch.dtype, device: torch.device, limits: Limits) -> int:
    """A bound on what a step allocates: a layer's activations, and copies of logits for logprobs."""
    width = shape.hidden_size + shape.intermediate_size + 2 * (shape.heads + shape.kv_heads) * shape.head_size
    if isinstance(shape, Architecture) and (mixture := shape.traits.mixture):
        # What each picked expert makes of a row, and 4 bytes an expert for its logit and for its group.
        width += mixture.picks * (mixture.width + shape.hidden_size) + 4 * mixture.experts
    logits = (limits.sample_rows + 2 * PROMPT_ROWS_AT_ONCE) * shape.vocab_size * 4
    # Twice, since captured work and eager work draw on different pools.
    return (
        2 * limits.step_tokens * width * dtype.itemsize
        + logits
        + (_GPU_RESERVE if device.type == "cuda" else 0)
    )


def _more_memory(device: torch.device) -> str:
    return "free the GPU, or raise --gpu-memory-utilization" if device.type == "cuda" else "free some memory"


def _gib(size: int) -> str:
    return f"{max(size, 0) / GIB:.1f} GiB"
