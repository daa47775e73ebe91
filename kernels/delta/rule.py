"""All that a gated delta layer does between its projections, as four kernels."""

import torch

from tokenbus.kernels.backend import gpu_of, triton, with_reference
from tokenbus.kernels.delta import rule_ref
from tokenbus.kernels.delta.chunks import solve, walk
from tokenbus.kernels.delta.rows import convolve, gate_and_keep
from tokenbus.kernels.delta.state import CHUNK, DeltaWeights, StateCache
from tokenbus.kernels.layout import Layout

_COLUMNS = 64
"""Of a head's matrix, that one program of the walk holds. Each warp has 16."""
_LONG_STEP = 1024
"""A chained kernel's programs crowd onto the first multiprocessors to fall free, which slows long walks."""


@with_reference(rule_ref.gated_delta_rule)
def gated_delta_rule(
    projected: torch.Tensor, strengths: torch.Tensor, weights: DeltaWeights, cache: StateCache, layout: Layout
) -> torch.Tensor:
    """`projected` has each row's Q, K, V and Z, and `strengths` its b and a. Padding is left unwritten.

    The sizes of heads are powers of two, from 16 up.
    """
    scans, record, rows = layout.scans, cache.record, len(projected)
    assert scans is not None
    heads, chunks = record.key_heads * record.group, len(scans.chunks)
    out = projected.new_empty(rows, heads * record.value_size)
    mixed = projected.new_empty(rows, record.key_heads, record.width)
    gates = projected.new_empty(rows, heads, 2, dtype=torch.float32)
    squares = projected.new_empty(chunks, heads, 2, CHUNK, CHUNK)
    decays = gates.new_empty(chunks, heads, 2, CHUNK)

    state = (scans.table, cache.blocks, cache.table, cache.first)
    state_sizes = (cache.table.stride(0), cache.blocks.stride(0), record)
    chained = gpu_of(projected.device).chained
    lines, lanes = triton.next_power_of_2(2 + record.group), max(record.key_size, record.value_size)
    by_row = (scans.of_rows, *state, *state_sizes, lines, lanes)
    row_grid, row_warps = (rows * record.key_heads,), min(max(lines * lanes // 512, 1), 8)
    columns = min(_COLUMNS, record.value_size)

    convolve[row_grid](
        projected, strengths, *weights[:3], mixed, gates, *by_row, num_warps=row_warps, **chained
    )
    precision = "ieee" if projected.itemsize == 4 else "tf32"
    solve[(chunks * heads,)](
        mixed, gates, squares, decays, scans.chunks, *state, *state_sizes, precision, num_warps=1, **chained
    )
    walk[(record.value_size // columns, heads, len(scans.table))](
        out,
        mixed,
        squares,
        decays,
        *state,
        *state_sizes,
        columns,
        num_warps=columns // 16,
        **(chained if rows < _LONG_STEP else {"CHAINED": False}),
    )
    gate_and_keep[row_grid](
        out, projected, mixed, gates, weights.norm, weights.eps, *by_row, num_warps=row_warps, **chained
    )
    return out
