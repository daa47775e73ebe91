"""Refuses a checkpoint that is not the served model with other, finite values in its tensors."""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError, safe_open

from tokenbus.infra.errors import StartupError
from tokenbus.stages.executor.updates.copies import TOKENIZER, CheckpointError
from tokenbus.stages.model.checkpoint import CONFIG, INCIDENTAL, weight_paths
from tokenbus.stages.model.files import read_json
from tokenbus.stages.model.overrides import Config, overridden

Layout = dict[str, tuple[str, list[int]]]
"""Each tensor's type and shape, by its name."""

HEAD = "lm_head.weight"
CONVERTED = ("BF16", "F16", "F32", "F64")
"""These become --dtype as they load, so one is as good as another."""
UNUSED_KEYS = (*INCIDENTAL, "dtype", "torch_dtype", "bos_token_id", "pad_token_id")
"""Trainers change these when they save. The server keeps its own."""
MOST_LISTED = 3
CHECKED_AT_ONCE = 2**22


def layout_of(folder: Path) -> Layout:
    layout: Layout = {}
    for path in weight_paths(folder):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    kind, shape = (tensor := file.get_slice(name)).get_dtype(), tensor.get_shape()
                    layout[name] = "float" if kind in CONVERTED else kind, shape
        except SafetensorError as error:
            raise CheckpointError(f"its {path.name} is cut short or damaged ({error})") from None
    return layout


def check_same_model(new: Path, served: Path, layout: Layout, overrides: Config, dtype: str) -> None:
    """The config in `served` has the `overrides` already. `layout` and `dtype` are the loaded weights'."""
    config = read_json(served / CONFIG)
    if keys := _config_changes(config, overridden(read_json(new / CONFIG), overrides)):
        raise CheckpointError(f"its {CONFIG} differs from the served model's in {_some(keys)}")
    old_tokens, new_tokens = _tokens(served), _tokens(new)
    if any(old_tokens.get(number, token) != token for number, token in new_tokens.items()):
        raise CheckpointError(f"its {TOKENIZER} has another vocabulary than the served model's")
    _check_tensors(layout, layout_of(new), config)
    _check_finite(new, dtype)


def _check_tensors(old: Layout, new: Layout, config: Config) -> None:
    # A tied head may be stored beside the embeddings or not.
    if (HEAD in old) != (HEAD in new) and (HEAD not in old or _is_tied(config)):
        head = old.get(HEAD) or new[HEAD]
        if any(kind == head for name, kind in old.items() if name != HEAD):
            old, new = old | {HEAD: head}, new | {HEAD: head}
    if missing := old.keys() - new.keys():
        raise CheckpointError(f"it lacks {_some([*missing])}, which the served model has")
    if extra := new.keys() - old.keys():
        raise CheckpointError(f"it has {_some([*extra])}, which the served model lacks")
    if name := min((name for name in old if old[name] != new[name]), default=None):
        found, wanted = ("{} {}".format(*layout[name]) for layout in (new, old))
        raise CheckpointError(f"its {name} is {found}, and the served model's is {wanted}")


def _check_finite(folder: Path, dtype: str) -> None:
    """A step that has diverged saves NaN, or values that overflow as they load. Every request would fail."""
    import torch

    dtype = "float32" if dtype == "auto" else dtype  # The executor is still loading.
    for path in weight_paths(folder):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                tensor = file.get_tensor(name)
                if not tensor.is_floating_point():
                    continue
                if tensor.ndim == 0 and not tensor.float().isnan():  # A bound for clipping may be infinite.
                    continue
                for part in tensor.flatten().split(CHECKED_AT_ONCE):
                    if not part.to(getattr(torch, dtype)).isfinite().all():
                        is_finite = part.double().isfinite().all()
                        flaw = f"too large for {dtype}" if is_finite else "NaN or infinite"
                        raise CheckpointError(f"its {name[:200]} has a value that is {flaw}")


def _is_tied(config: Config) -> bool:
    with suppress(StartupError):
        config = _as_transformers_reads(config)
    return any(one.get("tie_word_embeddings") for one in (config, config.get("text_config") or {}))


def _config_changes(old: Config, new: Config) -> list[str]:
    """Each release of transformers writes a config in its own way, so the installed one has the last word."""
    if changes := _changes(old, new):
        with suppress(StartupError):  # Only a model's own code could read it.
            return _changes(_as_transformers_reads(old), _as_transformers_reads(new))
    return changes


def _changes(old: Config, new: Config) -> list[str]:
    changes = []
    for key in (old.keys() | new.keys()).difference(UNUSED_KEYS):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            changes += [f"{key}.{inner}" for inner in _changes(before, after)]
        elif before != after:
            changes.append(key)
    return changes


def _as_transformers_reads(config: Config) -> Config:
    from tokenbus.stages.executor.weights import read_hf_config  # It imports torch.

    with TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(config))
        read: Config = read_hf_config(Path(folder)).to_dict()
    return read


def _tokens(folder: Path) -> dict[int, Any]:
    """By id. Empty without a tokenizer's file."""
    described = read_json(folder / TOKENIZER)
    vocab = described.get("model", {}).get("vocab", {})
    if isinstance(vocab, list):  # Unigram's has each token with its score.
        vocab = {token: number for number, (token, _) in enumerate(vocab)}
    added = {one["id"]: one["content"] for one in described.get("added_tokens", ())}
    return {number: token for token, number in vocab.items()} | added


def _some(names: list[str]) -> str:
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return ", ".join(name[:200] for name in sorted(names)[:MOST_LISTED]) + more
