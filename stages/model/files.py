"""Reads the small files of a model's folder: its JSON, its named tokens and its chat templates.

A byte order mark changes nothing. A file that cannot be read is a StartupError that names it.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from msgspec import Struct

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings

TEXT_SUFFIXES = (".json", ".jinja", ".txt")


class _Rope(Struct):
    factor: float | None = None
    original_max_position_embeddings: float | None = None


class _Generation(Struct):
    eos_token_id: int | list[int | None] | None = None


class _Config(_Generation):
    architectures: list[str] | None = None
    model_type: str = ""
    vocab_size: int = 0
    hidden_size: int | None = None
    word_embed_proj_dim: int | None = None
    n_embd: int | None = None
    d_model: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    max_seq_len: int | None = None
    seq_length: int | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    quantization_config: dict[str, Any] | None = None
    text_config: "_Config | None" = None


class _Token(Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _Template(Struct):
    name: str
    template: str


class _TokenizerConfig(Struct):
    added_tokens_decoder: dict[int, _Token] = {}
    additional_special_tokens: list[str | _Token] | None = None
    extra_special_tokens: list[str | _Token] | dict[str, str | _Token] | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    chat_template: str | list[_Template] | None = None


class _Index(Struct):
    weight_map: dict[str, str]


_SHAPES: dict[str, Any] = {
    "config.json": _Config,
    "generation_config.json": _Generation,
    "tokenizer_config.json": _TokenizerConfig,
    "special_tokens_map.json": _TokenizerConfig,
    "chat_template.json": _TokenizerConfig,
    "added_tokens.json": dict[str, int],
    "model.safetensors.index.json": _Index,
}
"""The types of the fields that are read from each file. A file may have any other fields too."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def unreadable(path: Path, error: Exception) -> StartupError:
    reason = getattr(error, "strerror", None) or first_line(error)
    return StartupError(f"Cannot read {path} ({reason}). Repair it or download it again.")


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def read_text(path: Path) -> str:
    try:
        return path.read_text(_encoding_of(path))
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


def read_json(path: Path) -> dict[str, Any]:
    """A model's JSON file. An absent one is empty."""
    if not os.path.lexists(path):
        return {}
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        check_shape(path.name, content)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise unreadable(path, error) from None
    return content


def check_shape(name: str, content: Any) -> None:
    """Raises ValidationError if a field that is read from the file of that name has the wrong type."""
    msgspec.convert(content, _SHAPES.get(name, dict), str_keys=True)


def architecture_of(config: dict[str, Any]) -> str:
    """The name of the model's class in transformers, or "" if config.json has none."""
    return str(next(iter(config.get("architectures") or []), ""))


@contextmanager
def for_transformers(folder: Path) -> Iterator[Path]:
    """The folder itself, or links to its files if some have a byte order mark, which transformers rejects."""
    marked = []
    for path in folder.iterdir():
        with suppress(OSError):  # Whoever needs such a file will say so.
            if path.suffix in TEXT_SUFFIXES and _encoding_of(path) != "utf-8":
                marked.append(path)
    if not marked:
        yield folder
        return
    with TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path in marked:
                Path(scratch, path.name).write_text(read_text(path), "utf-8")
            else:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


def tokenizer_config(folder: Path) -> dict[str, Any]:
    """Merged with special_tokens_map.json, which transformers prefers in folders of the older layout."""
    config = read_json(folder / "tokenizer_config.json")
    legacy = read_json(folder / "special_tokens_map.json")
    return legacy | config if "added_tokens_decoder" in config else config | legacy


def named_tokens(folder: Path) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and the like, in the order in which transformers adds them."""
    config = tokenizer_config(folder)
    usual = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    values = {key: config.get(key) for key in [*usual, *config] if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in values.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def model_templates(folder: Path) -> dict[str, str]:
    """The model's own chat templates by name. Most have just "default", and a base model has none."""
    if os.path.lexists(default := folder / "chat_template.jinja"):
        paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
        templates = {name: read_text(path) for name, path in {**paths, "default": default}.items()}
        if not templates["default"]:
            raise unreadable(default, ValueError("it is empty"))
        return templates
    for name in ("tokenizer_config.json", "chat_template.json"):
        if template := read_json(folder / name).get("chat_template"):
            if isinstance(template, str):
                template = [{"name": "default", "template": template}]
            # A template that was pasted from a file may have brought its byte order mark.
            return {entry["name"]: entry["template"].removeprefix("\ufeff") for entry in template}
    return {}


def chat_templates(settings: Settings, folder: Path) -> dict[str, str]:
    """The templates to serve with. --chat-template is a file or the template itself."""
    flag = settings.chat_template
    if flag is None:
        return model_templates(folder)
    if "{{" in flag or "{%" in flag:
        return {"default": flag.removeprefix("\ufeff")}
    try:
        path = Path(flag).expanduser()
        return {"default": path.read_text(_encoding_of(path))}
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template must be a Jinja template or a file with one: {error}") from None
