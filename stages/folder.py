"""Reads the small files of a model's folder: its JSON, its named tokens and its chat templates."""

import json
from pathlib import Path
from typing import Any

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings


def read_json(path: Path) -> dict[str, Any]:
    """A model's JSON file. An absent one is empty."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON ({error}). Repair it or download it again.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object. Repair it or download it again.")
    return content


def named_tokens(folder: Path) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and the like."""
    config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def model_templates(folder: Path) -> dict[str, str]:
    """The model's own chat templates by name. Most have just "default", and a base model has none."""
    if (default := folder / "chat_template.jinja").is_file():
        paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
        return {name: path.read_text("utf-8") for name, path in {**paths, "default": default}.items()}
    for name in ("tokenizer_config.json", "chat_template.json"):
        if template := read_json(folder / name).get("chat_template"):
            if isinstance(template, str):
                return {"default": template}
            return {entry["name"]: entry["template"] for entry in template}
    return {}


def chat_templates(settings: Settings, folder: Path) -> dict[str, str]:
    """The templates to serve with. --chat-template is a file or the template itself."""
    flag = settings.chat_template
    if flag is None:
        return model_templates(folder)
    if "{{" in flag or "{%" in flag:
        return {"default": flag}
    try:
        return {"default": Path(flag).expanduser().read_text("utf-8-sig")}
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template must be a Jinja template or a file with one: {error}") from None
