"""The sampling defaults of a server: the model's generation_config.json, and the flags that replace it."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tokenbus.infra.errors import UsageError
from tokenbus.infra.settings import Positive, Settings
from tokenbus.stages.model.files import read_json

FILE = "generation_config.json"

_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class _Defaults(msgspec.Struct, forbid_unknown_fields=True):
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=1000)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    max_new_tokens: Positive | None = None


def generation_defaults(settings: Settings, folder: Path) -> dict[str, Any]:
    """`max_new_tokens` is there only if the operator gave it. A model's own is meant for its examples."""
    own = _sampling(read_json(folder / FILE)) if settings.generation_config == "auto" else {}
    own.pop("max_new_tokens", None)
    return own | given_defaults(settings)


def given_defaults(settings: Settings) -> dict[str, Any]:
    """Those of --generation-config's folder, and over them those of --override-generation-config."""
    defaults = {}
    if settings.generation_config not in ("auto", "vllm"):
        path = Path(settings.generation_config, FILE)
        if not path.is_file():
            raise UsageError(f"--generation-config must be auto, vllm, or a folder with a {FILE}.")
        defaults = _checked(_sampling(read_json(path)), str(path))
    return defaults | _sampling(_checked(settings.override_generation_config, "--override-generation-config"))


def _sampling(config: dict[str, Any]) -> dict[str, Any]:
    values = {name: config[name] for name in _Defaults.__struct_fields__ if config.get(name) is not None}
    if values.pop("do_sample", None) is False:
        values["temperature"] = 0.0
    return values


def _checked(values: dict[str, Any], source: str) -> dict[str, Any]:
    try:
        msgspec.convert(values, _Defaults)
    except msgspec.ValidationError as error:
        keys = ", ".join(_Defaults.__struct_fields__)
        raise UsageError(f"{source} is invalid ({error}). Its keys may be {keys}.") from None
    return values
