"""Parses the flags whose values have a syntax of their own, most of them spelled as vLLM spells them.

A parser in PARSERS takes a flag's text, returns the value of its field of Settings, and raises UsageError.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time, timedelta
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
import typer

from tokenbus.infra.errors import UsageError
from tokenbus.infra.settings import ANY, Count, Positive, SpeculativeConfig, Text
from tokenbus.schemas.adapters import MAX_ADAPTERS, MAX_NAME_LENGTH, is_adapter_name
from tokenbus.schemas.codec import UNREADABLE
from tokenbus.schemas.pools import POOLS
from tokenbus.schemas.status import Stage
from tokenbus.schemas.validation import LATEST_TIME

STAGES: tuple[Stage, ...] = get_args(Stage)
PROCESSOR_OPTIONS = ("size", "do_image_splitting")
JSON_OBJECTS = ("hf_overrides", "default_chat_template_kwargs", "override_generation_config")
MAX_DRAFTS = 16
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
EARLIEST_EPOCH = 10**9
"""A smaller number is more likely a duration without its unit."""

_DRAFT_METHODS = get_args(SpeculativeConfig.__annotations__["method"])
_HOST = r"[a-z0-9_.-]+"
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://({_HOST}|\[[0-9a-f:.]+\])(:[0-9]{{1,5}})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_LORA_ENTRY = re.compile(r"\{[^{}]*\}|[^,\s][^,]*")
"""A JSON object, or text up to a comma."""
_MODEL = re.compile(r"[\w.-]+/[\w.-]+|(distil)?gpt2(-[a-z]+)?")
"""A name on the hub. The GPT-2 models are older than its owners' prefixes."""


class _LoraModule(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None


class _MediaLimit(msgspec.Struct):
    count: Count


class _Speculation(msgspec.Struct, forbid_unknown_fields=True):
    method: str | None = None
    model: Text | None = None
    revision: Text | None = None
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAFTS)] | None = None
    # vLLM's commands have these. They tune its drafts, and so change no output.
    draft_tensor_parallel_size: Positive | None = None
    max_model_len: Positive | None = None
    prompt_lookup_min: Positive | None = None
    prompt_lookup_max: Positive | None = None
    enforce_eager: bool | None = None
    disable_padded_drafter_batch: bool | None = None


def _path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except (RuntimeError, ValueError):
        raise UsageError(f"{text!r} is in the home folder of a user who does not exist.") from None


def _lowercase_list(flag: str, text: str) -> list[str]:
    """A JSON list, or entries between commas."""
    bare = text.strip().lower()
    try:
        entries = msgspec.json.decode(bare, type=list[str]) if bare.startswith("[") else bare.split(",")
    except msgspec.DecodeError:
        raise UsageError(f"{flag} must be a JSON list of strings, or have commas, not {text!r}.") from None
    return [entry.strip() for entry in entries if entry.strip()]


def _origins(text: str) -> frozenset[str]:
    """Spelled as a browser sends them."""
    origins = [entry.removesuffix("/") for entry in _lowercase_list("--allowed-origins", text)]
    for origin in origins:
        if origin != ANY and not _ORIGIN.fullmatch(origin):
            raise UsageError(
                f"--allowed-origins takes `*` or origins such as https://app.example:3000, not {origin!r}."
            )
    return frozenset(one.removesuffix(_DEFAULT_PORTS.get(one.partition(":")[0], "")) for one in origins)


def _hosts(text: str) -> frozenset[str]:
    hosts = _lowercase_list("--allowed-hosts", text)
    for host in hosts:
        if host != ANY and not re.fullmatch(_HOST, host):
            raise UsageError(
                f"--allowed-hosts takes `*` or names such as llm.example, with no port, not {host!r}."
            )
    return frozenset(host.removesuffix(".") for host in hosts)


def _media_domains(text: str) -> frozenset[str]:
    hosts = [host for entry in _lowercase_list("--allowed-media-domains", text) for host in entry.split()]
    for host in hosts:
        if not re.fullmatch(rf"{_HOST}|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", host):
            raise UsageError(
                f"--allowed-media-domains takes hosts such as cdn.example, with no port or `*`, not {host!r}."
            )
    return frozenset(host.removesuffix(".") for host in hosts)


def media_limits(text: str) -> dict[str, int]:
    text = text.strip()
    try:
        pairs = (entry.replace(" ", "").partition("=")[::2] for entry in text.split(","))
        given = msgspec.json.decode(text) if text.startswith("{") else dict(pairs)
        limits = msgspec.convert(
            given, dict[Literal["image", "video", "audio"], Count | _MediaLimit], strict=False
        )
    except UNREADABLE:
        raise UsageError(
            f'--limit-mm-per-prompt must be like {{"image": 4}} or image=4, not {text!r}.'
        ) from None
    return {kind: limit.count if isinstance(limit, _MediaLimit) else limit for kind, limit in limits.items()}


def json_object(field: str, text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except UNREADABLE as error:
        raise UsageError(
            f"--{field.replace('_', '-')} must be a JSON object, not {text!r} ({error})."
        ) from None


def _processor_options(text: str) -> dict[str, Any]:
    try:
        options = msgspec.json.decode(text, type=dict[str, Any])
    except UNREADABLE:
        options = None
    if options is None or not options.keys() <= {*PROCESSOR_OPTIONS}:
        raise UsageError(
            f"--mm-processor-kwargs must be a JSON object with {' or '.join(PROCESSOR_OPTIONS)}, "
            f'such as {{"size": {{"longest_edge": 1024}}}}, not {text!r}.'
        )
    return options


def _speculative_config(text: str) -> SpeculativeConfig:
    try:
        given = msgspec.json.decode(text, type=_Speculation, strict=False)
    except UNREADABLE as error:
        raise UsageError(
            f'--speculative-config must be like {{"method": "mtp", "num_speculative_tokens": 3}}: {error}.'
        ) from None
    method, model = given.method, given.model
    if model in ("ngram", "[ngram]"):
        method, model = method or "ngram", None
    method = method or ("draft_model" if model else "mtp")
    if method.endswith("_mtp"):  # vLLM also names it after each family.
        method = "mtp"
    if (method == "draft_model") != (model is not None) and method in _DRAFT_METHODS:
        raise UsageError(
            "--speculative-config takes a model with the method draft_model, and only with that."
        )
    if method not in _DRAFT_METHODS:
        raise UsageError(
            f"--speculative-config's method is one of {', '.join(_DRAFT_METHODS)}, not {method!r}. "
            "Drafts change only the speed, so it may be left out."
        )
    fields = msgspec.structs.asdict(given) | {"method": method, "model": model}
    return msgspec.convert({name: value for name, value in fields.items() if value}, SpeculativeConfig)


def _effort_budgets(text: str) -> dict[str, int]:
    budgets = {}
    for entry in filter(str.strip, text.split(",")):
        if not (match := re.fullmatch(r"\s*([\w-]+)\s*=\s*(-1|\d{1,99})\s*", entry)):
            raise UsageError(
                f"--reasoning-effort-budgets takes entries like low=1024,high=-1, not {entry!r}."
            )
        budgets[match[1]] = int(match[2])
    return budgets


def _replicas(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for entry in filter(None, text.split(",")):
        name, _, count = entry.strip().replace("_", "-").partition("=")
        least = 0 if name == "gateway" else 1
        if name not in (*STAGES, *POOLS) or not re.fullmatch(r"[0-9]{1,3}", count) or int(count) < least:
            raise UsageError(
                f"--replicas must be STAGE=N, not {entry!r}. N is from 1 to 999 (or 0 gateways), "
                f"and STAGE is one of {', '.join(STAGES)}, or the pool prefill or decode."
            )
        counts[name] = int(count)
    return counts


def _folders(text: str) -> tuple[Path, ...]:
    return tuple(_path(entry.strip()) for entry in _LORA_ENTRY.findall(text))


def _lora_modules(text: str) -> dict[str, str]:
    sources: dict[str, str] = {}
    for module in map(_lora_module, _LORA_ENTRY.findall(text)):
        if not is_adapter_name(module.name):
            raise UsageError(
                f"An adapter's name has 1 to {MAX_NAME_LENGTH} characters and no colon, "
                f"unlike {module.name!r}. Correct --lora-modules."
            )
        if module.name in sources:
            raise adapter_name_taken(module.name)
        sources[module.name] = module.path
    if len(sources) > MAX_ADAPTERS:
        raise UsageError(f"--lora-modules may name {MAX_ADAPTERS} adapters.")
    return sources


def _lora_module(entry: str) -> _LoraModule:
    name, _, path = entry.strip().partition("=")
    try:
        module = msgspec.json.decode(entry, type=_LoraModule) if entry[0] == "{" else _LoraModule(name, path)
    except msgspec.DecodeError:
        module = _LoraModule(name, "")
    if not module.path:
        raise UsageError(f'--lora-modules takes NAME=PATH or {{"name": ..., "path": ...}}, not {entry!r}.')
    return module


def adapter_name_taken(name: str) -> UsageError:
    return UsageError(f"The name {name} is taken. Give another in --lora-modules.")


PARSERS: dict[str, Callable[[str], Any]] = {
    "reasoning_effort_budgets": _effort_budgets,
    "lora_modules": _lora_modules,
    "allowed_lora_dirs": _folders,
    "allowed_model_dirs": _folders,
    "allowed_media_domains": _media_domains,
    "limit_mm_per_prompt": media_limits,
    **{name: partial(json_object, name) for name in JSON_OBJECTS},
    "mm_processor_kwargs": _processor_options,
    "speculative_config": _speculative_config,
    "allowed_origins": _origins,
    "allowed_hosts": _hosts,
    "replicas": _replicas,
    **dict.fromkeys(("request_log", "data_dir", "nats_creds", "nats_ca", "nats_cert", "nats_key"), _path),
}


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


def join_keys(words: list[str]) -> list[str]:
    """A command line whose --api-key has one value, with a key on each line, where vLLM's takes several."""
    if words[:1] not in (["serve"], ["stage"], ["run-batch"]):
        return words
    words = list(words)
    for at in reversed(range(len(words) - 1)):
        if words[at].replace("_", "-") == "--api-key":
            end = at + 2 + len([*takewhile(lambda word: not word.startswith("-"), words[at + 2 :])])
            if end > at + 2 and _is_argument(words[end - 1], [*words[: at + 1], *words[end:]]):
                end -= 1
            words[at + 1 : end] = ["\n".join(words[at + 1 : end])]
    return words


def _is_argument(word: str, others: list[str]) -> bool:
    """Whether the last word after --api-key is no key, but the stage or the model of the command `others`."""
    if others[0] == "stage":
        return word in STAGES
    if not others[1].startswith("-"):
        return False
    if any(one.partition("=")[0] in ("--model", "--model-path", "--model_path") for one in others):
        return word in others or f"--model={word}" in others
    return bool(_MODEL.fullmatch(word)) or os.path.isdir(word)  # noqa: PTH112 (Path's raises for a long name)


def parse_extra_body(text: str) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise typer.BadParameter(f"--extra-body must be a JSON object ({error})") from None
    if type(tokens := fields.get("max_tokens", 1)) is not int or tokens < 1:
        raise typer.BadParameter("max_tokens in --extra-body must be a positive whole number")
    return fields


def parse_moment(flag: str, text: str, now: float) -> float:
    """Seconds since the epoch, from "10m" (ago), "14:02" (the latest), an ISO date, or such seconds."""
    if ago := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", text):
        return max(now - float(ago[1]) * SECONDS[ago[2]], 0.0)
    if re.fullmatch(r"[0-9]{1,11}(\.[0-9]+)?", text):
        if float(text) >= EARLIEST_EPOCH:
            return float(text)
    else:
        with suppress(ValueError, OverflowError):
            return min(max(datetime.fromisoformat(text).timestamp(), 0.0), LATEST_TIME)
        with suppress(ValueError):
            of_day = time.fromisoformat(text.zfill(5) if len(text) == 4 else text)
            today = datetime.combine(datetime.fromtimestamp(now, of_day.tzinfo).date(), of_day)
            return (today - timedelta(days=today.timestamp() > now)).timestamp()
    raise UsageError(f"{flag} must be a time such as 90s, 10m, 14:02 or 2030-01-31T14:02, not {text!r}.")


def check_moments(**flags: str | None) -> None:
    """Refuse a misspelling at once. The values must wait for the broker's clock."""
    for name, text in flags.items():
        if text is not None:
            parse_moment(f"--{name}", text, EARLIEST_EPOCH)
