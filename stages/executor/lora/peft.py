"""PEFT's format: checks an adapter against the model, and lays it out as the model's linears are."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError

from tokenbus.stages.executor.layers.linear import Linear
from tokenbus.stages.executor.layers.moe import Experts
from tokenbus.stages.executor.lora.files import CONFIG, WEIGHTS, AdapterError
from tokenbus.stages.executor.models.decoder import Decoder

MAX_UPDATE_NORM = 1e4
"""Far above a trained update's. More could overflow, and leave NaN in KV blocks that others use later."""

_UNSUPPORTED = re.compile(
    "lora_bias|fan_in_fan_out|modules_to_save|trainable_token_indices|layer_replication|target_parameters"
    "|alora_invocation_tokens|use_(?!rslora$).+|(?!(loftq|eva|corda|astra|lora_ga|runtime)_config$).+_config"
)
"""PEFT names a variant `use_X` or `X_config`, so those yet to come are refused too. The ones that are
let through only describe an initialisation, which `init_lora_weights` decides on."""
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""The others, such as PiSSA, change the base model's weights too."""
_ROOT, _LAYERS = r"base_model\.model\.", r"model\.(?:text_model\.|language_model\.)?layers\."
_TENSOR = re.compile(
    rf"{_ROOT}(?P<module>{_LAYERS}(?P<layer>\d{{1,6}})\.(?P<projection>.+))"
    r"\.lora_(?P<factor>[AB])\.weight"
)
_Rank = Annotated[int, msgspec.Meta(ge=1)]


class Config(msgspec.Struct):
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: Any = None
    layers_to_transform: Any = None

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def look_up(patterns: dict[str, Any] | None, default: Any) -> Any:
            matches = (v for key, v in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module))
            return next(matches, default)

        try:
            rank, alpha = look_up(self.rank_pattern, self.r), look_up(self.alpha_pattern, self.lora_alpha)
        except re.error as error:
            raise AdapterError(f"a pattern in its {CONFIG} is invalid ({error})") from None
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)

    @property
    def targets_every_layer(self) -> bool:
        names = self.target_modules
        plain = isinstance(names, list) and not any("layers" in name or name[:1].isdigit() for name in names)
        return plain and not self.exclude_modules and self.layers_to_transform in (None, [])


class Factors(NamedTuple):
    """A site's update in each of its layers is `b @ a`, by part. It is zero where the adapter has none."""

    a: torch.Tensor
    """[layers, parts, rank, inputs]"""
    b: torch.Tensor
    """[layers, outputs, rank], already scaled."""


@dataclass(eq=False)
class AdapterWeights:
    digest: str
    sites: dict[str, Factors]


class Site(NamedTuple):
    """A linear that takes an adapter, in all the layers that have it."""

    linear: Linear
    attribute: str
    owners: dict[int, object]
    """By the layer's index, the part that has the linear as that attribute."""


def sites_of(model: Decoder) -> dict[str, Site]:
    """By the projections and their widths, which may differ between layers.

    Routed experts take no adapter, nor do MLPs among them.
    """
    sites: dict[str, Site] = {}
    is_sparse = any(isinstance(layer.mlp, Experts) for layer in model.layers)
    for index, layer in enumerate(model.layers):
        mlp = getattr(layer.mlp, "shared", None) if is_sparse else layer.mlp
        for owner in filter(None, (layer.attention, mlp)):
            for attribute, linear in vars(owner).items():
                if isinstance(linear, Linear):
                    site = sites.setdefault(
                        f"{linear.inputs} to {linear.outputs}", Site(linear, attribute, {})
                    )
                    site.owners[index] = owner
    return sites


def count_values(model: Decoder, rank: int) -> int:
    return rank * sum(
        len(owners) * (linear.inputs + size)
        for linear, _, owners in sites_of(model).values()
        for size in linear.outputs.values()
    )


def read_config(text: bytes, max_rank: int) -> Config:
    try:
        raw = json.loads(text)
        config = msgspec.convert(raw, Config)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise AdapterError(f"its {CONFIG} is invalid ({error})") from None
    plain = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_INITS}
    for name, value in raw.items():
        if (_UNSUPPORTED.fullmatch(name) and value) or value not in plain.get(name, (value,)):
            raise AdapterError(f"it has `{name:.100}` {value!r:.100}, which is not supported")
    if (rank := max([config.r, *(config.rank_pattern or {}).values()])) > max_rank:
        raise AdapterError(f"its rank is {rank}, and --max-lora-rank is {max_rank}")
    return config


def read_factors(config: Config, data: bytes, model: Decoder, dtype: torch.dtype) -> dict[str, Factors]:
    sites, layers = sites_of(model), len(model.layers)
    parts: dict[
        str, dict[int, tuple[str, int]]
    ] = {}  # by projection and layer: the site, and which part of it
    for path, (linear, _, owners) in sites.items():
        for part, name in enumerate(linear.outputs):
            parts.setdefault(name, {}).update(dict.fromkeys(owners, (path, part)))
    modules: dict[tuple[str, int, str], dict[str, torch.Tensor]] = {}
    for name, tensor in sorted(_tensors(data).items()):
        found = _TENSOR.fullmatch(name)
        if not found or found["projection"] not in parts:
            raise AdapterError(f"it has {name:.200}, {_why_not(name, parts)}")
        key = found["module"], int(found["layer"]), found["projection"]
        modules.setdefault(key, {})[found["factor"]] = tensor
    if not modules:
        raise AdapterError(f"its {WEIGHTS} is empty")
    depth = 1 + max(layer for _, layer, _ in modules)
    reach = 1 + max(max(parts[projection]) for _, _, projection in modules)
    if depth > layers or (depth < reach and config.targets_every_layer):
        raise AdapterError(f"it is for another model, with {depth} layers and not {layers}")

    most = max(config.rank_and_scale(module)[0] for module, _, _ in modules)
    factors = {
        key: Factors(
            torch.zeros(len(owners), len(linear.outputs), most, linear.inputs, dtype=dtype),
            torch.zeros(len(owners), linear.width, most, dtype=dtype),
        )
        for key, (linear, _, owners) in sites.items()
    }
    for (module, layer, projection), pair in modules.items():
        if layer not in parts[projection]:
            raise AdapterError(f"it is for another model, as this one has no {module}")
        (rank, scale), (path, part) = config.rank_and_scale(module), parts[projection][layer]
        site, _, owners = sites[path]
        a = _factor(pair, "A", module, rank, site.inputs)
        b = _factor(pair, "B", module, site.outputs[projection], rank) * scale
        # The square of the norm of b @ a, without that product. A NaN fails the comparison.
        sane = ((b.T @ b) * (a @ a.T)).sum() <= MAX_UPDATE_NORM**2
        if not (sane and max(a.abs().max(), b.abs().max()) <= MAX_UPDATE_NORM):
            raise AdapterError(f"its weights for {module} are huge, or not numbers")
        index = list(owners).index(layer)
        factors[path].a[index, part, :rank] = a
        factors[path].b[index, site.columns(part), :rank] = b
    return factors


def _why_not(name: str, projections: Iterable[str]) -> str:
    if "embed_tokens" in name or "lm_head" in name:
        return (
            "and the embeddings and the head cannot be changed. "
            "If they were not trained, save it with save_embedding_layers=False"
        )
    if not re.match(_ROOT + _LAYERS, name):
        return "which is outside the language model's layers, or was saved from another class of model"
    able = ", ".join(one.partition(".")[2] for one in projections)
    return f"and only the layers' {able} can be adapted"


def _tensors(data: bytes) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load(data)
    except (SafetensorError, LookupError, ValueError, RuntimeError) as error:
        raise AdapterError(f"its {WEIGHTS} is damaged ({error!s:.200})") from None


def _factor(pair: dict[str, torch.Tensor], which: str, module: str, *shape: int) -> torch.Tensor:
    name = f"{module}.lora_{which}"
    if which not in pair or not pair[which].is_floating_point():
        raise AdapterError(f"its {name} is missing, or not of floating point")
    if pair[which].shape != shape:
        raise AdapterError(
            f"it is for another model or rank, as {name} has shape {list(pair[which].shape)} "
            f"and not {list(shape)}"
        )
    return pair[which].double()
