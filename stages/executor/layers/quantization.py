"""Weight formats, a class for each: which quantized checkpoints can be served, and how they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn import functional

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.backend import gpu_of
from tokenbus.kernels.gemm.cpu import Dense, pack
from tokenbus.kernels.gemm.fp8 import BLOCK, LARGEST, MAX_SCALE, Fp8, dequantize, saturate
from tokenbus.kernels.gemm.fp8_matmul import fp8_matmul
from tokenbus.kernels.gemm.matmul import Epilogue, matmul
from tokenbus.kernels.gemm.rounding import as_rounded, norm_and_round
from tokenbus.kernels.gemm.scaled_matmul import BlockFp8, scaled_matmul
from tokenbus.kernels.moe.grouped_matmul import grouped_matmul
from tokenbus.kernels.moe.routing import Groups
from tokenbus.kernels.norm import rms_norm
from tokenbus.stages.executor.weights import Weights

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


class Weight(Protocol):
    """A matrix of [outputs, inputs], in some format."""

    def packed(self) -> "Weight":
        """In the form that `multiply` is fastest with. `multiply_groups` may not take that form."""

    def multiply(
        self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, end: Epilogue
    ) -> None: ...

    def multiply_groups(
        self, x: torch.Tensor, groups: Groups, end: Epilogue, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """For a matrix that has one expert's rows after another's."""


@dataclass(frozen=True)
class DenseWeight:
    matrix: Dense

    def packed(self) -> Weight:
        return DenseWeight(pack(self.matrix)) if isinstance(self.matrix, torch.Tensor) else self

    def multiply(self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, end: Epilogue) -> None:
        matmul(x, self.matrix, out, bias, end)

    def multiply_groups(
        self, x: torch.Tensor, groups: Groups, end: Epilogue, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        assert isinstance(self.matrix, torch.Tensor)
        return grouped_matmul(x, self.matrix, groups, end, bias)


@dataclass(frozen=True)
class Fp8Weight:
    """Widened as it is read."""

    matrix: Fp8

    def packed(self) -> Weight:
        return self

    def multiply(self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, end: Epilogue) -> None:
        fp8_matmul(x, self.matrix, out, bias, end)

    def multiply_groups(
        self, x: torch.Tensor, groups: Groups, end: Epilogue, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return grouped_matmul(x, self.matrix, groups, end, bias)


@dataclass(frozen=True)
class BlockFp8Weight:
    """Multiplied as it is, by activations that are rounded to FP8."""

    matrix: BlockFp8

    def packed(self) -> Weight:
        return self

    def multiply(self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, end: Epilogue) -> None:
        scaled_matmul(as_rounded(x), self.matrix, out, bias, end)

    def multiply_groups(
        self, x: torch.Tensor, groups: Groups, end: Epilogue, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return grouped_matmul(x, self.matrix, groups, end, bias)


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
    scales = (blocks.abs().amax((1, 3)) / LARGEST).clamp(min=2.0**-100).bfloat16().float()
    values = saturate(blocks / scales[:, None, :, None])
    return Scaled.from_blocks(values.view(padded.shape)[:rows, :inputs], scales)


Part = torch.Tensor | Scaled
Join = Callable[[list[torch.Tensor]], torch.Tensor]


def keeps_fp8(device: torch.device) -> bool:
    """A CPU would spend longer widening weights than multiplying by them, so it does that once."""
    return device.type == "cuda"


def rounds_activations(device: torch.device, dtype: torch.dtype) -> bool:
    """Float32 is for checking results, so it stays unrounded."""
    return gpu_of(device).runs_gluon and dtype.itemsize == 2


def interleave(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(parts, 1).flatten(0, 1)


class WeightLoader:
    """Reads a layer's projections into the matrices that kernels take: joined, and in FP8 if the model is.

    It quantizes a projection at a time, so the unquantized model never has to fit.
    """

    def __init__(self, weights: Weights, quantization: Quantization | None) -> None:
        self.weights, self._quantization = weights, quantization

    def norm_for(self, width: int) -> Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]:
        """The RMS norm to put before projections. It also rounds to FP8, if they will want that."""
        rounds = self._quantization and rounds_activations(self.weights.device, self.weights.dtype)
        return norm_and_round if rounds and width % BLOCK == 0 else rms_norm

    def read(self, outputs: dict[str, int], inputs: int, join: Join) -> Weight:
        """`outputs` has each module's name and width."""
        parts = [self._module(module, size, inputs) for module, size in outputs.items()]
        return self._finish(self._join(parts, join), next(iter(outputs)))

    def read_experts(
        self, prefix: str, count: int, hidden: int, wide: int, *, transposed: bool = False
    ) -> tuple[Weight, Weight]:
        """Gate and up, interleaved, and down: each with one expert's rows after another's.

        `transposed` is gpt-oss's form: a stack of [inputs, outputs], with gate and up interleaved already.
        """
        if transposed:
            gate_up = self._transposed_experts(f"{prefix}.gate_up_proj", count, 2 * wide, hidden)
            return gate_up, self._transposed_experts(f"{prefix}.down_proj", count, hidden, wide)
        stacked = self.weights.has(f"{prefix}.gate_up_proj")

        def gather(whole: str, kinds: list[str], rows: int, inputs: int) -> Weight:
            tensor = self._tensor(f"{prefix}.{whole}", count, len(kinds) * rows, inputs) if stacked else None

            def part(expert: int, index: int) -> Part:
                if tensor is None:
                    return self._module(f"{prefix}.{expert}.{kinds[index]}", rows, inputs)
                at = expert, slice(index * rows, (index + 1) * rows)
                if isinstance(tensor, Scaled):
                    return Scaled(tensor.codes[at], tensor.scales[at])
                return self._quantized(tensor[at], prefix, is_stored=True)

            experts = [
                self._join([part(expert, index) for index in range(len(kinds))], interleave)
                for expert in range(count)
            ]
            return self._finish(self._join(experts, torch.cat), prefix, count)

        gate_up = gather("gate_up_proj", ["gate_proj", "up_proj"], wide, hidden)
        return gate_up, gather("down_proj", ["down_proj"], hidden, wide)

    def _transposed_experts(self, name: str, count: int, rows: int, inputs: int) -> Weight:
        stack, is_stored = self.weights.get(name, count, inputs, rows), self.weights.has(name)
        experts = [self._quantized(matrix.T.contiguous(), name, is_stored) for matrix in stack]
        return self._finish(self._join(experts, torch.cat), name, count)

    def _module(self, module: str, rows: int, inputs: int) -> Part:
        name = f"{module}.weight"
        part = self._tensor(name, rows, inputs)
        return part if isinstance(part, Scaled) else self._quantized(part, module, self.weights.has(name))

    def _tensor(self, name: str, *shape: int) -> Part:
        weights, scales = self.weights, f"{name}_scale_inv"
        if not (self._quantization and self._quantization.published and weights.has(scales)):
            return weights.get(name, *shape)
        blocks = (-(-size // BLOCK) for size in shape[-2:])
        values, factors = weights.stored(name, *shape), weights.stored(scales, *shape[:-2], *blocks)
        if values.dtype != torch.float8_e4m3fn or not factors.is_floating_point():
            raise StartupError(
                f"{name} is {values.dtype} with scales of {factors.dtype}, and only E4M3 with "
                "floating-point scales is supported. Choose another checkpoint."
            )
        return Scaled.from_blocks(values, factors)

    def _quantized(self, weight: torch.Tensor, module: str, is_stored: bool) -> Part:
        """What an FP8 checkpoint left unquantized stays so. Random weights follow its config."""
        scheme = self._quantization
        if scheme is None or (scheme.published and is_stored) or not scheme.covers(module):
            return weight
        return quantize(weight)

    def _join(self, parts: list[Part], join: Join) -> Part:
        scaled = [part for part in parts if isinstance(part, Scaled)]
        if len(scaled) == len(parts):
            return Scaled(join([part.codes for part in scaled]), join([part.scales for part in scaled]))
        dtype = self.weights.dtype
        return join([dequantize(*part, dtype) if isinstance(part, Scaled) else part for part in parts])

    def _finish(self, part: Part, name: str, experts: int = 1) -> Weight:
        if not isinstance(part, Scaled):
            return DenseWeight(part)
        if not (part.scales.abs() <= MAX_SCALE).all():
            raise StartupError(
                f"The weights of {name} are too large or not finite. Download the model again."
            )
        device, dtype = self.weights.device, self.weights.dtype
        if rounds_activations(device, dtype) and (blocks := BlockFp8.of(*part, experts)):
            return BlockFp8Weight(blocks)
        return Fp8Weight(Fp8.of(*part, dtype)) if keeps_fp8(device) else DenseWeight(dequantize(*part, dtype))
