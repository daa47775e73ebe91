"""Which quantized checkpoints can be served, and how other weights become like theirs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.fp8 import BLOCK

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
# Each setting of a `quantization_config`: the value that is served, and what its absence means.
_SETTINGS: dict[str, tuple[Any, Any]] = {
    "quant_method": ("fp8", None),
    "weight_block_size": ([BLOCK, BLOCK], None),
    "fmt": ("e4m3", "e4m3"),
    "activation_scheme": ("dynamic", "dynamic"),
    "scale_fmt": ("float", "float"),
    "expert_dtype": ("fp8", "fp8"),
    "modules_to_convert": (None, None),
}


@dataclass(frozen=True)
class Quantization:
    published: bool
    """Whether the checkpoint is in FP8 already, so that its tensors say what is quantized."""
    skipped: tuple[str, ...] = ()

    def covers(self, module: str) -> bool:
        dotted = f".{module}."
        return not any(f".{name}." in dotted for name in self.skipped)


class Scaled(NamedTuple):
    """E4M3 values as int8 [..., rows, inputs], and float32 scales [..., rows, blocks of inputs]."""

    codes: torch.Tensor
    scales: torch.Tensor

    @staticmethod
    def from_blocks(values: torch.Tensor, scales: torch.Tensor) -> "Scaled":
        by_row = scales.float().repeat_interleave(BLOCK, -2)[..., : values.shape[-2], :]
        return Scaled(values.view(torch.int8), by_row)


def read_quantization(config: dict[str, Any]) -> Quantization | None:
    """From the contents of config.json. Raises StartupError for any format but block-scaled FP8."""
    if not (given := config.get("quantization_config")):
        return None
    if not isinstance(given, dict):
        raise StartupError("quantization_config in config.json is not an object. Download the model again.")
    for setting, (served, default) in _SETTINGS.items():
        if (value := given.get(setting) or default) != served:
            raise StartupError(
                f"Quantized checkpoints with {setting} {value!r} are not supported. Choose one in FP8 with "
                f"blocks of {BLOCK} by {BLOCK}, or an unquantized one and --quantization fp8."
            )
    skipped = given.get("modules_to_not_convert") or given.get("ignored_layers") or []
    if not isinstance(skipped, list):
        raise StartupError("modules_to_not_convert in config.json is not a list. Download the model again.")
    return Quantization(published=True, skipped=tuple(map(str, skipped)))


def quantize(weight: torch.Tensor) -> Scaled:
    """Scale each block so that its largest weight is E4M3's largest, and round to the nearest."""
    rows, inputs = weight.shape
    padded = functional.pad(weight.float(), (0, -inputs % BLOCK, 0, -rows % BLOCK))
    blocks = padded.reshape(len(padded) // BLOCK, BLOCK, -1, BLOCK)
    # A kernel may hold scales in bfloat16. If they are rounded first, that loses nothing.
    scales = (blocks.abs().amax((1, 3)) / _LARGEST).clamp(min=2.0**-100).bfloat16().float()
    values = (blocks / scales[:, None, :, None]).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return Scaled.from_blocks(values.view(padded.shape)[:rows, :inputs], scales)
