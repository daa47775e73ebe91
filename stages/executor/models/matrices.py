"""Reads a layer's projections into the matrices that kernels take: joined, and in FP8 if the model is.

Quantizing happens a projection at a time, so the unquantized model never has to fit.
"""

from collections.abc import Callable

import torch

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.fp8 import BLOCK, MAX_SCALE, Fp8, Matrix, dequantize
from tokenbus.stages.executor.models.quantization import Quantization, Scaled, quantize
from tokenbus.stages.executor.models.weights import Weights

Part = torch.Tensor | Scaled
Join = Callable[[list[torch.Tensor]], torch.Tensor]


def keeps_fp8(device: torch.device) -> bool:
    """A CPU would spend longer widening weights than multiplying by them, so it does that once."""
    return device.type == "cuda"


def interleave(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(parts, 1).flatten(0, 1)


class Matrices:
    def __init__(self, weights: Weights, quantization: Quantization | None) -> None:
        self._weights, self._quantization = weights, quantization

    def read(self, outputs: dict[str, int], inputs: int, join: Join) -> Matrix:
        """`outputs` has each module's name and width."""
        parts = [self._module(module, size, inputs) for module, size in outputs.items()]
        return self._finish(self._join(parts, join), next(iter(outputs)))

    def read_experts(self, prefix: str, count: int, hidden: int, wide: int) -> tuple[Matrix, Matrix]:
        """Gate and up, interleaved, and down: each with one expert's rows after another's."""
        stacked = self._weights.has(f"{prefix}.gate_up_proj")

        def gather(whole: str, kinds: list[str], rows: int, inputs: int) -> Matrix:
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
            return self._finish(self._join(experts, torch.cat), prefix)

        gate_up = gather("gate_up_proj", ["gate_proj", "up_proj"], wide, hidden)
        return gate_up, gather("down_proj", ["down_proj"], hidden, wide)

    def _module(self, module: str, rows: int, inputs: int) -> Part:
        name = f"{module}.weight"
        part = self._tensor(name, rows, inputs)
        return part if isinstance(part, Scaled) else self._quantized(part, module, self._weights.has(name))

    def _tensor(self, name: str, *shape: int) -> Part:
        weights, scales = self._weights, f"{name}_scale_inv"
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
        dtype = self._weights.dtype
        return join([dequantize(*part, dtype) if isinstance(part, Scaled) else part for part in parts])

    def _finish(self, part: Part, name: str) -> Matrix:
        if not isinstance(part, Scaled):
            return part
        if not (part.scales.abs() <= MAX_SCALE).all():
            raise StartupError(
                f"The weights of {name} are too large or not finite. Download the model again."
            )
        convert = Fp8.of if keeps_fp8(self._weights.device) else dequantize
        return convert(*part, self._weights.dtype)
