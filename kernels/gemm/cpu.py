"""Weights in the form that this CPU multiplies fastest, and the product with them.

Decoding waits for the weights' bytes, so they stay at 16 bits where that loses nothing. A plain float32
product would also leave all cores but one idle on AMD processors, when it has few rows.
"""

from typing import NamedTuple, cast

import torch
from torch.nn import functional

_HALF_STEP = 2.0**-25
"""The most that float16 changes a bfloat16 value in its range. It holds those above 2**-17 exactly."""


class Halves(NamedTuple):
    """Float32 weights that FBGEMM keeps in float16, and widens as it multiplies."""

    packed: torch.ScriptObject
    shape: torch.Size


Dense = torch.Tensor | Halves


def cpu_has_bfloat16() -> bool:
    """oneDNN also says yes for every processor with AVX-512, and emulates what is missing there."""
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return _onednn_takes_bfloat16() and not emulated


def _onednn_takes_bfloat16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())  # type: ignore[no-untyped-call]


def pack(weight: torch.Tensor) -> Dense:
    """A GPU's weight is left as it is."""
    if weight.is_cpu and weight.dtype == torch.bfloat16 and _onednn_takes_bfloat16():
        reordered: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        return reordered  # oneDNN would otherwise do this in every call
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    if weight.is_cpu and weight.dtype == torch.float32 and has_fbgemm and _fits_float16(weight):
        return Halves(torch.ops.quantized.linear_prepack_fp16(weight, None), weight.shape)
    return weight


def _fits_float16(weight: torch.Tensor) -> bool:
    return all((rows.half() - rows).abs_().max() <= _HALF_STEP for rows in torch.split(weight, 256))


def linear(x: torch.Tensor, weight: Dense, bias: torch.Tensor | None) -> torch.Tensor:
    if isinstance(weight, Halves):
        # Asking the packed weight for `__torch_function__` throws in C++, which slows a step by a tenth.
        with torch._C.DisableTorchFunction():
            product = cast(torch.Tensor, torch.ops.quantized.linear_dynamic_fp16.op(x, weight.packed))
        return product if bias is None else product.add_(bias)
    if weight.is_mkldnn:
        return cast(torch.Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))
    return functional.linear(x, weight, bias)
