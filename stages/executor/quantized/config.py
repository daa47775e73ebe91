"""Reads a `quantization_config`: which modules are in which format. A variant that cannot run is refused."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.gemm.fp8 import BLOCK
from tokenbus.stages.executor.quantized.formats import WHOLE, Awq, Float8, Format, Gptq, Mxfp4, PackQuantized

_GROUP_SIZES = (32, 64, 128, 256, 512, 1024, WHOLE)
_DECODER_PREFIXES = ("model", "language_model.model")
_ANY = re.compile("")


class Rule(NamedTuple):
    modules: re.Pattern[str]
    """It must match from the start of a module's name."""
    format: Format | None


@dataclass(frozen=True)
class Quantization:
    rules: tuple[Rule, ...]
    """The first that matches a module decides."""
    published: bool = True
    """Whether the checkpoint is quantized already, so that its tensors overrule the rules."""

    @staticmethod
    def at_load(skipped: Iterable[str]) -> "Quantization":
        """FP8 for a checkpoint that is stored wider."""
        return Quantization((*_skipping(skipped), Rule(_ANY, Float8())), published=False)

    @property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(rule.format for rule in self.rules if rule.format))

    @property
    def has_fp8_blocks(self) -> bool:
        """A scale for a whole tensor counts as one for each of its blocks."""
        return any(isinstance(one, Float8) and one.block[0] != 1 for one in self.formats)

    def format_of(self, module: str) -> Format | None:
        return next((rule.format for rule in self.rules if rule.modules.match(module)), None)

    def likely_format_of(self, module: str) -> Format | None:
        """In a vision model, a rule may name the decoder's modules as its quantizer had them."""
        within = module[module.find("layers.") :]
        names = [
            module,
            *(f"{prefix}.{within}" for prefix in _DECODER_PREFIXES if "language_model" in module),
        ]
        return next((rule.format for name in names for rule in self.rules if rule.modules.match(name)), None)


def _require(method: str, setting: str, value: Any, *served: Any) -> None:
    if value not in served:
        raise StartupError(
            f"{method} checkpoints with {setting} {value!r} are not supported, only those with "
            f"{' or '.join(map(repr, served))}. Choose another. On a GPU, --quantization fp8 halves an "
            "unquantized one."
        )


def _skipping(names: Iterable[str] | None) -> list[Rule]:
    """Each name is a run of the dotted parts of a module's name, in which * stands for anything."""
    choices = "|".join(re.escape(name.strip(".")).replace(r"\*", ".*") for name in names or ())
    return [Rule(re.compile(rf"(.*\.)?({choices})(\.|$)"), None)] if choices else []


class _Method(Struct, kw_only=True):
    """The settings of a `quant_method`. Defaults are what their absence means to the format's library."""

    modules_to_not_convert: list[str] | None = None

    def rules(self) -> list[Rule]:
        raise NotImplementedError


class _Fp8(_Method):
    weight_block_size: list[int] | None = None
    fmt: str | None = None
    scale_fmt: str | None = None
    expert_dtype: str | None = None
    modules_to_convert: Any = None
    ignored_layers: list[str] | None = None

    def rules(self) -> list[Rule]:
        _require("FP8", "weight_block_size", self.weight_block_size, [BLOCK, BLOCK], None)
        _require("FP8", "fmt", self.fmt or "e4m3", "e4m3")
        _require("FP8", "scale_fmt", self.scale_fmt or "float", "float", "ue8m0")
        _require("FP8", "expert_dtype", self.expert_dtype or "fp8", "fp8")
        _require("FP8", "modules_to_convert", self.modules_to_convert or None, None)
        scheme = Float8() if self.weight_block_size else Float8((WHOLE, WHOLE))
        return [*_skipping(self.ignored_layers), Rule(_ANY, scheme)]


class _Mxfp4(_Method):
    def rules(self) -> list[Rule]:
        return [Rule(re.compile(r".*\.experts\b"), Mxfp4())]


class _Awq(_Method):
    bits: int | float = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None
    backend: str | None = None

    def rules(self) -> list[Rule]:
        _require("AWQ", "bits", self.bits, 4)
        _require("AWQ", "group_size", self.group_size, *_GROUP_SIZES)
        _require("AWQ", "version", (self.version or self.format or "gemm").lower(), "gemm")
        if self.backend == "llm-awq":
            _require("AWQ", "backend", self.backend, "autoawq")
        return [Rule(_ANY, Awq(self.group_size, not self.zero_point))]


class _Gptq(_Method):
    bits: int | float = 4
    group_size: int = 128
    sym: bool = True
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: Any = None
    adapter: Any = None
    dynamic: dict[str, dict[str, Any]] | None = None
    """Patterns of modules. After "-:" they are left out, and otherwise their settings override."""

    def rules(self) -> list[Rule]:
        rules = []
        for key, changes in (self.dynamic or {}).items():
            own = (
                None
                if key.startswith("-:")
                else msgspec.convert(msgspec.structs.asdict(self) | changes, _Gptq)
            )
            rules.append(Rule(re.compile(re.sub("^[-+]:", "", key)), own._format() if own else None))
        return [*rules, Rule(_ANY, self._format())]

    def _format(self) -> Gptq:
        layout = self.checkpoint_format or self.format or "gptq"
        _require("GPTQ", "bits", self.bits, 4)
        _require("GPTQ", "group_size", self.group_size, *_GROUP_SIZES)
        _require("GPTQ", "checkpoint_format", layout, "gptq", "gptq_v2")
        _require("GPTQ", "is_marlin_format", self.is_marlin_format, False)
        _require("GPTQ", "pack_dtype", self.pack_dtype, "int32")
        _require("GPTQ", "rotation", self.rotation, None)
        _require("GPTQ", "adapter", self.adapter, None)
        return Gptq(self.group_size, self.sym, zero_offset=int(layout == "gptq"))


class _Numbers(Struct):
    """compressed-tensors' `QuantizationArgs`."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | str | None = None

    @property
    def name(self) -> str:
        return f"{self.type}{self.num_bits}"


class _Scheme(Struct):
    targets: list[str]
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None

    def weight_format(self, default_layout: str) -> Format | None:
        def require(setting: str, value: Any, *served: Any) -> None:
            _require("compressed-tensors", setting, value, *served)

        if (weights := self.weights) is None:
            return None
        layout, activations = (
            self.format or default_layout,
            self.input_activations and self.input_activations.name,
        )
        strategy = weights.strategy or {None: "tensor", WHOLE: "channel"}.get(weights.group_size, "group")
        require(f"format {layout!r} and weights of", weights.name, "int4", "float8")
        if weights.name == "int4":
            require("int4 in format", layout, "pack-quantized")
            require("int4 and input_activations", activations, None)
            require("int4 and strategy", strategy, "group", "channel")
            group = (weights.group_size or 0) if strategy == "group" else WHOLE
            require("group_size", group, *_GROUP_SIZES)
            return PackQuantized(group, weights.symmetric)
        require("float8 in format", layout, "float-quantized", "naive-quantized")
        require("float8 and symmetric", weights.symmetric, True)
        require("float8 and strategy", strategy, "tensor", "channel", "block")
        if strategy == "block":
            require("block_structure", weights.block_structure, [BLOCK, BLOCK])
            return Float8()
        return Float8((WHOLE if strategy == "tensor" else 1, WHOLE))


class _CompressedTensors(_Method):
    config_groups: dict[str, _Scheme] | None = None
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def rules(self) -> list[Rule]:
        sparsity = (self.sparsity_config or {}).get("format", "dense")
        _require("compressed-tensors", "sparsity_config's format", sparsity, "dense")
        _require("compressed-tensors", "a transform_config of", [*(self.transform_config or ())], [])
        rules = [Rule(_target(name), None) for name in self.ignore or ()]
        by_class: list[Rule] = []  # Names outrank classes.
        for scheme in (self.config_groups or {}).values():
            stored = scheme.weight_format(self.format)
            rules += [Rule(_target(name), stored) for name in scheme.targets if name != "Linear"]
            by_class += [Rule(_ANY, stored)] * ("Linear" in scheme.targets)
        return rules + by_class


def _target(name: str) -> re.Pattern[str]:
    return re.compile(name.removeprefix("re:") if name.startswith("re:") else f"{re.escape(name)}$")


_METHODS: dict[str, type[_Method]] = {
    "awq": _Awq,
    "gptq": _Gptq,
    "compressed-tensors": _CompressedTensors,
    "fp8": _Fp8,
    "mxfp4": _Mxfp4,
}


def read_quantization(config: dict[str, Any]) -> Quantization | None:
    """From the contents of config.json. Raises StartupError."""
    given = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not given:
        return None
    if not ({"quant_method", "quant_algo"} & given.keys()):
        raise StartupError(
            "The quantization_config in config.json has no quant_method, as in MLX's checkpoints, which are "
            "not supported. Choose another."
        )
    method, algorithm = str(given.get("quant_method")).lower(), given.get("quant_algo")
    named = f"quant_algo {algorithm!r} and " if algorithm else ""
    if config.get("model_type") == "gpt_oss":  # Other formats take its experts apart.
        _require("gpt-oss", f"{named}quant_method", method, "mxfp4")
    else:
        _require("Quantized", f"{named}quant_method", method, *(one for one in _METHODS if one != "mxfp4"))
    try:
        settings = msgspec.convert(given, _METHODS[method])
        return Quantization((*_skipping(settings.modules_to_not_convert), *settings.rules()))
    except (msgspec.ValidationError, re.error) as error:
        raise StartupError(
            f"The quantization_config in config.json is invalid ({error}). Correct it."
        ) from None
