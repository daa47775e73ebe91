"""Applies --hf-overrides, by serving from a folder that has another config.json and links to the other files.

Every stage, and transformers, then reads the same config, and the fingerprint is that of a model that was
saved with it. The model's own folder is never written to.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import cache_folder
from tokenbus.stages.model.files import check_shape, read_json

CONFIG = "config.json"
SOURCE = ".overridden"
"""A link to the model's own folder."""
ROPE_KEYS = ("rope_scaling", "rope_parameters")
"""transformers' older and newer names for the same thing."""
ROTATION_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
"""What the weights were trained with, and a change of scaling must not lose."""

Config = dict[str, Any]


def with_overrides(source: Path, overrides: Config) -> Path:
    if not overrides:
        return source
    config = overridden(read_json(source / CONFIG), overrides)
    try:
        check_shape(CONFIG, config)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"--hf-overrides makes the model's config invalid ({error}). Correct it."
        ) from None
    source, text = source.resolve(), json.dumps(config, indent=2)
    folder = (
        cache_folder().absolute()
        / "overrides"
        / hashlib.sha256(bytes(source) + text.encode()).hexdigest()[:32]
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=folder.parent, delete=False) as file:
            file.write(text)
        Path(file.name).replace(folder / CONFIG)  # Another worker may be reading it.
        with suppress(FileExistsError):
            (folder / SOURCE).symlink_to(source)
        link_files(folder)
    except OSError as error:
        raise StartupError(
            f"--hf-overrides needs to write in {folder.parent} ({error.strerror}). "
            "Set XDG_CACHE_HOME to a folder that can be written."
        ) from None
    return folder


def source_of(folder: Path) -> Path:
    """The model's own folder, which is `folder` unless `with_overrides` made that."""
    return (folder / SOURCE).readlink() if (folder / SOURCE).is_symlink() else folder


def link_files(folder: Path) -> None:
    """Brings the links up to date with the files that the model's own folder has now."""
    if (source := source_of(folder)) == folder:
        return
    wanted, present = ({*os.listdir(one)} - {CONFIG, SOURCE} for one in (source, folder))  # noqa: PTH208
    for name in present - wanted:
        (folder / name).unlink(missing_ok=True)
    for name in wanted - present:
        with suppress(FileExistsError):
            (folder / name).symlink_to(source / name)


def overridden(config: Config, overrides: Config) -> Config:
    """A key replaces the config's, but a nested config and RoPE's parameters keep their other keys."""
    config = dict(config)
    for key, value in overrides.items():
        is_rope, text = key in (*ROPE_KEYS, "rope_theta"), config.get("text_config")
        if key == "text_config" and isinstance(value, dict) and text is None:
            config = overridden(config, value)  # A flat config is the decoder's own.
            continue
        if isinstance(text, dict) and (is_rope or key in text):  # It is the decoder that reads it.
            config["text_config"] = overridden(text, {key: value})
            if key not in config:
                continue
        is_nested = key.endswith("_config") and key != "quantization_config"
        if is_rope:
            _override_rope(config, key, value)
        elif is_nested and isinstance(value, dict) and isinstance(config.get(key), dict):
            config[key] = overridden(config[key], value)
        else:
            config[key] = value
    return config


def _override_rope(config: Config, key: str, value: Any) -> None:
    name = next((name for name in ROPE_KEYS if config.get(name)), ROPE_KEYS[0])
    old = config.get(name) or {}
    layer_types = [kind for kind, rope in old.items() if isinstance(rope, dict)]
    if key == "rope_theta" and not layer_types:
        config[key] = value
        if key in old:
            config[name] = old | {key: value}
        return
    if layer_types:
        if not isinstance(value, dict) or not value.keys() <= {*layer_types}:
            raise StartupError(
                f"This model has RoPE parameters for each of {' and '.join(layer_types)}. "
                f'Name one in --hf-overrides, as in {{"{name}": {{"{layer_types[0]}": {{...}}}}}}.'
            )
        new = old | {kind: _scaled(old[kind], rope) for kind, rope in value.items()}
    else:
        new = _scaled(old, value)
    for other in ROPE_KEYS:
        config.pop(other, None)
    config[name] = new


def _scaled(old: Config, new: Any) -> Config:
    if new is not None and not isinstance(new, dict):
        raise StartupError(f"RoPE's parameters in --hf-overrides must be a JSON object or null, not {new!r}.")
    rope: Config = new or {"rope_type": "default"}
    if rope.keys().isdisjoint(("rope_type", "type")):
        return old | rope
    return {key: old[key] for key in ROTATION_KEYS if key in old} | rope
