"""Weights of 4-bit integers on an x86 CPU, through PyTorch's product for them, which takes bfloat16."""

import math
from typing import NamedTuple

import torch

from tokenbus.kernels.gemm.epilogue import Epilogue, activate_ref
from tokenbus.kernels.gemm.four_bit import MIDDLE, RUN, FourBit, unpack_codes


def has_int4_product(dtype: torch.dtype) -> bool:
    """For other types and processors, PyTorch has only scalar code."""
    return dtype == torch.bfloat16 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class CpuInt4(NamedTuple):
    packed: torch.Tensor
    group: int
    factors: torch.Tensor
    """[groups, rows, 2]: a scale, and what to add to (code - MIDDLE) * scale."""
    order: torch.Tensor | None
    """With act-order, the input that each column multiplies."""

    @staticmethod
    def suits(matrix: FourBit) -> bool:
        has_integers = matrix.scales.is_floating_point()  # MXFP4's scales are exponents.
        return has_integers and len(matrix.words) % 16 == 0 and matrix.depth % RUN == 0

    @staticmethod
    def of(matrix: FourBit, order: torch.Tensor | None) -> "CpuInt4":
        group = math.gcd(matrix.group, matrix.depth)  # Every group must be whole.
        owners = torch.arange(0, matrix.depth, group) // matrix.group
        scales = matrix.scales[owners]
        shifts = scales * (0 if matrix.zeros is None else MIDDLE - matrix.zeros[owners])
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(unpack_codes(matrix.words).int(), 1)
        return CpuInt4(packed, group, torch.stack([scales, shifts], 2), order)

    def multiply(self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, end: Epilogue) -> None:
        x = x.contiguous() if self.order is None else x.index_select(1, self.order)
        product = torch.ops.aten._weight_int4pack_mm_for_cpu(x, self.packed, self.group, self.factors)
        if bias is not None:
            product += bias
        if end.gate:
            activate_ref(product, end, out)
        elif end is Epilogue.ADD:
            out += product
        else:
            out.copy_(product)
