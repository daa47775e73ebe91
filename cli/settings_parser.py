"""Turns each field of Settings into a flag and a variable, and their values back into Settings.

`serve` and `stage` take all of them. The commands that read the bus take the few that say where it is.
"""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
import typer

from tokenbus.cli.flag_values import PARSERS, adapter_name_taken, join_keys
from tokenbus.infra.errors import Problems, StartupError, UsageError
from tokenbus.infra.redaction import KEYS, URLS, redact
from tokenbus.infra.settings import FLAGS, Settings, Text, variable_of
from tokenbus.schemas.pools import POOLS

HINTS = get_type_hints(Settings, include_extras=True)
TYPES = {name: kind for name, kind in get_type_hints(Settings).items() if name in FLAGS}

# vLLM's and SGLang's spellings.
ALIASES = {
    "dtype": {"half": "float16", "float": "float32"},
    "convert": {"none": "auto"},
    "load_format": dict.fromkeys(("safetensors", "fastsafetensors", "hf", "runai_streamer"), "auto"),
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "model_impl": {"sglang": "tokenbus"},
    "reasoning_parser": {
        "deepseek-r1": "deepseek_r1",
        "deepseek-v3": "deepseek_v3",
        "gpt-oss": "openai_gptoss",
        "qwen3-thinking": "qwen3",
    },
}
OTHER_VALUES = {
    "quantization": " (auto reads AWQ, GPTQ and the other formats from the checkpoint)",
    "load_format": " (auto reads safetensors in Hugging Face's layout)",
    "reasoning_parser": " (other markers are given with --reasoning-start and --reasoning-end)",
    "max_model_len": ", a size such as 32K, or auto",
}
"""What an error adds to the values that a flag's type allows."""
SHORT = {"tensor_parallel_size": "-tp", "data_parallel_size": "-dp"}
SECRETS = (*KEYS, *URLS)
REPEATABLE = ("replicas",)
MAY_BE_EMPTY = ("reasoning_effort_budgets",)
SIZES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}
NOT_SIZES = ("port", "probe_port", "master_port", "retention_seconds")
"""Numbers that take no suffix of SIZES, or `30m` would keep prompts for 347 days."""
BLOCK_SIZES = (16, 32, 64, 128)
VLLM_KEYS = ("classifier_from_token", "is_original_qwen3_reranker")
"""In --hf-overrides, these ask vLLM to build another model."""
LOCATIONS = {
    "data_dir": "A server's folder, running or stopped. Default: ~/.local/state/tokenbus/PORT.",
    "port": "The server's port, which names its default folder. Default: 8000.",
    "nats_url": "A NATS server, in place of a folder.",
}
CREDENTIALS = {
    "nats_creds": "A .creds file, with a NATS user's JWT and seed.",
    "nats_ca": "Use TLS, and trust the certificates in this PEM file.",
    "nats_cert": "A PEM client certificate for the broker.",
    "nats_key": "Its key, unless that is in the same file.",
}
TARGET_FLAGS = (
    LOCATIONS | {"model": "The served name of a model, where the broker has several."} | CREDENTIALS
)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each setting. It takes them as `**flags`, for `read_settings`."""
    own = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
    flags = [_parameter(name, default) for name, default in Settings().as_flags().items()]
    option = typer.Option(
        None, "--config", metavar="FILE", help="A YAML file of flags, which others override."
    )
    flags.append(
        inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=option, annotation=str | None)
    )
    command.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
    command.__annotations__ = {one.name: one.annotation for one in own + flags}
    return command


def parse_settings(flags: dict[str, Any]) -> Settings:
    settings, errors = check_settings(flags)
    if errors:
        raise Problems.of(errors)
    return settings


def check_settings(flags: dict[str, Any]) -> tuple[Settings, list[StartupError]]:
    """The settings that could be read, and all that is wrong with the flags."""
    given = {name: value for name, value in flags.items() if value is not None and name != "config"}
    if fits_context := given.get("max_model_len") in ("auto", "-1"):
        del given["max_model_len"]
    values: dict[str, Any] = {}
    texts: dict[str, str] = {}
    errors: list[StartupError] = []
    for name, value in given.items():
        try:
            parsed = _parse(name, value)
            values[name] = PARSERS[name](parsed) if name in PARSERS else parsed
            texts |= {name: parsed} if name in PARSERS else {}
        except UsageError as error:
            errors.append(error)
    settings = Settings(**values, flag_texts=texts, fits_context=fits_context)
    # A flag that could not be read has its default, which says nothing of how it goes with the others.
    unread = [flag_of(name) for name in given.keys() - values.keys()]
    for check in (
        _check_model,
        _check_executor,
        _check_modes,
        _check_keys,
        _check_lora,
        _check_updates,
        _check_ranks,
    ):
        errors += [UsageError(text) for text in check(settings) if not any(flag in text for flag in unread)]
    return settings, errors


def unused_flags(settings: Settings) -> Iterator[tuple[str, ...]]:
    """Why the other settings leave some fields with no effect, followed by those fields."""
    modes = settings.executor_modes
    if settings.disaggregation_mode not in modes:
        yield "--replicas starts no executor in that mode", "disaggregation_mode"
    if "prefill" not in modes:
        yield "no prefill executor is started", "transfer_host", "transfer_port"
    if "decode" not in modes:
        yield "no decode executor is started", "disaggregation_min_tokens"
    if settings.nnodes == 1:
        yield "there is only one machine without --nnodes", "master_addr", "master_port"
    if not settings.enable_lora:
        yield "no adapter is served without --enable-lora", "max_loras", "max_lora_rank"
    if not settings.log_prompts:
        yield "no prompt is logged without --log-prompts", "max_log_len"
    if settings.device == "cpu":
        yield "--device cpu uses no GPU", "gpu_memory_utilization", "enforce_eager"


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def hide_secrets(flags: dict[str, Any]) -> None:
    """If the command line has a secret, which any user can read, start anew with it in a variable."""
    secret_flags = {flag_of(field) for field in SECRETS} | {"--admin-api-key"}  # SGLang's
    own = len(sys.orig_argv) - len(sys.argv) + 1  # where the interpreter's words end
    kept, words = [], iter([*sys.orig_argv[1:own], *join_keys(sys.orig_argv[own:])])
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag.replace("_", "-") not in secret_flags:
            kept.append(word)
        elif not equals:
            next(words, None)
    if len(kept) < len(sys.orig_argv) - 1:
        hidden = {variable_of(field): flags[field] for field in SECRETS if flags.get(field) is not None}
        os.execve(sys.executable, [sys.executable, *kept], os.environ | hidden)


def _check_model(settings: Settings) -> Iterator[str]:
    if asked := [key for key in VLLM_KEYS if key in settings.hf_overrides]:
        yield f"{asked[0]} in --hf-overrides is not supported. Serve a checkpoint saved as a classifier."
    markers = settings.reasoning_start, settings.reasoning_end
    if markers.count(None) == 1:
        yield "--reasoning-start and --reasoning-end go together. Give both or neither."
    elif "" in markers:
        yield "--reasoning-start and --reasoning-end cannot be empty."


def _check_executor(settings: Settings) -> Iterator[str]:
    if settings.block_size not in (None, *BLOCK_SIZES):
        yield f"--block-size must be one of {', '.join(map(str, BLOCK_SIZES))}."
    if not re.fullmatch(r"cpu|(auto|cuda)(:\d*)?", settings.device):
        yield f"--device {settings.device} is not known. Pass auto, cpu, cuda or cuda:N."
    if settings.dtype == "float64" and settings.device.startswith("cuda"):
        yield "--dtype float64 runs on the CPU only. Pass --device cpu, or another --dtype."


def _check_modes(settings: Settings) -> Iterator[str]:
    if settings.log_prompts and settings.retention_seconds == 0:
        yield "--log-prompts would keep what --retention-seconds 0 erases. Give only one."
    if settings.sync_writes and (settings.nats_url or settings.replicas.get("gateway") == 0):
        yield (
            "--sync-writes is for the server that starts the broker. For a broker of your own, "
            "put `sync_interval: always` in its `jetstream` block."
        )
    if settings.speculative_config and settings.speculative_ngram:
        yield "Give only one of --speculative-config and --speculative-ngram."
    if settings.fits_context and (settings.nnodes > 1 or settings.num_gpu_blocks_override):
        yield "With --nnodes or --num-gpu-blocks-override, --max-model-len cannot be auto. Give a number."


def _check_keys(settings: Settings) -> Iterator[str]:
    if settings.api_key and not settings.api_keys:
        yield f"--api-key ({variable_of('api_key')}) must be some text."
    for name, keys in {"api_key": settings.api_keys, "admin_key": [settings.admin_key or ""]}.items():
        if not all(key.isprintable() and key == key.strip() for key in keys):
            yield (
                f"{flag_of(name)} ({variable_of(name)}) has a control character or a space at one end, "
                "so no client could send it."
            )
    if settings.admin_key in settings.api_keys:
        yield "--admin-key must differ from --api-key, or every client could read every prompt."


def _check_lora(settings: Settings) -> Iterator[str]:
    if not settings.enable_lora and (settings.lora_modules or settings.allowed_lora_dirs):
        yield f"{'--lora-modules' if settings.lora_modules else '--allowed-lora-dirs'} needs --enable-lora."
    if settings.served_name in settings.lora_modules:
        yield str(adapter_name_taken(settings.served_name))


def _check_updates(settings: Settings) -> Iterator[str]:
    if not settings.weight_version.isprintable():
        yield "--weight-version must be printable."
    if settings.allowed_model_dirs and settings.nnodes > 1:
        yield "Weights cannot be updated across machines. Give only one of --allowed-model-dirs and --nnodes."
    if settings.allowed_model_dirs and settings.load_format == "dummy":
        yield "Random weights cannot be updated. Leave out --allowed-model-dirs, or --load-format dummy."


def _check_ranks(settings: Settings) -> Iterator[str]:
    size, nodes, copies = settings.tensor_parallel_size, settings.nnodes, settings.data_parallel_size
    executors = len(settings.executor_modes)
    if size % nodes:
        yield f"--tensor-parallel-size {size} must be a multiple of --nnodes {nodes}."
    if settings.node_rank >= nodes:
        yield f"--node-rank counts from 0, and must be below --nnodes {nodes}."
    if copies > 1 and (copies != executors or any(pool in settings.replicas for pool in POOLS)):
        yield "Give only one of --data-parallel-size and the executors' numbers in --replicas."
    if re.fullmatch(r"([^:]*|\[.*\]):\d+", settings.master_addr):
        yield "--master-addr takes no port. Give that as --master-port."
    if (settings.transfer_port or 0) + settings.executor_modes.count("prefill") > 2**16:
        yield "Each prefill executor takes a port from --transfer-port up. Give a lower one."
    if nodes > 1 and executors > 1:
        yield "With --nnodes there is one executor. Start each further one on nodes of its own."
    if size > 1 and settings.enable_lora:
        yield "Adapters cannot be split. Give only one of --enable-lora and --tensor-parallel-size."


def _parameter(name: str, default: object) -> inspect.Parameter:
    kind, flag = TYPES[name], flag_of(name)
    text = next((note for note in getattr(HINTS[name], "__metadata__", ()) if isinstance(note, str)), "")
    if get_origin(kind) is Literal:
        text += f" One of {', '.join(get_args(kind))}."
    if default is not None:
        text += f" Default: {default if kind is not bool else 'on' if default else 'off'}."
    option = typer.Option(
        None,
        f"{flag}/--no-{flag[2:]}" if kind is bool else flag,
        *([SHORT[name]] if name in SHORT else []),
        help=text,
        envvar=variable_of(name),
        metavar=None if kind is bool else "N" if kind in (int, int | None, float) else "TEXT",
        show_default=False,
        show_envvar=False,
    )
    annotation = bool | None if kind is bool else list[str] | None if name in REPEATABLE else str | None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)


def _parse(name: str, given: Any) -> Any:
    """A number, a choice or text. The text of a flag in PARSERS has yet to be parsed."""
    kind, hint = TYPES[name], HINTS[name]
    if name in PARSERS:
        hint = str if name in MAY_BE_EMPTY else Text
    if name in REPEATABLE:
        given = ",".join(given)
    value = ALIASES.get(name, {}).get(given, given)
    try:
        if kind in (int, int | None):
            size = None if name in NOT_SIZES else re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgG])", value)
            value = int(float(size[1]) * SIZES[size[2]]) if size else int(value)
        elif kind is float:
            value = float(value)
        msgspec.msgpack.encode(value)  # Settings travel in heartbeats.
        return msgspec.convert(value, hint)
    except UnicodeError:
        raise UsageError(f"{flag_of(name)} ({variable_of(name)}) is not valid UTF-8.") from None
    except msgspec.ValidationError as error:
        if get_origin(kind) is Literal:
            expected = "one of " + ", ".join(get_args(kind))
        elif isinstance(value, str):
            expected = "some text"
        else:
            expected = "a number " + str(error).rpartition("` ")[2]
    except (ValueError, OverflowError):
        expected = "a number" if kind is float else "a whole number"
    expected += OTHER_VALUES.get(name, "")
    instead = "" if name in SECRETS else f", not {given!r}"
    raise UsageError(f"{flag_of(name)} ({variable_of(name)}) must be {expected}{instead}.")


class Target(NamedTuple):
    settings: Settings
    model: str | None


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared flags. It takes them as one keyword, `target`."""

    @functools.wraps(command)
    def wrapped(**given: Any) -> None:
        target = _target({name: given.pop(name) for name in TARGET_FLAGS})
        command(target=target, **given)

    own = [one for one in inspect.signature(command).parameters.values() if one.name != "target"]
    parameters = own + [_target_parameter(name, text) for name, text in TARGET_FLAGS.items()]
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {one.name: one.annotation for one in parameters}
    return wrapped


def _target_parameter(name: str, text: str) -> inspect.Parameter:
    metavar = "N" if name == "port" else "TEXT"
    option = typer.Option(
        None, flag_of(name), help=text, metavar=metavar, show_default=False, rich_help_panel="Which bus"
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=str | None)


def _target(flags: dict[str, str | None]) -> Target:
    model = flags.pop("model")
    locations = [name for name in LOCATIONS if flags[name] is not None]
    if len(locations) > 1:
        raise UsageError(f"Give only one of {' and '.join(map(flag_of, locations))}.")
    if (url := flags["nats_url"]) and url != redact(url):
        hide_secrets(flags)
    # A location that is given by a flag beats any that a variable names.
    for name in CREDENTIALS if locations else flags:
        if flags[name] is None:
            flags[name] = os.environ.get(variable_of(name)) or None
    return Target(parse_settings(flags), model)
