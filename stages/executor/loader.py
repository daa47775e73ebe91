"""Builds an engine from the settings. All that can go wrong here is a one-line StartupError."""

import copy
import gc
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.kernels.backend import TRITON_ERROR
from tokenbus.kernels.cpu.ops import prepare_cpu_kernels
from tokenbus.kernels.gemm.cpu import cpu_has_bfloat16
from tokenbus.kernels.sampling.logits import mask_tokens
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import LogprobParams, SamplingParams, StopParams, ThinkingParams
from tokenbus.schemas.requests import Sample, TokenizedGenerateReqInput
from tokenbus.stages.executor.engine import Engine
from tokenbus.stages.executor.io.engine_thread import AnyEngine, ExecutorService
from tokenbus.stages.executor.kv_cache.block_pool import BlockPool
from tokenbus.stages.executor.kv_cache.hybrid import HybridCacheManager
from tokenbus.stages.executor.kv_cache.manager import KVCacheManager
from tokenbus.stages.executor.lora.cache import AdapterCache
from tokenbus.stages.executor.lora.layers import LoraLayers
from tokenbus.stages.executor.lora.slots import LoraSlots
from tokenbus.stages.executor.models.decoder import Decoder
from tokenbus.stages.executor.models.model import HfDefinition, Model
from tokenbus.stages.executor.models.registry import choose_definition
from tokenbus.stages.executor.parallel.ranks import Ranks
from tokenbus.stages.executor.parallel.workers import LeadingWorker
from tokenbus.stages.executor.pooling.loader import check_pooling_model, prepare_pooling_engine
from tokenbus.stages.executor.sampling.grammar import Grammars
from tokenbus.stages.executor.sampling.sampler import Sampler
from tokenbus.stages.executor.scheduler.drafts import DraftPolicy
from tokenbus.stages.executor.scheduler.plan import Limits
from tokenbus.stages.executor.scheduler.scheduler import Scheduler
from tokenbus.stages.executor.sharing.sharing import UNSHARED, Sharing
from tokenbus.stages.executor.speculation.loader import (
    MTP_HEAD,
    Drafting,
    check_drafts,
    load_drafting,
    with_drafts,
)
from tokenbus.stages.executor.vision.encoder import load_encoder
from tokenbus.stages.executor.vision.tiles import TileBudget
from tokenbus.stages.executor.weights import open_weights
from tokenbus.stages.executor.worker import memory
from tokenbus.stages.executor.worker.device import choose_device
from tokenbus.stages.executor.worker.fit import check_fit, longest_fit
from tokenbus.stages.executor.worker.graphs import Graphs
from tokenbus.stages.executor.worker.runner import Runner
from tokenbus.stages.executor.worker.staging import Staging
from tokenbus.stages.executor.worker.worker import Worker
from tokenbus.stages.model.pooling_config import read_pooling_config
from tokenbus.stages.model.vocab import Vocab

logger = logging.getLogger(__name__)

CPU_PACED_TOKENS = 64
NO_ROOM = "memory has no room for one"

Progress = Callable[[str], None]


def check_model(settings: Settings, card: ModelCard, folder: Path, ranks: Ranks | None = None) -> None:
    """Refuse a model that cannot be served, before its weights are downloaded."""
    if (pooler := read_pooling_config(settings, folder)) is None:
        plan = _plan(settings, card, folder, ranks)
        draft_model = check_drafts(settings, card, folder, plan.model)
        check_fit(settings, plan, partial(_plan, card=card, folder=folder, ranks=ranks), draft_model)
    elif ranks:
        raise StartupError("Only models that generate can be split. Leave out --tensor-parallel-size.")
    elif settings.disaggregation_mode != "null":
        raise StartupError("Only models that generate have a prefill and a decode pool. Run plain executors.")
    elif settings.quantization != "auto":
        raise StartupError("FP8 is supported only for models that generate. Leave out --quantization.")
    elif settings.kv_cache_dtype != "auto":
        raise StartupError("Only models that generate have a KV cache. Leave out --kv-cache-dtype.")
    elif settings.enable_lora:
        raise StartupError("Adapters are supported only for models that generate. Leave out --enable-lora.")
    elif settings.speculative_config and settings.speculative_config.method != "none":
        raise StartupError("Only models that generate have drafts. Leave out --speculative-config.")
    else:
        check_pooling_model(settings, pooler, folder)


def longest_context(settings: Settings, card: ModelCard, folder: Path, ranks: Ranks | None = None) -> int:
    """The most of the card's context that the device's free memory holds."""
    if read_pooling_config(settings, folder) is not None:
        return card.max_model_len
    replan = partial(_plan, card=card, folder=folder, ranks=ranks)
    plan = replan(settings)
    return longest_fit(settings, plan, replan, check_drafts(settings, card, folder, plan.model))


def prepare_any_engine(
    settings: Settings,
    card: ModelCard,
    folder: Path,
    vocab: Vocab,
    progress: Progress,
    ranks: Ranks | None,
    sharing: Sharing,
    *,
    is_update: bool = False,
) -> Callable[[ExecutorService], AnyEngine]:
    """Load the engine that generates, or the one that pools. A standby does this before it joins the bus."""
    if (pooler := read_pooling_config(settings, folder)) is not None:
        new_pooling_engine = prepare_pooling_engine(settings, pooler, folder, progress, sharing)
        if not memory.has_room_for_process(choose_device(settings.device)):
            sharing.give_up(NO_ROOM)
        return lambda service: new_pooling_engine(service.name, service.send_ahead)
    new_engine = prepare_engine(settings, card, folder, vocab, progress, ranks, sharing, is_update=is_update)

    def attach(service: ExecutorService) -> Engine:
        engine = new_engine(service.name)
        service.open_adapters(engine.worker.adapters)
        return engine

    return attach


def load_engine(
    settings: Settings,
    card: ModelCard,
    folder: Path,
    vocab: Vocab,
    *,
    name: str,
    progress: Progress,
    ranks: Ranks | None = None,
    sharing: Sharing = UNSHARED,
) -> Engine:
    """With `ranks`, all must call it. Rank 0 runs its engine, and the others `follow` with their workers."""
    return prepare_engine(settings, card, folder, vocab, progress, ranks, sharing)(name)


def prepare_engine(
    settings: Settings,
    card: ModelCard,
    folder: Path,
    vocab: Vocab,
    progress: Progress,
    ranks: Ranks | None,
    sharing: Sharing,
    *,
    is_update: bool = False,
) -> Callable[[str], Engine]:
    """All of `load_engine` that takes time. The result takes the executor's name.

    An update's weights must pass a trial, while the gateway can still go back to the earlier ones.
    """
    grammars = Grammars(vocab, card)  # early, as it prepares in the background
    try:
        worker, blocks, policy = _load_worker(
            settings, card, folder, vocab, grammars, progress, ranks, sharing
        )
        runner = worker.runner
        limits, device, pool_name = runner.limits, runner.model.device, settings.disaggregation_mode
        if ranks:
            drafter = type(worker.speculation.drafter).__name__ if worker.speculation else None
            types = {"--dtype": runner.model.dtype, "--kv-cache-dtype": runner.cache_dtype}
            ranks.agree("worker", types | {"batch limits": limits, "drafts": drafter, "pool": pool_name})
            blocks = min(ranks.exchange("blocks", blocks))
        divide = partial(_divide_cache, blocks, runner, settings, ranks, sharing)
        blocks, scratch = sharing.part("blocks", divide)
        sharing.allocate_cache(partial(worker.allocate_cache, blocks + scratch))
        if pool_name != "null":
            drafts = worker.speculation.drafter if worker.speculation else None
            worker.staging = Staging(runner, drafts, blocks + scratch, ranks, settings, folder)
            sharing.confirm("the format of their caches", worker.staging.cache_format)

        def new_engine(name: str, pool: BlockPool, *, prefix_caching: bool) -> Engine:
            kv = _cache_manager(pool, runner, card, prefix_caching=prefix_caching)
            loras = LoraSlots(runner.loras.slots) if runner.loras else None
            tiles = TileBudget(runner.images.tiles_per_step) if runner.images else None
            return Engine(name, Scheduler(kv, limits, loras, tiles, copy.copy(policy)), worker, card.markers)

        if device.type == "cuda":
            progress("compiling kernels and capturing graphs")
            worker.warm_up()  # on padding alone, which writes to no block
        # The other ranks run these steps as they follow.
        compares = sharing.is_standby or device.type == "cuda"
        if (compares or is_update) and not (ranks and ranks.rank):
            unused = BlockPool(blocks + scratch)
            unused.hold(range(blocks if scratch else 0))
            tokens = _exercise_options(new_engine("", unused, prefix_caching=False), card)
            if is_update and not tokens:
                raise StartupError("With the updated weights, the model's output is not finite.")
            if compares:
                sharing.confirm("the tokens that they give", tokens)
            if sharing.is_standby and isinstance(worker, LeadingWorker):
                worker.dismiss()
        if device.type == "cuda":
            _compile_mask(runner.logits, card)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(
            "Too little memory. Lower --max-num-seqs, --max-num-batched-tokens or --max-model-len."
        ) from error

    def finish(name: str) -> Engine:
        pool = BlockPool(blocks, memory.reserved_blocks(blocks, runner, settings))
        engine = new_engine(name, pool, prefix_caching=settings.enable_prefix_caching)
        states = f", less {engine.state_tokens:,} for each sequence's state" if engine.state_tokens else ""
        if worker.speculation:
            method = settings.speculation.method if settings.speculation else "mtp"
            progress(f"drafting up to {limits.drafts} tokens a step ({method})")
        room, dtype = blocks * limits.block_size // len(runner.groups), str(runner.cache_dtype)
        progress(f"the KV cache holds {room:,} tokens{states} ({device}, {dtype.removeprefix('torch.')})")
        return engine

    return finish


def _divide_cache(
    blocks: int, runner: Runner, settings: Settings, ranks: Ranks | None, sharing: Sharing
) -> tuple[int, int]:
    """How many blocks are for sequences, and how many more for a standby's trial."""
    left = (sharing.is_shared and memory.blocks_beside_standby(blocks, runner, settings)) or 0
    if ranks:
        left = min(ranks.exchange("blocks beside a standby", left))
    if left:
        return left, memory.scratch_blocks(runner)
    sharing.give_up(NO_ROOM)
    return blocks, 0


def _cache_manager(
    pool: BlockPool, runner: Runner, card: ModelCard, *, prefix_caching: bool
) -> KVCacheManager:
    block_size, lookahead = runner.limits.block_size, runner.footprint.lookahead
    if runner.states:
        return HybridCacheManager(
            pool,
            runner.states.state_blocks,
            block_size,
            card,
            prefix_caching=prefix_caching,
            lookahead=lookahead,
        )
    return KVCacheManager(
        pool, runner.groups.windows, block_size, prefix_caching=prefix_caching, lookahead=lookahead
    )


def _load_worker(
    settings: Settings,
    card: ModelCard,
    folder: Path,
    vocab: Vocab,
    grammars: Grammars,
    progress: Progress,
    ranks: Ranks | None,
    sharing: Sharing,
) -> tuple[Worker, int, DraftPolicy | None]:
    """Also returns how many blocks its cache can have."""
    definition, model, limits, new_runner = _load_model(settings, card, folder, progress, ranks, sharing)
    new_worker = partial(LeadingWorker, ranks) if ranks and ranks.rank == 0 else Worker

    def assemble(drafting: Drafting | None) -> tuple[Worker, int, DraftPolicy | None]:
        drafter, policy = drafting or (None, None)
        runner = new_runner(with_drafts(limits, policy, card), footprint=drafter and drafter.footprint)
        worker = new_worker(runner, Sampler(runner, card.markers, vocab.pieces), grammars, drafter)
        return worker, sharing.part("room", lambda: memory.cache_blocks(runner, settings)), policy

    try:
        return assemble(load_drafting(settings, card, folder, definition, model, progress, sharing))
    except (StartupError, torch.OutOfMemoryError) as error:
        if settings.speculation or not isinstance(model, Decoder) or not model.mtp_head:
            raise
        problem, model.mtp_head = str(error), None
    # Nobody asked for this head, so it must not keep the model from being served.
    sharing.discard(MTP_HEAD)
    gc.collect()
    without_head = assemble(None)
    logger.warning("The checkpoint's MTP head is left out, so there are no drafts. %s", problem)
    return without_head


def _load_model(
    settings: Settings,
    card: ModelCard,
    folder: Path,
    progress: Progress,
    ranks: Ranks | None,
    sharing: Sharing,
) -> tuple[Decoder | HfDefinition, Model, Limits, Callable[..., Runner]]:
    """The last takes the limits and the footprint that drafts make, and gives the runner."""
    plan = _plan(settings, card, folder, ranks)
    model, device, dtype, limits = plan.model, plan.device, plan.dtype, plan.limits
    if not sharing.is_standby:
        memory.check_weights_fit(memory.weight_bytes(model, dtype, device), device, settings)
    if isinstance(model, HfDefinition):
        from tokenbus.stages.executor.models.hf.loader import load_hf_model  # slow to import

        source = None if settings.load_format == "dummy" else folder
        network = load_hf_model(model, source, card, device, dtype, limits.block_size, progress, sharing)
        # Code that we did not write may wait for the device or branch on a value, which capture forbids.
        return model, network, limits, partial(Runner, network, graphs=Graphs(device, enabled=False))

    adapters = AdapterCache(settings, model, dtype, device) if settings.enable_lora else None
    weights = partial(open_weights, settings, folder, device, dtype, model.stored_dtype)
    graphs = Graphs(device, enabled=not settings.enforce_eager)

    def load(decoder: Decoder) -> Decoder:
        decoder.load(weights(), limits.max_model_len, progress)
        return decoder

    model = sharing.part("model", partial(load, model))
    loras = (
        LoraLayers(model, limits, adapters, settings.max_loras, settings.max_lora_rank) if adapters else None
    )
    images = load_encoder(card.vision, folder, weights(), graphs, sharing) if card.vision else None
    new_runner = partial(
        Runner, model, graphs=graphs, loras=loras, images=images, cache_dtype=plan.cache_dtype
    )
    return model, model, limits, new_runner


def _plan(settings: Settings, card: ModelCard, folder: Path, ranks: Ranks | None = None) -> memory.Plan:
    device = choose_device(settings.device)
    if device.type == "cpu":
        prepare_cpu_kernels()
    if device.type == "cuda" and TRITON_ERROR is not None:
        raise StartupError(
            f"A GPU needs Triton 3.6 or later: {TRITON_ERROR}. Install it, or pass --device cpu."
        )
    model = choose_definition(settings, folder, card.max_model_len)
    if ranks and isinstance(model, Decoder):
        model.split_among(ranks)
    dtype, limits = _choose_dtype(settings.dtype, model, device), _choose_limits(settings, card, device)
    cache_dtype = _choose_cache_dtype(settings.kv_cache_dtype, model, dtype, device)
    return memory.Plan(model, device, dtype, cache_dtype, limits, _outline(model, card, dtype))


def _outline(model: Decoder | HfDefinition, card: ModelCard, dtype: torch.dtype) -> Model | None:
    if isinstance(model, Decoder):
        return model.outline(dtype)
    from tokenbus.stages.executor.models.hf.loader import outline_of  # slow to import

    return outline_of(model, card, dtype)


def _choose_dtype(name: str, model: Decoder | HfDefinition, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        if name == "float64":
            raise StartupError("float64 runs on the CPU only. Pass --device cpu, or another --dtype.")
        if isinstance(model, Decoder) and not model.suits_gpu:
            raise StartupError("On a GPU, a model's widths must be multiples of 8. Pass --device cpu.")
    if name != "auto":
        chosen: torch.dtype = getattr(torch, name)
        return chosen
    if device.type == "cuda":
        return torch.float16 if model.stored_dtype == torch.float16 else torch.bfloat16
    # Where the processor must emulate bfloat16, float32 is several times faster.
    return torch.bfloat16 if model.stored_dtype == torch.bfloat16 and cpu_has_bfloat16() else torch.float32


def _choose_cache_dtype(
    name: str, model: Decoder | HfDefinition, dtype: torch.dtype, device: torch.device
) -> torch.dtype:
    if name == "auto" or isinstance(model, HfDefinition):
        return dtype
    if device.type == "cuda" and (
        torch.cuda.get_device_capability(device) < (8, 9) or model.shape.head_size % 16
    ):
        raise StartupError(
            "An FP8 cache needs an Ada GPU or later, and a head size that is a multiple of 16. "
            "Leave out --kv-cache-dtype."
        )
    return torch.float8_e4m3fn


def _choose_limits(settings: Settings, card: ModelCard, device: torch.device) -> Limits:
    # 8,448 rows are 64 for each of Hopper's 132 multiprocessors, so a product's tiles fill whole waves.
    slots, step_tokens, block_size = (256, 8448, 64) if device.type == "cuda" else (64, 512, 16)
    step_tokens = settings.max_num_batched_tokens or step_tokens
    return Limits(
        slots=settings.max_num_seqs or slots,
        step_tokens=step_tokens,
        batch_tokens=settings.batch_tokens(step_tokens),
        paced_tokens=None if device.type == "cuda" or settings.max_num_batched_tokens else CPU_PACED_TOKENS,
        max_model_len=card.max_model_len,
        block_size=settings.block_size or block_size,
    )


def _exercise_options(engine: Engine, card: ModelCard) -> list[int]:
    """Compile the kernels that run outside graphs, so that no request waits for one. Returns its tokens."""
    prompt_len = min(card.max_model_len // 2, 4)
    job = TokenizedGenerateReqInput(
        rid="",
        route="",
        input_ids=[0] * prompt_len,
        samples=[Sample(rid="", seed=0)],
        sampling=SamplingParams(top_k=2, presence_penalty=1, logit_bias=[(0, 1)]),
        stop=StopParams(max_tokens=prompt_len),
        thinking=ThinkingParams(budget=0),
        logprobs=LogprobParams(top=2, prompt_from=0, mode="processed_logprobs"),
    )
    engine.add(job, attempt=0)
    tokens = []
    while engine.busy:
        tokens += [token for row in engine.step().token_ids for token in row]
    return tokens


def _compile_mask(logits: torch.Tensor, card: ModelCard) -> None:
    masks = logits.new_zeros(1, -(-card.vocab_size // 32), dtype=torch.int32)
    mask_tokens(logits, masks.new_zeros(1), masks)
