"""The two kernels of a gated delta layer that treat each row alone: before the recurrence, and after it.

A program takes one row of one key head, as a tile with a line for Q, for K, and for each value head. Only the
second kernel writes the state's rings, so no kernel reads a row that another program is replacing.
"""

from tokenbus.kernels.backend import follow_previous, tl, triton
from tokenbus.kernels.delta.scans import load_scan
from tokenbus.kernels.delta.state import find_record, part_of


@triton.jit
def _channels(head: tl.tensor, R: tl.constexpr, LINES: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Each element's line, its column in the projection and among the head's own, and if it exists."""
    line, lane = tl.arange(0, LINES)[:, None], tl.arange(0, LANES)[None, :]
    values = 2 * R.key_heads * R.key_size + (head * R.group + line - 2) * R.value_size
    column = tl.where(line < 2, (line * R.key_heads + head) * R.key_size, values) + lane
    own = tl.where(line < 2, line * R.key_size, 2 * R.key_size + (line - 2) * R.value_size) + lane
    return (
        line,
        column,
        own,
        ((line < 2) & (lane < R.key_size)) | ((line >= 2) & (line < 2 + R.group) & (lane < R.value_size)),
    )


@triton.jit(do_not_specialize=["first"])
def convolve(
    projected: tl.tensor,
    strengths: tl.tensor,
    taps: tl.tensor,
    rate: tl.tensor,
    bias: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    row_scans: tl.tensor,
    scans: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    R: tl.constexpr,
    LINES: tl.constexpr,
    LANES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The causal convolution and its SiLU, the L2 norms of Q and K, and each value head's two gates."""
    head, row = tl.program_id(0) % R.key_heads, (tl.program_id(0) // R.key_heads).to(tl.int64)
    scan = tl.load(row_scans + row)
    if scan < 0:
        follow_previous(CHAINED)
        return
    slot, shift, _, start, _, _, _ = load_scan(scans, scan)
    position = tl.full([1, 1], row - shift, tl.int32)
    raw = part_of(find_record(blocks, table, slot, first + head, TABLE_WIDTH, BLOCK_BYTES, R), R.raw, mixed)
    line, column, own, exists = _channels(head, R, LINES, LANES)
    CHANNELS: tl.constexpr = R.key_heads * R.width
    STRIDE: tl.constexpr = CHANNELS + R.key_heads * R.group * R.value_size
    follow_previous(CHAINED)

    TAPS: tl.constexpr = R.taps
    total = tl.zeros([LINES, LANES], tl.float32)
    for back in tl.static_range(TAPS):
        at = position - back
        source = tl.where(
            at >= start, projected + (row - back) * STRIDE + column, raw + at % R.raw_ring * R.width + own
        )
        tap = tl.load(taps + (R.taps - 1 - back) * CHANNELS + column, exists, 0.0)
        total = tl.fma(tl.load(source, exists & (at >= 0), 0.0).to(tl.float32), tap.to(tl.float32), total)

    value_head, has_gates = head * R.group + line - 2, (line >= 2) & (line < 2 + R.group)
    HEADS: tl.constexpr = R.key_heads * R.group
    b = tl.load(strengths + row * 2 * HEADS + value_head, has_gates, 0.0).to(tl.float32)
    a = tl.load(strengths + (row * 2 + 1) * HEADS + value_head, has_gates, 0.0).to(tl.float32)
    a += tl.load(bias + value_head, has_gates, 0.0)
    # 1 + exp(a) would round a slow head's decay away.
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-2, small * (1 - small / 2), tl.log(1 + small))
    decay = tl.load(rate + value_head, has_gates, 0.0) * softplus

    total *= tl.sigmoid(total)
    unit = tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + 1e-6)
    total *= tl.where(line == 0, unit * R.key_size**-0.5, tl.where(line == 1, unit, 1.0))
    tl.store(mixed + (row * R.key_heads + head) * R.width + own, total, exists)
    tl.store(gates + (row * HEADS + value_head) * 2, decay, has_gates)
    tl.store(gates + (row * HEADS + value_head) * 2 + 1, tl.sigmoid(b), has_gates)


@triton.jit(do_not_specialize=["first"])
def gate_and_keep(
    out: tl.tensor,
    projected: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    row_scans: tl.tensor,
    scans: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    R: tl.constexpr,
    LINES: tl.constexpr,
    LANES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Normalize each head of `out` and gate it by Z. Put the row in the rings, if a later step needs it."""
    head, row = tl.program_id(0) % R.key_heads, (tl.program_id(0) // R.key_heads).to(tl.int64)
    scan = tl.load(row_scans + row)
    if scan < 0:
        follow_previous(CHAINED)
        return
    slot, shift, _, _, settled, end, _ = load_scan(scans, scan)
    position = tl.full([1, 1], row - shift, tl.int32)
    record = find_record(blocks, table, slot, first + head, TABLE_WIDTH, BLOCK_BYTES, R)
    line, column, own, exists = _channels(head, R, LINES, LANES)
    CHANNELS: tl.constexpr = R.key_heads * R.width
    VALUES: tl.constexpr = R.key_heads * R.group * R.value_size
    is_value, lane = exists & (line >= 2), tl.arange(0, LANES)[None, :]
    value = column - 2 * R.key_heads * R.key_size

    # All of this is older than the previous kernel.
    source = projected + row * (CHANNELS + VALUES)
    z = tl.load(source + CHANNELS + value, is_value, 0.0).to(tl.float32)
    scale = tl.load(norm + lane, lane < R.value_size, 0.0).to(tl.float32) * z * tl.sigmoid(z)
    keeps_raw, keeps_mixed = (
        exists & (position >= end - R.raw_ring),
        exists & (line > 0) & (position >= settled),
    )
    raw = tl.load(source + column, keeps_raw)
    heads = tl.load(mixed + (row * R.key_heads + head) * R.width + own, keeps_mixed)
    gate = tl.arange(0, 2 * LINES)[None, :]
    keeps_gate = (gate < 2 * R.group) & (position >= settled)
    both = tl.load(gates + (row * R.key_heads + head) * 2 * R.group + gate, keeps_gate)
    follow_previous(CHAINED)

    read = tl.load(out + row * VALUES + value, is_value, 0.0).to(tl.float32)
    unit = tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) / R.value_size + eps)
    tl.store(out + row * VALUES + value, read * unit * scale, is_value)
    tl.store(part_of(record, R.raw, mixed) + position % R.raw_ring * R.width + own, raw, keeps_raw)
    kept = part_of(record, R.mixed, mixed) + position % R.ring * (R.width - R.key_size)
    tl.store(kept + own - R.key_size, heads, keeps_mixed)
    tl.store(part_of(record, R.gates, gates) + position % R.ring * 2 * R.group + gate, both, keeps_gate)
