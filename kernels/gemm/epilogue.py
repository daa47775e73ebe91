"""The end of every matmul: bias, activation or residual, and a store to any rows of the output."""

import enum
import math

import torch
from torch.nn import functional

from tokenbus.kernels.backend import gl, gluon, tl, triton
from tokenbus.kernels.gemm.cpu import swiglu
from tokenbus.kernels.pipeline import indices, row_layout

CLAMP_LIMIT, CLAMP_GAIN = 7.0, 1.702
"""gpt-oss's `swiglu_limit` and `swiglu_alpha`."""
_LIMIT, _GAIN = tl.constexpr(CLAMP_LIMIT), tl.constexpr(CLAMP_GAIN)
# GELU's tanh form is x * sigmoid(x * (linear + cubic * x * x)).
_LINEAR, _CUBIC = (tl.constexpr(math.sqrt(8 / math.pi) * factor) for factor in (1, 0.044715))


class Epilogue(enum.Enum):
    STORE = enum.auto()
    ADD = enum.auto()
    """Add to what `out` holds."""
    SWIGLU = enum.auto()
    """The weight's rows alternate gate and up, and `out` gets silu(gate) * up."""
    GEGLU = enum.auto()
    """Likewise, with GELU's tanh form."""
    CLAMPED_SWIGLU = enum.auto()
    """Likewise, as gpt-oss has it: gate and up are clamped, the sigmoid is steeper, and up is raised by 1."""

    @property
    def gate(self) -> str | None:
        """The GATE of a kernel. None if there is no activation, so that `out` is as wide as the product."""
        return None if self in (Epilogue.STORE, Epilogue.ADD) else self.name

    def columns(self, product_columns: int) -> int:
        """The width of `out`."""
        return product_columns // 2 if self.gate else product_columns


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """The multiply-add is explicit, so that every kernel gets the same bits."""
    if GATE == "GEGLU":
        logit = gate * tl.fma(gate * gate, _CUBIC, _LINEAR)
    elif GATE == "CLAMPED_SWIGLU":
        gate, up = tl.minimum(gate, _LIMIT), tl.maximum(tl.minimum(up, _LIMIT), -_LIMIT) + 1
        logit = gate * _GAIN
    else:
        logit = gate
    return gate * (1 / (1 + tl.exp(-logit))) * up


def activate_ref(product: torch.Tensor, epilogue: Epilogue, out: torch.Tensor | None = None) -> torch.Tensor:
    """Gate and up alternate in the columns of `product`."""
    if epilogue is Epilogue.SWIGLU:
        return swiglu(product, product.new_empty(len(product), product.shape[1] // 2) if out is None else out)
    gate, up = product.view(len(product), -1, 2).unbind(2)
    if epilogue is Epilogue.CLAMPED_SWIGLU:
        gate, up = gate.clamp(max=CLAMP_LIMIT), up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT).add_(1)
        return torch.mul(gate.mul_((gate * CLAMP_GAIN).sigmoid_()), up, out=out)
    # An activation of every other column would not be vectorised.
    return torch.mul(functional.gelu(gate.contiguous(), approximate="tanh"), up, out=out)


@triton.jit
def store_tile(
    sums: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    first_column: tl.tensor,
    columns: tl.tensor,
    ADD: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """Apply an `Epilogue` to a tile, and write those of its rows that are `real`."""
    if bias is not None:
        biased = first_column + tl.arange(0, sums.shape[1])
        sums += tl.load(bias + biased, biased < columns).to(tl.float32)[None, :]
    if GATE is not None:
        gate, up = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        sums, first_column, columns = activate(gate, up, GATE), first_column // 2, columns // 2
    column = first_column + tl.arange(0, sums.shape[1])[None, :]
    target, wanted = out + row.to(tl.int64)[:, None] * columns + column, real[:, None] & (column < columns)
    if ADD:
        sums += tl.load(target, wanted).to(tl.float32)
    tl.store(target, sums, wanted)


@gluon.jit
def _store(
    sums: gl.tensor,
    out: gl.tensor,
    first_row: gl.tensor,
    first_column: gl.tensor,
    rows: gl.tensor,
    COLUMNS: gl.constexpr,
    ADD: gl.constexpr,
) -> None:
    layout: gl.constexpr = row_layout(sums.shape[1])
    row, column = indices(sums.shape[0], sums.shape[1], layout)
    corner = out + first_row.to(gl.int64) * COLUMNS + gl.multiple_of(first_column, sums.shape[1])
    target, real = corner + (row * COLUMNS + column), row < rows - first_row
    if ADD:
        sums += gl.convert_layout(gl.load(target, real), sums.type.layout).to(gl.float32)
    gl.store(target, gl.convert_layout(sums.to(out.dtype.element_ty), layout), real)


@gluon.jit
def finish_tile(
    sums: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    first_row: gl.tensor,
    first_column: gl.tensor,
    rows: gl.tensor,
    COLUMNS: gl.constexpr,
    ADD: gl.constexpr,
    GATE: gl.constexpr,
) -> None:
    """`store_tile` in Gluon, with the same bits, for a tile of whole columns."""
    N: gl.constexpr = sums.shape[1]
    if bias is not None:
        lane = gl.arange(0, N, gl.SliceLayout(0, sums.type.layout))
        sums += gl.load(bias + first_column + lane).to(gl.float32)[None, :]
    if GATE is not None:
        gate, up = gl.split(gl.reshape(sums, [sums.shape[0], N // 2, 2]))
        _store(activate(gate, up, GATE), out, first_row, first_column // 2, rows, COLUMNS // 2, ADD)
    else:
        _store(sums, out, first_row, first_column, rows, COLUMNS, ADD)
