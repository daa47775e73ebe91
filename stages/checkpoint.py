"""Finds a model's files: in a folder, on the Hugging Face hub, or in the hub's cache when offline.

Only what serving needs is downloaded: configuration, tokenizer, chat template and safetensors.
"""

import json
from fnmatch import fnmatch
from pathlib import Path

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import DEMO_MODEL, Settings

CONFIG = "config.json"
WEIGHT_INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    WEIGHT_INDEX,
)
SLOW_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt")
HUB_TIMEOUT = 10.0


def fetch(settings: Settings, *, weights: bool) -> Path:
    """The model's local folder. It holds the weights only if asked, and if they are to be loaded."""
    weights = weights and settings.load_format != "dummy"
    folder = Path(settings.model).expanduser()
    if not folder.is_dir():
        if folder.exists() or settings.model.startswith((".", "/", "~")):
            raise StartupError(f"{settings.model} is not a folder. Give --model a folder or a hub name.")
        folder = _from_hub(settings.model, settings.revision, weights)
    if not (folder / CONFIG).is_file():
        raise StartupError(f"{settings.model} has no {CONFIG}. Give --model a model in Hugging Face format.")
    if weights:
        names = _weight_files(folder, [path.name for path in folder.iterdir()])
        if not names:
            raise StartupError(
                f"{settings.model} has no .safetensors weights. Convert them, or use --load-format dummy."
            )
        for name in names:
            if not (folder / name).is_file():
                raise StartupError(f"{settings.model} lacks {name}. Download the whole model again.")
    return folder


def _weight_files(folder: Path, available: list[str]) -> list[str]:
    """Some repositories hold the weights twice, so the index or the standard name comes first."""
    if WEIGHT_INDEX in available:
        try:
            return sorted(set(json.loads((folder / WEIGHT_INDEX).read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise StartupError(f"{folder / WEIGHT_INDEX} is damaged. Download the model again.") from None
    if "model.safetensors" in available:
        return ["model.safetensors"]
    return [name for name in available if name.endswith(".safetensors") and "/" not in name]


def _from_hub(name: str, revision: str | None, weights: bool) -> Path:
    # Imported here because serving from a folder should not pay for it.
    import huggingface_hub as hub
    from huggingface_hub import errors

    hub.logging.set_verbosity_error()
    try:
        return _download(name, revision, weights)
    except StartupError:
        raise
    except errors.GatedRepoError:
        problem = f"{name} is gated. Accept its terms at https://huggingface.co/{name} and set HF_TOKEN."
    except errors.RevisionNotFoundError:
        problem = f"{name} has no revision {revision!r}. Check --revision."
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            problem = (
                f"There is no folder or hub model named {name!r}. "
                f"Check --model (such as {DEMO_MODEL}), or set HF_TOKEN if it is private."
            )
        else:
            reason = str(error).partition("\n")[0] or type(error).__name__
            problem = f"Cannot download {name} ({reason}). Check the network and disk, or give a folder."
    try:
        config = hub.try_to_load_from_cache(name, CONFIG, revision=revision)
    except errors.HFValidationError:
        config = None
    if not isinstance(config, str) or (weights and not any(Path(config).parent.glob("*.safetensors"))):
        raise StartupError(problem)
    return Path(config).parent


def _download(name: str, revision: str | None, weights: bool) -> Path:
    import huggingface_hub as hub

    info = hub.model_info(name, revision=revision, timeout=HUB_TIMEOUT)
    available = [file.rfilename for file in info.siblings or []]
    if CONFIG not in available:
        raise StartupError(f"{name} has no {CONFIG}. Give --model a model in Hugging Face format.")
    # Asking by branch records its commit in the cache, which is how an offline start finds it.
    folder = Path(hub.hf_hub_download(name, CONFIG, revision=revision)).parent
    patterns = SMALL_FILES if "tokenizer.json" in available else SMALL_FILES + SLOW_TOKENIZER_FILES
    for file in available:
        if any(fnmatch(file, pattern) for pattern in patterns):
            hub.hf_hub_download(name, file, revision=folder.name)
    for file in _weight_files(folder, available) if weights else ():
        hub.hf_hub_download(name, file, revision=folder.name)
    return folder
