"""Reads the flags that name adapters, and the folders that adapters may come from."""

import re
from pathlib import Path

import msgspec

from tokenbus.infra.errors import UsageError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.adapters import MAX_ADAPTERS, MAX_NAME_LENGTH, is_adapter_name

_ENTRY = re.compile(r"\{[^{}]*\}|[^,\s][^,]*")


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None


def check_lora_flags(settings: Settings) -> None:
    if not settings.enable_lora and (settings.lora_modules or settings.allowed_lora_dirs):
        flag = "--lora-modules" if settings.lora_modules else "--allowed-lora-dirs"
        raise UsageError(f"{flag} needs --enable-lora.")
    named_adapters(settings)


def named_adapters(settings: Settings) -> dict[str, str]:
    """Each name of --lora-modules, and its folder or hub name."""
    named: dict[str, str] = {}
    for module in map(_module, _ENTRY.findall(settings.lora_modules or "")):
        if not is_adapter_name(module.name):
            raise UsageError(
                f"An adapter's name has 1 to {MAX_NAME_LENGTH} characters and no colon, "
                f"unlike {module.name!r}. Correct --lora-modules."
            )
        if module.name in (*named, settings.served_name):
            raise UsageError(f"The name {module.name} is taken. Give another in --lora-modules.")
        named[module.name] = module.path
    if len(named) > MAX_ADAPTERS:
        raise UsageError(f"--lora-modules may name {MAX_ADAPTERS} adapters.")
    return named


def allowed_folders(settings: Settings) -> list[Path]:
    given = _ENTRY.findall(settings.allowed_lora_dirs or "")
    folders = [Path(one.strip()).expanduser().resolve() for one in given]
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder. Create it, or correct --allowed-lora-dirs.")
    return folders


def describe_lora(settings: Settings) -> str:
    """What executors must agree on, since any of them may get any request."""
    if not settings.enable_lora:
        return "no LoRA"
    return " ".join([f"LoRA up to rank {settings.max_lora_rank}", *sorted(named_adapters(settings))])


def join_modules(words: list[str]) -> list[str]:
    """A command line with one --lora-modules and one value, where vLLM's takes several of each."""
    kept: list[str] = []
    modules: list[str] = []
    taking = False
    for word in words:
        flag, _, value = word.partition("=")
        if flag.replace("_", "-") == "--lora-modules":
            taking = True
            modules.append(value)
        elif taking and not word.startswith("-") and ("=" in word or word[:1] == "{" or not modules[-1]):
            modules.append(word)
        else:
            taking = False
            kept.append(word)
    return [*kept, "--lora-modules", ",".join(filter(None, modules))] if modules else kept


def _module(entry: str) -> _Module:
    name, _, path = entry.strip().partition("=")
    try:
        module = msgspec.json.decode(entry, type=_Module) if entry[0] == "{" else _Module(name, path)
    except msgspec.DecodeError:
        module = _Module(name, "")
    if not module.path:
        raise UsageError(f'--lora-modules takes NAME=PATH or {{"name": ..., "path": ...}}, not {entry!r}.')
    return module
