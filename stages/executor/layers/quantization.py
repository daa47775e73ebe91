"""The forms in which a device keeps a matrix, a class for each, and the loader that chooses among them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from tokenbus.kernels.backend import gpu_of
from tokenbus.kernels.gemm.cpu import Dense, pack
from tokenbus.kernels.gemm.cpu_int4 import CpuInt4, has_int4_product
from tokenbus.kernels.gemm.four_bit import FourBit
from tokenbus.kernels.gemm.fp8 import BLOCK, Fp8
from tokenbus.kernels.gemm.int4_matmul import int4_matmul
from tokenbus.kernels.gemm.matmul import Epilogue, matmul
from tokenbus.kernels.gemm.rounding import as_rounded, norm_and_round
from tokenbus.kernels.gemm.scaled_matmul import BlockFp8, scaled_matmul
from tokenbus.kernels.gemm.widening_matmul import widening_matmul
from tokenbus.kernels.moe.grouped_matmul import expert_by_expert, grouped_matmul
from tokenbus.kernels.moe.reorder import reorder_inputs
from tokenbus.kernels.moe.routing import Groups
from tokenbus.kernels.norm import rms_norm
from tokenbus.stages.executor.parallel.sharding import Shares
from tokenbus.stages.executor.quantized.config import Quantization
from tokenbus.stages.executor.quantized.formats import Float8, Format, Int4
from tokenbus.stages.executor.quantized.parts import Join, Nibbles, Part, Scaled, fuse, interleave, widen
from tokenbus.stages.executor.quantized.source import QuantizedWeights
from tokenbus.stages.executor.weights import ALL, Weights


class Weight(Protocol):
    """A matrix of [outputs, inputs], in some format."""

    def packed(self) -> "Weight":
        """In the form that `multiply` is fastest with."""

    def multiply(
        self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, end: Epilogue
    ) -> None: ...


class ExpertWeights(Protocol):
    """A matrix for each expert. A GPU keeps them as one, with one expert's rows after another's."""

    def multiply_groups(
        self, x: torch.Tensor, groups: Groups, end: Epilogue, bias: torch.Tensor | None = None
    ) -> torch.Tensor: ...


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
        widening_matmul(x, self.matrix, out, bias, end)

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
class FourBitWeight:
    """Widened as it is read."""

    matrix: FourBit
    order: torch.Tensor | None
    """With act-order, the input that each column multiplies. Experts have a row each."""

    def packed(self) -> Weight:
        return self

    def multiply(self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, end: Epilogue) -> None:
        int4_matmul(x if self.order is None else x.index_select(1, self.order), self.matrix, out, bias, end)

    def multiply_groups(
        self, x: torch.Tensor, groups: Groups, end: Epilogue, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = x if self.order is None else reorder_inputs(x, self.order, groups)
        return grouped_matmul(x, self.matrix, groups, end, bias)


@dataclass(frozen=True)
class CpuInt4Weight:
    matrix: CpuInt4

    def packed(self) -> Weight:
        return self

    def multiply(self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, end: Epilogue) -> None:
        self.matrix.multiply(x, out, bias, end)


@dataclass(frozen=True)
class SeparateExperts:
    """A CPU multiplies by one expert at a time, so each is packed as any other matrix is."""

    experts: list[Weight]
    outputs: int

    def multiply_groups(
        self, x: torch.Tensor, groups: Groups, end: Epilogue, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return expert_by_expert(x, lambda one: self.experts[one].multiply, self.outputs, groups, end, bias)


@dataclass(frozen=True)
class ShardedWeight:
    """One rank's rows of a matrix, in any format. The product is the whole matrix's, on every rank."""

    own: Weight
    shares: Shares

    def packed(self) -> Weight:
        return ShardedWeight(self.own.packed(), self.shares)

    def multiply(self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, end: Epilogue) -> None:
        """`bias` is that of the rank's own rows."""
        product = out.new_empty(len(out), self.shares.width)
        if end is Epilogue.ADD:
            [columns] = self.shares.own
            product.copy_(out[:, columns])
        self.own.multiply(x, product, bias, end)
        self.shares.gather(product, out)


def keeps_quantized(device: torch.device) -> bool:
    """A CPU would spend longer widening weights than multiplying by them, so it does that once.

    `CpuInt4Weight` is the exception.
    """
    return device.type == "cuda"


def rounds_activations(device: torch.device, dtype: torch.dtype) -> bool:
    """Float32 is for checking results, so it stays unrounded."""
    return gpu_of(device).runs_gluon and dtype.itemsize == 2


def bytes_a_weight(
    quantized: Format | None, stored: torch.dtype | None, dtype: torch.dtype, device: torch.device
) -> float:
    """What `device` keeps of a weight, in a model that is `stored` in one type and runs in `dtype`."""
    if quantized and keeps_quantized(device):
        return quantized.bits / 8
    if isinstance(quantized, Int4) and has_int4_product(dtype):
        return replace(quantized, symmetric=False).bits / 8
    has_16_bits = stored is not None and stored.itemsize == 2 and not isinstance(quantized, Float8)
    return 2 if has_16_bits and _packs_in_halves(dtype, device) else dtype.itemsize


@functools.cache
def _packs_in_halves(dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cpu" and not isinstance(pack(torch.ones(16, 16, dtype=dtype)), torch.Tensor)


class WeightLoader:
    """Reads a layer's projections into the matrices that kernels take: joined, and quantized if the model is.

    It rounds a projection at a time, so the unquantized model never has to fit.
    """

    def __init__(self, weights: Weights, quantization: Quantization | None) -> None:
        self.weights = QuantizedWeights(weights, quantization)
        has_blocks = quantization is not None and quantization.has_fp8_blocks
        self._rounds = has_blocks and rounds_activations(weights.device, weights.dtype)

    def norm_for(self, width: int) -> Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]:
        """The RMS norm to put before projections. It also rounds to FP8, if they will want that."""
        return norm_and_round if self._rounds and width % BLOCK == 0 else rms_norm

    def read(self, outputs: dict[str, int], inputs: int, join: Join, rows: Sequence[slice]) -> Weight:
        """`outputs` has each module's name and width, and `rows` those to read of each."""
        modules = zip(outputs.items(), rows, strict=True)
        parts = [self._module(module, size, inputs, own) for (module, size), own in modules]
        return self._finish(self._fuse(parts, join))

    def read_experts(
        self, prefix: str, count: int, hidden: int, wide: int, *, transposed: bool = False, own: slice = ALL
    ) -> tuple[ExpertWeights, ExpertWeights]:
        """Gate and up, interleaved, and down.

        `transposed` is gpt-oss's form: a stack of [inputs, outputs], with gate and up interleaved already.
        Only the experts in `own` are read.
        """
        if transposed:
            gate_up = self._transposed_experts(f"{prefix}.gate_up_proj", count, 2 * wide, hidden, own)
            return gate_up, self._transposed_experts(f"{prefix}.down_proj", count, hidden, wide, own)
        stacked = self.weights.has(f"{prefix}.gate_up_proj")
        experts = range(count)[own]

        def gather(name: str, kinds: list[str], rows: int, inputs: int) -> ExpertWeights:
            stack = self.weights.part(name, count, len(kinds) * rows, inputs, rows=own) if stacked else None

            def part(expert: int, index: int) -> Part:
                if stack is None:
                    return self._module(f"{prefix}.{expert}.{kinds[index]}", rows, inputs)
                at = expert - experts.start, slice(index * rows, (index + 1) * rows)
                if isinstance(stack, torch.Tensor):
                    return self.weights.rounded(stack[at], name)
                assert isinstance(stack, Scaled)
                return Scaled(stack.codes[at], stack.scales[at])

            halves = range(len(kinds))
            parts = (self._fuse([part(one, i) for i in halves], interleave) for one in experts)
            return self._finish_experts(parts, len(kinds) * rows)

        gate_up = gather(f"{prefix}.gate_up_proj", ["gate_proj", "up_proj"], wide, hidden)
        return gate_up, gather(f"{prefix}.down_proj", ["down_proj"], hidden, wide)

    def _transposed_experts(self, name: str, count: int, rows: int, inputs: int, own: slice) -> ExpertWeights:
        weights = self.weights
        if weights.is_quantized(name):  # MXFP4, which is not transposed
            stored = weights.part(name, count, rows, inputs, rows=own)
            assert isinstance(stored, Nibbles)
            return self._finish_experts(stored.split(rows), rows)
        stack = weights.get(name, count, inputs, rows, rows=own)
        return self._finish_experts((weights.rounded(one.T.contiguous(), name) for one in stack), rows)

    def _module(self, module: str, rows: int, inputs: int, own: slice = ALL) -> Part:
        name = f"{module}.weight"
        return self.weights.rounded(self.weights.part(name, rows, inputs, rows=own), name)

    def _fuse(self, parts: list[Part], join: Join) -> Part:
        return fuse(parts, join, self.weights.dtype)

    def _finish(self, part: Part) -> Weight:
        dtype = self.weights.dtype
        if kept := self._kept_quantized(part):
            return kept
        if isinstance(part, Nibbles) and has_int4_product(dtype):
            matrix = part.matrix(dtype)
            if CpuInt4.suits(matrix):
                return CpuInt4Weight(CpuInt4.of(matrix, part.order))
        return DenseWeight(widen(part, dtype))

    def _finish_experts(self, experts: Iterable[Part], outputs: int) -> ExpertWeights:
        if not keeps_quantized(self.weights.device):
            return SeparateExperts([self._finish(part).packed() for part in experts], outputs)
        parts, dtype = list(experts), self.weights.dtype
        stack = fuse(parts, torch.cat, dtype, experts=True)
        return self._kept_quantized(stack, len(parts)) or DenseWeight(widen(stack, dtype))

    def _kept_quantized(
        self, part: Part, experts: int = 1
    ) -> BlockFp8Weight | Fp8Weight | FourBitWeight | None:
        device, dtype = self.weights.device, self.weights.dtype
        if isinstance(part, Scaled) and self._rounds and (blocks := BlockFp8.of(*part, experts)):
            return BlockFp8Weight(blocks)
        if isinstance(part, Scaled) and keeps_quantized(device):
            return Fp8Weight(Fp8.of(*part, dtype))
        # A kernel copies scales from a multiple of 16 bytes.
        if isinstance(part, Nibbles) and keeps_quantized(device) and len(part.words) % (8 * experts) == 0:
            return FourBitWeight(part.matrix(dtype), part.order)
        return None
