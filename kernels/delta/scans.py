"""Works out, once a step, which chunks each sequence's recurrent layers walk. That walk is its scan.

A scan starts where the sequence's matrices stand, and moves them on to the last chunk that is full without
counting drafts. Only the device knows those positions, as only it knows which drafts were accepted. A decode
with more drafts than the rings hold is a forced phrase, whose tokens are certain and so count.
"""

from typing import NamedTuple

import torch

from tokenbus.kernels.backend import tl, triton, with_reference
from tokenbus.kernels.delta.state import CHUNK
from tokenbus.kernels.layout import Layout, Scans


class Scan(NamedTuple):
    """A row of `Scans.table`. All but the first two and the last are positions."""

    slot: int
    shift: int
    """A position plus this is its row in the step."""
    origin: int
    """Where the matrices stand before the step."""
    start: int
    settled: int
    """Where they stand after it."""
    end: int
    """0 for padding."""
    first_chunk: int


FIELDS = tl.constexpr(len(Scan._fields))


def most_chunks(rows: int, sequences: int, drafts: int) -> int:
    """A scan may begin most of a chunk and all its drafts before its rows, and end in a chunk's first row."""
    return (rows + sequences * (2 * (CHUNK - 1) + drafts)) // CHUNK


@triton.jit
def load_scan(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    at = table + index * FIELDS
    slot, shift, origin = tl.load(at), tl.load(at + 1), tl.load(at + 2)
    return slot, shift, origin, tl.load(at + 3), tl.load(at + 4), tl.load(at + 5), tl.load(at + 6)


@triton.jit(do_not_specialize=["count", "most"])
def _place_scans(
    slots: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tensor,
    sequences: tl.tensor,
    settled_at: tl.tensor,
    table: tl.tensor,
    chunks: tl.tensor,
    count: tl.tensor,
    most: tl.tensor,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    index = tl.arange(0, BLOCK)
    first_row = tl.load(sequences + 2 * index, index < count, 0)
    rows = tl.load(sequences + 2 * index + 1, index < count, 0)
    real, decodes = rows > 0, first_row < tl.load(sizes)
    slot, start = tl.load(slots + first_row, real, 0), tl.load(positions + first_row, real, 0)
    origin = tl.where(decodes, tl.load(settled_at + slot, real, 0), start // CHUNK * CHUNK)
    settled = (start + tl.where(decodes & (rows <= 1 + DRAFTS), 1, rows)) // CHUNK * CHUNK
    lengths = tl.cdiv(start + rows - origin, CHUNK)
    first_chunk = tl.cumsum(lengths) - lengths
    tl.debug_barrier()  # every thread has read what is now replaced
    tl.store(settled_at + slot, settled, real)
    fields = slot, first_row - start, origin, start, settled, start + rows, first_chunk
    for field in tl.static_range(FIELDS):
        tl.store(table + index * FIELDS + field, fields[field], index < count)
    for chunk in range(tl.max(lengths)):
        tl.store(chunks + first_chunk + chunk, index, chunk < lengths)
    for unused in range(tl.sum(lengths), most, BLOCK):
        tl.store(chunks + unused + index, -1, unused + index < most)


def _place_scans_ref(settled_at: torch.Tensor, scans: Scans, layout: Layout, drafts: int) -> None:
    slots, positions, decodes = layout.slots.tolist(), layout.positions.tolist(), int(layout.sizes[0])
    chunks: list[int] = []
    table = []
    for index, (first_row, rows) in enumerate(scans.sequences.tolist()):
        if rows:
            slot, start = slots[first_row], positions[first_row]
            origin = int(settled_at[slot]) if first_row < decodes else start // CHUNK * CHUNK
            certain = 1 if first_row < decodes and rows <= 1 + drafts else rows
            settled_at[slot] = settled = (start + certain) // CHUNK * CHUNK
            table.append(Scan(slot, first_row - start, origin, start, settled, start + rows, len(chunks)))
            chunks += [index] * len(range(origin, start + rows, CHUNK))
    scans.table.zero_()[: len(table)] = torch.tensor(table).view(-1, len(Scan._fields))
    scans.chunks.fill_(-1)[: len(chunks)] = torch.tensor(chunks)


@with_reference(_place_scans_ref)
def place_scans(settled_at: torch.Tensor, scans: Scans, layout: Layout, drafts: int) -> None:
    """Fill in the scans' table and chunks. `settled_at` has where each slot's matrices stand."""
    _place_scans[(1,)](
        layout.slots,
        layout.positions,
        layout.sizes,
        scans.sequences,
        settled_at,
        scans.table,
        scans.chunks,
        len(scans.table),
        len(scans.chunks),
        triton.next_power_of_2(len(settled_at)),
        CHUNK,
        drafts,
    )
