"""Builds an engine from the settings. All that can go wrong here is a one-line StartupError."""

from collections.abc import Callable
from pathlib import Path

import torch

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.kernels.packed import cpu_has_bfloat16
from tokenbus.schemas.model import ModelCard
from tokenbus.stages.executor import memory
from tokenbus.stages.executor.blocks import BlockPool
from tokenbus.stages.executor.device import Graphs
from tokenbus.stages.executor.engine import Engine
from tokenbus.stages.executor.grammar import Grammars
from tokenbus.stages.executor.limits import Limits
from tokenbus.stages.executor.lora.library import Library
from tokenbus.stages.executor.lora.places import Places
from tokenbus.stages.executor.lora.stack import Stack
from tokenbus.stages.executor.models.architecture import Architecture
from tokenbus.stages.executor.models.choice import choose_definition
from tokenbus.stages.executor.models.decoder import Decoder
from tokenbus.stages.executor.models.generic.definition import Definition
from tokenbus.stages.executor.models.model import Model
from tokenbus.stages.executor.models.weights import CheckpointWeights, DummyWeights, Weights
from tokenbus.stages.executor.placement import choose_device
from tokenbus.stages.executor.runner import Runner
from tokenbus.stages.executor.sampling.sampler import Sampler
from tokenbus.stages.executor.scheduler import Scheduler
from tokenbus.stages.executor.speculation import NgramProposer
from tokenbus.stages.executor.tiles import TileAllowance
from tokenbus.stages.executor.vision.load import load_encoder
from tokenbus.stages.executor.warm_up import exercise_options
from tokenbus.stages.vocab import Vocab

BLOCK_SIZES = (16, 32, 64, 128)


def load_engine(
    settings: Settings,
    card: ModelCard,
    folder: Path,
    vocab: Vocab,
    *,
    name: str,
    progress: Callable[[str], None],
) -> Engine:
    shape = choose_definition(settings, folder, card.max_model_len)
    device = choose_device(settings.device)
    dtype = _choose_dtype(settings.dtype, shape, device)
    limits = _choose_limits(settings, card, device)
    grammars = Grammars(vocab, card)  # early, as it prepares in the background
    memory.check_weights_fit(shape, dtype, device, settings)
    try:
        model: Model
        if isinstance(shape, Architecture):
            model, stack = _load_decoder(settings, shape, folder, limits, device, dtype, progress)
        else:
            from tokenbus.stages.executor.models.generic.load import load_generic  # slow to import

            source = None if settings.load_format == "dummy" else folder
            model, stack = load_generic(shape, source, card, device, dtype, limits.block_size, progress), None
        # Code that we did not write may wait for the device or branch on a value, which capture forbids.
        graphs = Graphs(device, enabled=isinstance(model, Decoder) and not settings.enforce_eager)
        images = None
        if card.vision is not None:
            images = load_encoder(card.vision, folder, _weights(settings, folder, device, dtype), graphs)
        runner = Runner(model, limits, graphs, stack, images)
        sampler = Sampler(runner, graphs, card.markers, vocab.pieces)
        blocks = memory.cache_blocks(model.shape, dtype, device, limits, settings)
        reserve = memory.reserved_blocks(blocks, model.shape, dtype, device, limits, settings)
        runner.allocate_cache(blocks)

        def new_engine(*, prefix_caching: bool) -> Engine:
            pool = BlockPool(blocks, limits.block_size, prefix_caching=prefix_caching, reserve=reserve)
            proposer = NgramProposer(limits.drafts) if limits.drafts else None
            places = Places(stack.places) if stack else None
            tiles = TileAllowance(images.tiles_per_step) if images else None
            scheduler = Scheduler(pool, limits.slots, limits.step_tokens, proposer, places, tiles)
            return Engine(name, scheduler, runner, sampler, grammars)

        if device.type == "cuda":
            progress("compiling kernels and capturing graphs")
            runner.warm_up()
            sampler.warm_up()
            exercise_options(new_engine(prefix_caching=False), card, runner.logits)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(
            "Too little memory. Lower --max-num-seqs, --max-num-batched-tokens or --max-model-len."
        ) from error
    progress(
        f"the KV cache holds {blocks * limits.block_size:,} tokens ({device}, {str(dtype).split('.')[1]})"
    )
    return new_engine(prefix_caching=settings.enable_prefix_caching)


def _load_decoder(
    settings: Settings,
    shape: Architecture,
    folder: Path,
    limits: Limits,
    device: torch.device,
    dtype: torch.dtype,
    progress: Callable[[str], None],
) -> tuple[Decoder, Stack | None]:
    library = Library(settings, shape, dtype, device) if settings.enable_lora else None
    weights = _weights(settings, folder, device, dtype)
    model = Decoder(shape, weights, limits.max_model_len, progress)
    stack = Stack(model, limits, library, settings.max_loras, settings.max_lora_rank) if library else None
    return model, stack


def _weights(settings: Settings, folder: Path, device: torch.device, dtype: torch.dtype) -> Weights:
    dummy = settings.load_format == "dummy"
    return DummyWeights(device, dtype) if dummy else CheckpointWeights(folder, device, dtype)


def _choose_dtype(name: str, shape: Architecture | Definition, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        if name == "float64":
            raise StartupError("float64 runs on the CPU only. Pass --device cpu, or another --dtype.")
        if isinstance(shape, Architecture) and any(size % 8 for size in _widths(shape)):
            raise StartupError("On a GPU, a model's widths must be multiples of 8. Pass --device cpu.")
    if name != "auto":
        chosen: torch.dtype = getattr(torch, name)
        return chosen
    if device.type == "cuda":
        return torch.float16 if shape.stored_dtype == torch.float16 else torch.bfloat16
    # Where the processor must emulate bfloat16, float32 is several times faster.
    return torch.bfloat16 if shape.stored_dtype == torch.bfloat16 and cpu_has_bfloat16() else torch.float32


def _widths(shape: Architecture) -> list[int]:
    experts = [mixture.width] if (mixture := shape.traits.mixture) else []
    return [shape.hidden_size, shape.intermediate_size, shape.head_size, *experts]


def _choose_limits(settings: Settings, card: ModelCard, device: torch.device) -> Limits:
    slots, step_tokens, block_size = (256, 8192, 64) if device.type == "cuda" else (64, 512, 16)
    if settings.block_size not in (None, *BLOCK_SIZES):
        raise StartupError(f"--block-size must be one of {', '.join(map(str, BLOCK_SIZES))}.")
    return Limits(
        slots=settings.max_num_seqs or slots,
        step_tokens=settings.max_num_batched_tokens or step_tokens,
        max_model_len=card.max_model_len,
        block_size=settings.block_size or block_size,
        drafts=settings.speculative_ngram,
    )
