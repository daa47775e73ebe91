"""`tokenbus stage NAME`: builds one stage and runs it. A process imports only its own stage."""

import atexit
import gc
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import msgspec
import uvloop

from tokenbus.cli.ranks import LOCAL_RANK, Node, is_follower
from tokenbus.cli.requirements import require_torch
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.identity import LORA, WEIGHT_VERSION, Identity, join
from tokenbus.infra.bus.partitions import describe_partitions
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import data_folder, running_broker_url, wait_for_another_broker
from tokenbus.infra.process.inspector_key import inspector_link, with_inspector_key
from tokenbus.infra.process.lifecycle import REPLACEMENT, SIGNALS, drain_on_signal, listeners, report
from tokenbus.infra.process.listener import gateway_listener
from tokenbus.infra.process.standby import NO_STANDBY, Channel, Memory, stand_by
from tokenbus.infra.redaction import start_logging
from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.status import Stage
from tokenbus.stages.model.checkpoint import fetch, fetch_weights

if TYPE_CHECKING:
    from tokenbus.stages.executor.sharing.sharing import Exporter, Importer

logger = logging.getLogger(__name__)

CHECKPOINT = "TOKENBUS_INTERNAL_CHECKPOINT"
"""The folder that the supervisor fetched, so that its stages agree and restart without the hub."""
REPLICA = "TOKENBUS_INTERNAL_REPLICA"
"""Which of its stage's replicas a process is, as INDEX/COUNT."""
UPDATE = "TOKENBUS_INTERNAL_UPDATE"
"""For the other ranks: the key of the update whose weights CHECKPOINT has, if any."""
USUAL_GC_THRESHOLD = gc.get_threshold()[0]
IMPORTS_GC_THRESHOLD = 1_000_000
"""Nearly all that imports make stays, and searching it for garbage took a fifth of an executor's start."""
EXECUTOR_GC_THRESHOLD = 10_000
"""New objects between collections. A full batch's step makes about a thousand, and frees them all."""
_MODEL_FILES, _WEIGHT_FILES = "the model's files", "the checkpoint's files"
_FOLDER, _SERVED = "the checkpoint's folder", "the served weights"


def run_supervised(stage: Stage, settings: Settings) -> None:
    """Several stages may meet the same problem, so each leaves it to the supervisor, which tells it once."""
    start_logging(stage, settings)
    try:
        run_stage(stage, settings)
    except StartupError as error:
        report("failed", str(error))
        sys.exit(error.exit_code)


def run_stage(stage: Stage, settings: Settings) -> None:
    gc.set_threshold(IMPORTS_GC_THRESHOLD)
    if stage == "executor":
        require_torch()
        # OpenMP's threads spin for milliseconds by default, on cores that the other stages need.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        atexit.register(gc.unfreeze)  # or Triton would report its frozen objects as leaks
        if _replica()[0] or REPLACEMENT in os.environ or LOCAL_RANK in os.environ:
            # The machine's first executor process has the same compiler, and says if that fails.
            logging.getLogger("tokenbus.kernels.cpu.library").setLevel(logging.ERROR)
    if not sys.warnoptions:  # An operator can do nothing about what a library will change.
        warnings.simplefilter("ignore", FutureWarning)
    follows = stage == "executor" and is_follower(settings)
    if not follows:
        settings = follow_data_folder(settings)
    for number in SIGNALS:  # until it has work to finish
        signal.signal(number, lambda *_: os._exit(0))
    if (channel := Channel.inherited()) and (memory := channel.receive_memory()):
        _run_standby(settings, channel, memory)
        return
    _start_probe(settings)
    if stage == "gateway":
        from tokenbus.gateway.main import run

        uvloop.run(_join(settings, {}))
        listener = gateway_listener(settings)
        # With API keys it is likely one replica of many, whose log others read. Its inspector stays closed.
        notes = []
        if REPLICA not in os.environ and not settings.api_key:
            settings = with_inspector_key(settings)
            notes.append(f"Watch it: {inspector_link(settings)}")
        run(settings, listener, partial(_ready, stage, *notes))
    elif follows:
        _run_follower(settings, channel)
    elif stage == "executor":
        _run_executor(settings, channel)
    else:
        uvloop.run(_run_text_stage(stage, settings))


def standby_obstacle(settings: Settings) -> str | None:
    """Why an executor can have no standby, as far as that is known before it loads."""
    if settings.nnodes > 1:
        return "its ranks are on several machines"
    return None if sys.platform == "linux" else "only Linux can share its memory"


def follow_data_folder(settings: Settings) -> Settings:
    """Without --nats-url, a worker takes the broker of the server in its data folder, and ends with that."""
    if settings.nats_url is None:
        settings = msgspec.structs.replace(settings, nats_url=running_broker_url(settings))
        threading.Thread(target=_exit_when_orphaned, args=(settings,), name="orphan", daemon=True).start()
    return settings


def _start_probe(settings: Settings) -> None:
    if settings.probe_port is not None:
        from tokenbus.infra.process.probe import Probe

        listeners.append(Probe(settings, settings.probe_port).on_report)


def _exit_when_orphaned(settings: Settings) -> None:
    """Exit when another server takes the data folder: it may have another model. A drain needs the broker."""
    wait_for_another_broker(settings)
    problem = f"The server in {data_folder(settings)} has started a new broker. Start this worker again."
    try:
        print("error:", problem, file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _run_executor(settings: Settings, channel: Channel | None) -> None:
    """With a `channel`, it shares its memory with the standbys that its supervisor will start."""
    from tokenbus.stages.executor.io.engine_thread import ExecutorService
    from tokenbus.stages.executor.io.served_weights import (
        ServedWeights,
        folder_of,
        launch_of,
        refusing_on_failure,
        update_for,
    )
    from tokenbus.stages.model.config import load_card
    from tokenbus.stages.model.fingerprint import describe_lora, describe_model
    from tokenbus.stages.model.vocab import Vocab

    base = _checkpoint(settings)
    vocab = Vocab.load(base)
    card = load_card(settings, base, vocab)
    model = describe_model(base, vocab, card)
    uvloop.run(_join(settings, model | describe_partitions(settings)))
    launch = launch_of(settings, model["model configuration"])
    update = uvloop.run(update_for(settings, launch))
    with refusing_on_failure(settings, update.key if update else ""):
        folder = folder_of(update, settings, base, _progress) if update else base
        settings, node = _prepare_device(settings, card, folder)
        from tokenbus.stages.executor.loader import prepare_any_engine
        from tokenbus.stages.executor.sharing.sharing import UNSHARED, Exporter
        from tokenbus.stages.executor.worker.device import choose_device

        served = ServedWeights.describe(settings, base, folder, launch, update)
        identity = model | {LORA: describe_lora(settings)}
        # An update's weights have been compared with its own record, and the identity may lag behind that.
        weights = {} if update else served.digests | {WEIGHT_VERSION: settings.weight_version}
        uvloop.run(_join(settings, identity | weights))
        if node:
            node.start({CHECKPOINT: str(folder), UPDATE: served.key}, [] if channel else None)
            node.meet(identity | served.digests, settings.device, _progress)
        service, ranks = ExecutorService(settings, card, served), node.ranks if node else None
        exporter = Exporter(choose_device(settings.device), ranks) if channel else None
        engine = prepare_any_engine(
            settings, card, folder, vocab, _progress, ranks, exporter or UNSHARED, is_update=bool(update)
        )(service)
    if channel and exporter:
        exporter.confirm(_SERVED, served)
        memory = [_export(exporter, folder, model, served.digests), *(node.others_memory() if node else ())]
        if all(memory):
            channel.send_memory(memory)
        else:
            exporter.give_up("one of its ranks cannot share its memory")
    if settings.standby and (problem := exporter.problem if exporter else standby_obstacle(settings)):
        logger.warning(NO_STANDBY, "executor", problem)
    service.run(engine, partial(_ready, "executor"))


def _run_follower(settings: Settings, channel: Channel | None) -> None:
    """A rank above 0, which takes its work from rank 0."""
    from tokenbus.stages.model.config import load_card
    from tokenbus.stages.model.fingerprint import describe_lora, describe_model, describe_weights
    from tokenbus.stages.model.vocab import Vocab

    folder = _checkpoint(settings)
    vocab = Vocab.load(folder)
    card = load_card(settings, folder, vocab)
    settings, node = _prepare_device(settings, card, folder)
    from tokenbus.stages.executor.io.served_weights import refusing_on_failure
    from tokenbus.stages.executor.loader import load_engine
    from tokenbus.stages.executor.parallel.workers import follow
    from tokenbus.stages.executor.sharing.sharing import UNSHARED, Exporter
    from tokenbus.stages.executor.worker.device import choose_device

    assert node is not None
    model, weights = describe_model(folder, vocab, card), describe_weights(settings, folder)
    node.start({CHECKPOINT: str(folder)})
    node.meet(model | weights | {LORA: describe_lora(settings)}, settings.device, _progress)
    exporter = Exporter(choose_device(settings.device), node.ranks) if channel else None
    load = partial(load_engine, name="", progress=_progress, ranks=node.ranks, sharing=exporter or UNSHARED)
    with refusing_on_failure(settings, os.environ.get(UPDATE, "")):
        engine = load(settings, card, folder, vocab)
    if channel and exporter:
        channel.send_memory([_export(exporter, folder, model, weights)])
        if exporter.problem:
            logger.info("rank %d shares nothing, since %s", node.ranks.rank, exporter.problem)
    _ready("executor")
    follow(engine.worker, node.ranks)


def _export(exporter: "Exporter", folder: Path, model: Identity, weights: Identity) -> list[int]:
    exporter.confirm(_FOLDER, folder)
    exporter.confirm(_MODEL_FILES, model)
    exporter.confirm(_WEIGHT_FILES, weights)
    return exporter.files()


def _run_standby(settings: Settings, channel: Channel, memory: Memory) -> None:
    """It stays off the bus until it is promoted, so nobody takes it for a worker."""
    node = Node(settings) if settings.tensor_parallel_size > 1 else None

    def on_promotion() -> None:
        _start_probe(settings)
        if node:
            node.promote_others()

    if node:
        node.start({}, memory)
    try:
        importer, run = stand_by(channel, partial(_prepare_standby, settings, node, memory[0]), on_promotion)
    except (OSError, RuntimeError) as error:  # such as a GPU that takes only one process
        raise StartupError(" ".join(str(error).split())[:300]) from error
    importer.take_over()
    run()


def _prepare_standby(
    settings: Settings, node: Node | None, files: list[int]
) -> "tuple[Importer, Callable[[], None]]":
    """The last is for once it has taken over."""
    from tokenbus.stages.model.config import load_card
    from tokenbus.stages.model.fingerprint import describe_model, describe_weights
    from tokenbus.stages.model.vocab import Vocab

    base = _checkpoint(settings)
    vocab = Vocab.load(base)
    card = load_card(settings, base, vocab)
    settings = _take_device(settings, node)
    from tokenbus.stages.executor.io.engine_thread import ExecutorService
    from tokenbus.stages.executor.loader import load_engine, prepare_any_engine
    from tokenbus.stages.executor.parallel.workers import follow
    from tokenbus.stages.executor.sharing.sharing import Importer
    from tokenbus.stages.executor.worker.device import choose_device

    _freeze_objects()
    if node:
        node.meet({}, settings.device, _progress)
    importer = Importer(files, choose_device(settings.device), ranks := node.ranks if node else None)
    importer.confirm(_MODEL_FILES, describe_model(base, vocab, card))
    folder = importer.confirmed(_FOLDER)
    if importer.reads_checkpoint:
        importer.confirm(_WEIGHT_FILES, describe_weights(settings, folder))
    if ranks and ranks.rank:
        engine = load_engine(
            settings, card, folder, vocab, name="", progress=_progress, ranks=ranks, sharing=importer
        )
        follow(engine.worker, ranks)  # through rank 0's trial

        def run() -> None:
            _ready("executor")
            follow(engine.worker, ranks)

    else:
        new_engine = prepare_any_engine(settings, card, folder, vocab, _progress, ranks, importer)

        def run() -> None:
            service = ExecutorService(settings, card, importer.confirmed(_SERVED))
            service.run(new_engine(service), partial(_ready, "executor"))

    return importer, run


def _prepare_device(settings: Settings, card: ModelCard, folder: Path) -> tuple[Settings, Node | None]:
    """Check the model and fetch its weights. The settings that are returned name this process's device."""
    _progress("importing PyTorch")
    from tokenbus.stages.executor.loader import check_model

    node = Node(settings) if settings.tensor_parallel_size > 1 else None
    settings = _take_device(settings, node)
    if not (node and node.local_rank):  # The node's first rank has done this.
        check_model(settings, card, folder, node.ranks if node else None)  # before the download
        fetch_weights(settings, folder, _progress)
    _freeze_objects()
    _progress("checking the weights")
    return settings, node


def _replica() -> tuple[int, int]:
    index, count = os.environ.get(REPLICA, "0/1").split("/")
    return int(index), int(count)


def _take_device(settings: Settings, node: Node | None) -> Settings:
    from tokenbus.stages.executor.worker.device import take_share

    index, count = _replica()
    if node:
        index, count = index * settings.ranks_per_node + node.local_rank, count * settings.ranks_per_node
    return msgspec.structs.replace(settings, device=take_share(settings.device, index, count))


async def _run_text_stage(stage: Stage, settings: Settings) -> None:
    from tokenbus.infra.runtime.output_stage import OutputStageRunner
    from tokenbus.infra.runtime.reaper import Reaper
    from tokenbus.infra.runtime.tokenizer_worker import TokenizerWorker
    from tokenbus.infra.storage import look_after_storage
    from tokenbus.stages.model.config import load_card
    from tokenbus.stages.model.fingerprint import describe_model, describe_prompting
    from tokenbus.stages.model.vocab import Vocab

    # transformers would import torch if it found it, which takes seconds and 200 MB.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that torch is not installed
    folder = _checkpoint(settings)
    vocab = Vocab.load(folder)
    card = load_card(settings, folder, vocab)
    identity = describe_model(folder, vocab, card) | describe_partitions(settings)
    await _join(settings, identity)
    worker: TokenizerWorker | OutputStageRunner
    if stage == "tokenizer":
        from tokenbus.stages.tokenizer.stage import Tokenizer

        if settings.reasoning_parser != "auto" and card.markers is None:
            logger.warning(
                "--reasoning-parser has no effect, since the model has no tokens for its markers. "
                "If it spells them out, give --reasoning-start and --reasoning-end."
            )
        tokenizer = Tokenizer(settings, folder, vocab, card)
        await _join(settings, identity | describe_prompting(settings, folder))
        worker = TokenizerWorker(
            await Bus.connect(settings, stage), card, tokenizer.handle, tokenizer.is_slow
        )
    elif stage == "output-processor":
        from tokenbus.stages.output_processor.stage import OutputProcessor

        bus = await Bus.connect(settings, stage)
        worker = OutputStageRunner(bus, stage, card, lambda: OutputProcessor(vocab, card))
        owned = cast(Callable[[], list[OutputProcessor]], worker.logics)
        worker.duties.append(Reaper(bus, lambda: (one for logic in owned() for one in logic.live())).run)
    else:
        from tokenbus.stages.detokenizer.stage import Detokenizer

        worker = OutputStageRunner(
            await Bus.connect(settings, stage), stage, card, lambda: Detokenizer(vocab, card)
        )
        worker.sole_duties.append(partial(look_after_storage, settings))
    drain_on_signal(worker.drain)
    await worker.run(partial(_ready, stage))


async def _join(settings: Settings, identity: Identity) -> None:
    async with aclosing(await Bus.connect(settings, "joining")) as bus:
        if await join(bus, identity) and REPLICA not in os.environ:
            print(f"This is the first worker of {bus.streams.model} on this broker.", flush=True)


def _checkpoint(settings: Settings) -> Path:
    return Path(os.environ[CHECKPOINT]) if CHECKPOINT in os.environ else fetch(settings, weights=False)


def _progress(text: str) -> None:
    if not report("progress", text):
        print(text, flush=True)


def _freeze_objects(threshold: int = USUAL_GC_THRESHOLD) -> None:
    """Later collections skip what exists now. A full one would otherwise stall every stream."""
    gc.freeze()
    gc.set_threshold(threshold)


def _ready(stage: Stage, *notes: str) -> None:
    gc.collect()
    _freeze_objects(EXECUTOR_GC_THRESHOLD if stage == "executor" else USUAL_GC_THRESHOLD)
    if not report("ready"):
        print(f"The {stage} is ready.", *notes, sep="\n", flush=True)
