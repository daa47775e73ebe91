"""Finds a model's files: in a folder, on the Hugging Face hub, or in the hub's cache when offline.

Only what serving needs is downloaded: configuration, tokenizer, chat template and safetensors.
"""

from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import DEMO_MODEL, Settings
from tokenbus.stages.model.files import read_json
from tokenbus.stages.model.overrides import link_files, source_of, with_overrides

CONFIG = "config.json"
INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache")
"""The keys of a config that say nothing of the model."""
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "*processor_config.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    WEIGHT_INDEX,
    # sentence-transformers' files. Its modules' weights are small.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
    "[0-9]*_*/model.safetensors",
)
SLOW_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt")
HUB_TIMEOUT = 10.0
_IS_ADAPTER = "is an adapter. Give --model its base model, and name it in --lora-modules with --enable-lora."


def fetch(settings: Settings, *, weights: bool) -> Path:
    """The folder to serve, with --hf-overrides. It has the weights only if asked, and if they are used."""
    folder = Path(settings.model).expanduser()
    if not folder.is_dir():
        if folder.exists() or settings.model.startswith((".", "/", "~")):
            raise StartupError(f"{settings.model} is not a folder. Give --model a folder or a hub name.")
        try:
            folder = _download_small_files(settings.model, settings.revision, settings.trust_remote_code)
        except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
            if (kept := cached(settings)) is None:
                raise _hub_error(settings, error) from None
            folder = kept
    if not (folder / CONFIG).is_file():
        raise _no_config(settings.model, is_adapter=(folder / ADAPTER_CONFIG).is_file())
    folder = with_overrides(folder, settings.hf_overrides)
    if weights:
        fetch_weights(settings, folder)
    return folder


def fetch_weights(settings: Settings, folder: Path, progress: Callable[[str], None] = lambda _: None) -> None:
    """Complete a folder from `fetch`. If nothing is missing, the hub is not asked."""
    if settings.load_format == "dummy":
        return
    if _lack_of_weights(folder) and not Path(settings.model).expanduser().is_dir():
        try:
            _download_weights(settings.model, source_of(folder), progress)
            link_files(folder)
        except Exception as error:
            raise _hub_error(settings, error) from None
    if lack := _lack_of_weights(folder):
        raise StartupError(f"{settings.model} {lack}")


def weight_paths(folder: Path) -> list[Path]:
    return [folder / name for name in weight_files(folder, [path.name for path in folder.iterdir()])]


def _lack_of_weights(folder: Path) -> str | None:
    names = weight_files(folder, [path.name for path in folder.iterdir()])
    if names == [f"adapter_{WEIGHTS}"]:
        return _IS_ADAPTER
    if not names:
        return "has no .safetensors weights. Convert them, or use --load-format dummy."
    missing = [name for name in names if not (folder / name).is_file()]
    return f"lacks {missing[0]}. Download the whole model again." if missing else None


def weight_files(folder: Path, available: list[str]) -> list[str]:
    """Some repositories hold the weights twice, and saving a model leaves an earlier index behind.

    The order is transformers', so that every definition of a model reads the same files.
    """
    if WEIGHTS in available:
        return [WEIGHTS]
    if WEIGHT_INDEX in available:
        return sorted(set(read_json(folder / WEIGHT_INDEX)["weight_map"].values()))
    return [name for name in available if name.endswith(".safetensors") and "/" not in name]


# huggingface_hub is imported where it is used, so that serving from a folder does not pay for it.


def _hub_files(name: str, revision: str | None) -> list[str]:
    import huggingface_hub as hub

    hub.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    info = hub.model_info(name, revision=revision, timeout=HUB_TIMEOUT)
    return [file.rfilename for file in info.siblings or []]


def _download_small_files(name: str, revision: str | None, with_code: bool) -> Path:
    from huggingface_hub import hf_hub_download

    available = _hub_files(name, revision)
    if CONFIG not in available:
        raise _no_config(name, is_adapter=ADAPTER_CONFIG in available)
    # Asking by branch records its commit in the cache, which is how an offline start finds it.
    # The folder is named after that commit.
    folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
    patterns = SMALL_FILES if "tokenizer.json" in available else SMALL_FILES + SLOW_TOKENIZER_FILES
    for file in available:
        if any(fnmatch(file, pattern) for pattern in patterns) or (with_code and file.endswith(".py")):
            hf_hub_download(name, file, revision=folder.name)
    return folder


def _download_weights(name: str, folder: Path, progress: Callable[[str], None]) -> None:
    from huggingface_hub import hf_hub_download

    files = weight_files(folder, _hub_files(name, folder.name))
    for number, file in enumerate(files, 1):
        progress(f"downloading weights, file {number} of {len(files)}")
        hf_hub_download(name, file, revision=folder.name)


def cached(settings: Settings) -> Path | None:
    """A hub model's folder in the hub's cache, without asking the hub."""
    from huggingface_hub import errors, try_to_load_from_cache

    with suppress(errors.HFValidationError):
        config = try_to_load_from_cache(settings.model, CONFIG, revision=settings.revision)
        if isinstance(config, str):
            return Path(config).parent
    return None


def _no_config(name: str, *, is_adapter: bool) -> StartupError:
    if is_adapter:
        return StartupError(f"{name} {_IS_ADAPTER}")
    return StartupError(f"{name} has no {CONFIG}. Give --model a model in Hugging Face format.")


def _hub_error(settings: Settings, error: Exception) -> StartupError:
    from huggingface_hub import errors

    name = settings.model
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, StartupError):
        return error
    if isinstance(error, errors.GatedRepoError):
        problem = f"{name} is gated. Accept its terms at https://huggingface.co/{name} and set HF_TOKEN."
    elif isinstance(error, errors.RevisionNotFoundError):
        problem = f"{name} has no revision {settings.revision!r}. Check --revision."
    elif isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        problem = (
            f"There is no folder or hub model named {name!r}. "
            f"Check --model (such as {DEMO_MODEL}), or set HF_TOKEN if it is private."
        )
    else:
        reason = str(error).partition("\n")[0] or type(error).__name__
        problem = f"Cannot download {name} ({reason}). Check the network and disk, or give a folder."
    return StartupError(problem)
