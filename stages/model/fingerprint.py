"""Describes a model by its content, so that copies of it on machines with no shared disk compare equal.

The broker and recordings keep these descriptions, so every release must give the same ones. One that changed
would make an upgrade look like another model, whose logs are erased.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tokenbus.infra.bus.identity import TENSORS, THINKING_LAYOUT, WEIGHTS
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import ModelCard
from tokenbus.stages.model.checkpoint import CONFIG, INCIDENTAL, weight_paths
from tokenbus.stages.model.files import chat_templates, named_tokens, read_json
from tokenbus.stages.model.generation_config import given_defaults
from tokenbus.stages.model.tensor_digests import read_header, tensor_digests
from tokenbus.stages.model.vocab import Vocab

T = TypeVar("T")

SAMPLE_BYTES = 4096
MODULE_FILES = ("modules.json", "*sentence_*.json", "[0-9]*_*/config.json")
"""How a sentence-transformers model pools, and what follows."""
MODULE_WEIGHTS = "[0-9]*_*/model.safetensors"
MARKER_FIELDS = ("start", "end", "force", "tool")
LAYOUT_FIELDS = ("brief", "tool_closer", "call_lead", "channels")
VISION_FIELDS = ("family", "tile_size", "tile_tokens", "longest_edge", "splits", "resample", "placeholder")


def describe_model(folder: Path, vocab: Vocab, card: ModelCard) -> dict[str, str]:
    config = {key: value for key, value in read_json(folder / CONFIG).items() if key not in INCIDENTAL}
    modules = [_digest(path.read_bytes()) for name in MODULE_FILES for path in sorted(folder.glob(name))]
    described = json.dumps([config, card.eos_token_ids, *modules], sort_keys=True)
    return {
        "model configuration": _digest(described.encode()),
        "tokenizer": describe_vocab(vocab),
        "thinking markers": _digest_of(card.markers, MARKER_FIELDS) if card.markers else "none",
        THINKING_LAYOUT: _digest_of(card.markers, LAYOUT_FIELDS) if card.markers else "none",
        "tool call format": card.tool_format or "none",
        "task": " and ".join(card.tasks),
        "--max-model-len": str(card.max_model_len),
        **({"image processor": _digest_of(card.vision, VISION_FIELDS)} if card.vision else {}),
        **({"added tokens": _digest_of_tokens(vocab)} if vocab.base else {}),
    }


def describe_vocab(vocab: Vocab) -> str:
    return _digest_of_tokens(vocab.base or vocab)


def _digest_of_tokens(vocab: Vocab) -> str:
    return _digest(b"\xff\x00".join(vocab.pieces), str(sorted(vocab.special_ids)).encode())


def describe_prompting(settings: Settings, folder: Path) -> dict[str, str]:
    """What else decides the job that a tokenizer makes of a request."""
    templates = json.dumps([chat_templates(settings, folder), named_tokens(folder)], sort_keys=True)
    base = "the model's" if settings.generation_config == "auto" else "neutral"
    efforts = (f"{name}={budget}" for name, budget in settings.reasoning_effort_budgets.items())
    return {
        "chat template": _digest(templates.encode()),
        "--thinking-token-budget": str(settings.thinking_token_budget),
        "--min-answer-tokens": str(settings.min_answer_tokens),
        "--reasoning-effort-budgets": ",".join(sorted(efforts)),
        "--reasoning-force": "default" if settings.reasoning_force is None else "given",
        "--default-chat-template-kwargs": _digest_of_json(settings.default_chat_template_kwargs),
        "sampling defaults": f"{base} and {_digest_of_json(given_defaults(settings))}",
        "--logprobs-mode": settings.logprobs_mode,
    }


def describe_weights(settings: Settings, folder: Path) -> dict[str, str]:
    rounded = settings.quantization == "fp8" and not read_json(folder / CONFIG).get("quantization_config")
    suffix = " in FP8" if rounded else ""
    if settings.load_format == "dummy":
        return {WEIGHTS: "dummy" + suffix, TENSORS: "dummy"}
    paths = weight_paths(folder)
    samples = _read_all(paths, _sample_tensors)
    digests = [_read_all(paths, tensor_digests)]
    digests += [_read_all([path], tensor_digests) for path in sorted(folder.glob(MODULE_WEIGHTS))]
    return {
        WEIGHTS: _digest(*(name.encode() + sample for name, sample in sorted(samples.items()))) + suffix,
        TENSORS: _digest(json.dumps(digests, sort_keys=True).encode()),
    }


def _read_all(paths: list[Path], read: Callable[[Path], dict[str, T]]) -> dict[str, T]:
    by_tensor: dict[str, T] = {}
    for path in paths:
        try:
            by_tensor |= read(path)
        except (OSError, ValueError):
            raise StartupError(f"{path} is damaged. Download the model again.") from None
    return by_tensor


def _sample_tensors(path: Path) -> dict[str, bytes]:
    samples: dict[str, bytes] = {}
    with path.open("rb") as file:
        base, tensors = read_header(file)
        for name, tensor in tensors.items():
            start, end = tensor.data_offsets
            size = min(end - start, SAMPLE_BYTES)
            file.seek(base + (start + end - size) // 2)
            samples[name] = file.read(size)
    return samples


def _digest_of_json(values: dict[str, Any]) -> str:
    return _digest(json.dumps(values, sort_keys=True).encode()) if values else "none"


def _digest_of(record: object, fields: tuple[str, ...]) -> str:
    return _digest(json.dumps([getattr(record, name) for name in fields]).encode())


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def describe_lora(settings: Settings) -> str:
    """What executors must agree on, since any of them may get any request."""
    if not settings.enable_lora:
        return "no LoRA"
    return " ".join([f"LoRA up to rank {settings.max_lora_rank}", *sorted(settings.lora_modules)])
