"""The end of every matmul: bias, activation or residual, and a store to any rows of the output."""

from tokenbus.kernels.backend import tl, triton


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
    SWIGLU: tl.constexpr,
) -> None:
    """Apply an `Epilogue` to a tile, and write those of its rows that are `real`."""
    if bias is not None:
        biased = first_column + tl.arange(0, sums.shape[1])
        sums += tl.load(bias + biased, biased < columns).to(tl.float32)[None, :]
    if SWIGLU:
        gate, up = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        sums, first_column, columns = gate * tl.sigmoid(gate) * up, first_column // 2, columns // 2
    column = first_column + tl.arange(0, sums.shape[1])[None, :]
    target, wanted = out + row.to(tl.int64)[:, None] * columns + column, real[:, None] & (column < columns)
    if ADD:
        sums += tl.load(target, wanted).to(tl.float32)
    tl.store(target, sums, wanted)
