"""Builds a pooling engine from the settings. All that can go wrong here is a one-line StartupError.

transformers supplies the network, and only one that it defines itself: a model's own code never runs.
"""

import ctypes
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.pooling import BatchEmbeddingOutput, TokenizedEmbeddingReqInput
from tokenbus.stages.executor.pooling.batcher import Batcher, Item
from tokenbus.stages.executor.pooling.engine import PoolingEngine
from tokenbus.stages.executor.pooling.model import Classifier, Embedder, PoolingModel, load_layer
from tokenbus.stages.executor.sharing.sharing import Sharing
from tokenbus.stages.executor.weights import load_pretrained, read_hf_config
from tokenbus.stages.executor.worker.device import choose_device
from tokenbus.stages.executor.worker.memory import check_weights_fit
from tokenbus.stages.model.files import architecture_of, read_json
from tokenbus.stages.model.pooling_config import PoolingConfig

SLOTS = 256
STEP_TOKENS = {"cpu": 1024, "cuda": 16384}
MAX_PADDING = {"cpu": 32, "cuda": 2048}
"""The padding that is worth a forward pass: this many tokens cost about as much as a pass's overhead."""
OVERFLOWERS = ("gemma", "t5")
"""These model types' activations do not fit in float16."""
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def read_config(folder: Path, pooler: PoolingConfig) -> Any:
    raw = read_json(folder / "config.json")
    name = architecture_of(raw)
    if name and not hasattr(transformers, name):
        why = "needs the model's own code, which never runs" if "auto_map" in raw else "is not supported"
        raise StartupError(f"The architecture {name} {why}. Choose one that transformers defines.")
    if raw.get("quantization_config"):
        raise StartupError("Quantized checkpoints are not supported. Choose the model's unquantized one.")
    config = read_hf_config(folder)
    if config.is_encoder_decoder and not pooler.labels and not name.endswith("EncoderModel"):
        raise StartupError(f"{name} is an encoder-decoder, and cannot embed. Choose an encoder or a decoder.")
    config.use_cache = False
    return config


def check_pooling_model(settings: Settings, pooler: PoolingConfig, folder: Path) -> None:
    """Refuse one that is not supported or will not fit, from its config."""
    config, device = read_config(folder, pooler), choose_device(settings.device)
    try:
        with torch.device("meta"):
            network = _network(config, pooler, None, _dtype(settings.dtype, config, device))
    except Exception:  # Loading will say what is wrong.
        return
    # Such a model has no cache, so it takes no share of a GPU.
    whole = msgspec.structs.replace(settings, gpu_memory_utilization=1)
    check_weights_fit(sum(parameter.nbytes for parameter in network.parameters()), device, whole)


def prepare_pooling_engine(
    settings: Settings, pooler: PoolingConfig, folder: Path, progress: Callable[[str], None], sharing: Sharing
) -> Callable[[str, Callable[[BatchEmbeddingOutput], None]], PoolingEngine]:
    """The result takes the executor's name and its `send_ahead`."""
    if settings.speculative_ngram:
        raise StartupError("--speculative-ngram is for models that generate, and this one pools.")
    device = choose_device(settings.device)
    progress("loading weights")
    model = load_model(settings, pooler, folder, device, sharing)
    _keep_freed_memory()
    progress(f"ready to {'classify' if pooler.labels else 'embed'} on {device}")
    step_tokens = settings.max_num_batched_tokens or STEP_TOKENS[device.type]
    batcher = Batcher(step_tokens, MAX_PADDING[device.type], settings.batch_tokens(step_tokens))
    slots = settings.max_num_seqs or SLOTS
    return lambda name, send_ahead: PoolingEngine(name, model, batcher, slots, send_ahead)


def load_model(
    settings: Settings, pooler: PoolingConfig, folder: Path, device: torch.device, sharing: Sharing
) -> PoolingModel:
    config = read_config(folder, pooler)
    dummy = settings.load_format == "dummy"
    try:
        source, dtype = None if dummy else folder, _dtype(settings.dtype, config, device)
        network = sharing.part("model", lambda: _network(config, pooler, source, dtype).to(device).eval())
        model: PoolingModel
        if pooler.labels:
            model = Classifier(network, pooler)
        else:
            widths = [pooler.pooled_width, *(layer.width for layer in pooler.layers)]
            layers = [
                load_layer(layer, width, source, device)
                for layer, width in zip(pooler.layers, widths, strict=False)
            ]
            model = Embedder(network, pooler, layers)
        _try_out(model, pooler, config.eos_token_id if config.is_encoder_decoder else None)
    except StartupError:
        raise
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError("Too little memory. Free some, or serve a smaller model.") from error
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise StartupError(f"transformers cannot run {settings.model}: {reason}") from error
    return model


def _keep_freed_memory() -> None:
    """glibc would give each layer's activations back to the kernel, which must then zero them again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 256 * 2**20)


def _dtype(name: str, config: Any, device: torch.device) -> torch.dtype:
    if name == "auto":
        if device.type == "cpu":
            return torch.float32
        wide = config.dtype == torch.bfloat16 or config.model_type.startswith(OVERFLOWERS)
        return torch.bfloat16 if wide else torch.float16
    chosen: torch.dtype = getattr(torch, name)
    return chosen


def _network(config: Any, pooler: PoolingConfig, folder: Path | None, dtype: torch.dtype) -> Any:
    """Without a folder, the network's weights are random."""
    kind: Any = transformers.AutoModel
    if pooler.labels:
        kind = transformers.AutoModelForSequenceClassification
    elif "".join(config.architectures or ()).endswith("EncoderModel"):
        kind = transformers.AutoModelForTextEncoding
    if folder is None:
        torch.manual_seed(0)
        return kind.from_config(config, dtype=dtype, trust_remote_code=False)
    # Only a classifier uses BERT's own pooler.
    return load_pretrained(
        kind, folder, config, lambda name: bool(pooler.labels) or not name.startswith("pooler."), dtype=dtype
    )


def _try_out(model: PoolingModel, pooler: PoolingConfig, end: int | None) -> None:
    """A network that takes other inputs, or gives other outputs, fails now and not on a request."""
    ends = [] if end is None else [end]  # An encoder-decoder classifies by the state of its EOS.
    job = TokenizedEmbeddingReqInput(rid="", route="", inputs=[[5, 6, 7, *ends], [5, 6, *ends]])
    [vector, _] = model.pool([Item(False, 0, (0, 0), row, job) for row in range(2)])
    if len(vector) != 4 * pooler.width:
        raise ValueError(f"it gives {len(vector) // 4} numbers where its files promise {pooler.width}")
