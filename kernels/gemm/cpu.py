"""Weights in the form that this CPU multiplies fastest, and the product with them.

Decoding waits for the weights' bytes, so they stay at 16 bits where that loses nothing. A plain float32
product would also leave all cores but one idle on AMD processors, when it has few rows. Our own kernel
comes first, then oneDNN's or FBGEMM's.
"""

import enum
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

import numpy as np
import torch
from torch.nn import functional

from tokenbus.kernels.cpu.library import Library, address, library_for, library_of

_HALF_STEP = 2.0**-25
"""The most that float16 changes a bfloat16 value in its range. It holds those above 2**-17 exactly."""


class Halves(NamedTuple):
    """Float32 weights that FBGEMM keeps in float16, and widens as it multiplies."""

    packed: torch.ScriptObject
    shape: torch.Size


class Finish(enum.IntEnum):
    """What the kernel in C does with a product: its `enum finish`."""

    STORE = 0
    STORE_FLOAT32 = 1
    ADD = 2


class _Arena:
    """Memory in huge pages, through which a product reads faster. NumPy asks for them for large arrays."""

    _WORDS = 2**25

    def __init__(self) -> None:
        self._free, self._lock = np.empty(0, np.int32), threading.Lock()
        self.source: Callable[[int], torch.Tensor] | None = None

    def copy(self, words: torch.Tensor) -> torch.Tensor:
        if self.source:
            return self.source(words.nbytes).view(words.dtype).view(words.shape).copy_(words)
        count = words.numel()
        with self._lock:
            if len(self._free) < count:
                fresh = np.empty(max(count + 16, self._WORDS), np.int32)
                self._free = fresh[-fresh.ctypes.data % 64 // 4 :]  # from the start of a cache line
            taken, self._free = self._free[:count], self._free[count:]
        return torch.from_numpy(taken).view(words.shape).copy_(words)


_ARENA = _Arena()


@contextmanager
def packing_into(source: Callable[[int], torch.Tensor] | None) -> Iterator[None]:
    """Meanwhile, `Panels` take their bytes from `source`, on any thread."""
    _ARENA.source = source
    try:
        yield
    finally:
        _ARENA.source = None


class Panels(NamedTuple):
    """Weights in bfloat16, laid out for our kernel in C."""

    packed: torch.Tensor
    shape: torch.Size
    dtype: torch.dtype
    """Of the activations."""
    library: Library

    @staticmethod
    def of(weight: torch.Tensor, library: Library) -> "Panels":
        pairs, panel = weight.bfloat16().contiguous().view(torch.int32), library.panel_columns
        if spare := -len(pairs) % panel:
            pairs = functional.pad(pairs, (0, 0, 0, spare))
        packed = _ARENA.copy(pairs.view(-1, panel, pairs.shape[1]).mT)
        return Panels(packed, weight.shape, weight.dtype, library)

    def multiply(self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None, finish: Finish) -> None:
        x, (rows, depth), columns = x.contiguous(), x.shape, self.shape[0]
        # C would read or write out of bounds.
        assert x.dtype == self.dtype and depth == self.shape[1] and out.is_contiguous()
        assert out.shape == (rows, columns)
        tensors = x.data_ptr(), self.packed.data_ptr(), address(bias), out.data_ptr()
        self.library.matmul(*tensors, rows, columns, depth, finish, torch.get_num_threads())


Dense = torch.Tensor | Halves | Panels


def cpu_has_bfloat16() -> bool:
    """oneDNN also says yes for every processor with AVX-512, and emulates what is missing there."""
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return _onednn_takes_bfloat16() and not emulated


def _onednn_takes_bfloat16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())  # type: ignore[no-untyped-call]


def pack(weight: torch.Tensor) -> Dense:
    """A GPU's weight is left as it is."""
    if not weight.is_cpu:
        return weight
    if (library := library_for(weight.dtype)) and _suits_panels(weight):
        return Panels.of(weight, library)
    if weight.dtype == torch.bfloat16 and _onednn_takes_bfloat16():
        reordered: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        return reordered  # oneDNN would otherwise do this in every call
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    if weight.dtype == torch.float32 and has_fbgemm and _fits_float16(weight):
        return Halves(torch.ops.quantized.linear_prepack_fp16(weight, None), weight.shape)
    return weight


def _suits_panels(weight: torch.Tensor) -> bool:
    if weight.shape[1] % 2:
        return False
    if weight.dtype == torch.bfloat16:  # Only oneDNN has code for the matrix instructions of AMX and Arm.
        has_matrix_unit = torch.cpu._is_amx_tile_supported() or not torch.cpu._is_avx2_supported()
        return not (has_matrix_unit and cpu_has_bfloat16())
    used_bits = np.bitwise_or.reduce(weight.view(torch.int32).numpy(), axis=None)
    return not used_bits & 0xFFFF  # which bfloat16 lacks


def _fits_float16(weight: torch.Tensor) -> bool:
    return all((rows.half() - rows).abs_().max() <= _HALF_STEP for rows in torch.split(weight, 256))


def linear(x: torch.Tensor, weight: Dense, bias: torch.Tensor | None) -> torch.Tensor:
    if isinstance(weight, Panels):
        weight.multiply(x, product := x.new_empty(len(x), weight.shape[0]), bias, Finish.STORE)
        return product
    if isinstance(weight, Halves):
        # Asking the packed weight for `__torch_function__` throws in C++, which slows a step by a tenth.
        with torch._C.DisableTorchFunction():
            product = cast(torch.Tensor, torch.ops.quantized.linear_dynamic_fp16.op(x, weight.packed))
        return product if bias is None else product.add_(bias)
    if weight.is_mkldnn:
        return cast(torch.Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))
    return functional.linear(x, weight, bias)


def swiglu(product: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """out = silu(gate) * up, which alternate in the columns of `product`."""
    pairs = product.view(*out.shape, 2)
    if library := library_of(pairs, out):
        library.swiglu(pairs.data_ptr(), out.data_ptr(), *out.shape, torch.get_num_threads())
        return out
    gate, up = pairs.unbind(2)  # silu of every other column would not be vectorised
    return torch.mul(functional.silu(gate.contiguous(), inplace=True), up, out=out)
