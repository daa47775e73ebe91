"""The gated delta rule itself, a chunk at a time. Decode and prefill run the same two kernels.

With S a head's matrix before a chunk, G the running sum of log decay in it, and D(i, j) = exp(Gi - Gj):

    A = beta * (K @ K.T) * D, below the diagonal
    U = inverse(I + A) @ (beta * (V - exp(G) * K @ S))
    O = exp(G) * Q @ S + ((Q @ K.T) * D) @ U, on and below the diagonal
    S = exp(G[-1]) * S + K.T @ (exp(G[-1] - G) * U)

A row meets later rows only as products with exact zeros, so it has the same bits while those are absent.
"""

from tokenbus.kernels.backend import follow_previous, tl, triton
from tokenbus.kernels.delta import state
from tokenbus.kernels.delta.scans import load_scan
from tokenbus.kernels.delta.state import find_record, part_of

CHUNK = tl.constexpr(state.CHUNK)


@triton.jit
def _chunk_rows(
    mixed: tl.tensor,
    record: tl.tensor,
    key_head: tl.tensor,
    position: tl.tensor,
    shift: tl.tensor,
    start: tl.tensor,
    R: tl.constexpr,
) -> tl.tensor:
    """Pointers to each position's Q, and to its K and V: in this step's rows, or else in the ring."""
    queries = mixed + ((position + shift).to(tl.int64) * R.key_heads + key_head) * R.width
    kept = part_of(record, R.mixed, mixed) + position % R.ring * (R.width - R.key_size)
    return queries[:, None], tl.where(position >= start, queries + R.key_size, kept)[:, None]


@triton.jit(do_not_specialize=["first"])
def solve(
    mixed: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    chunks: tl.tensor,
    scans: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    R: tl.constexpr,
    PRECISION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """All that does not depend on S, for one chunk and value head.

    `squares` gets the inverse times beta, and (Q @ K.T) * D. `decays` gets exp(G) and exp(G[-1] - G).
    """
    HEADS: tl.constexpr = R.key_heads * R.group
    head, chunk = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    scan = tl.load(chunks + chunk)
    if scan < 0:
        follow_previous(CHAINED)
        return
    slot, shift, origin, start, _, end, first_chunk = load_scan(scans, scan)
    record = find_record(blocks, table, slot, first + head // R.group, TABLE_WIDTH, BLOCK_BYTES, R)
    index, lane = tl.arange(0, CHUNK), tl.arange(0, R.key_size)[None, :]
    position = origin + (chunk - first_chunk) * CHUNK + index
    present, is_new = position < end, position >= start
    queries, keys = _chunk_rows(mixed, record, head // R.group, position, shift, start, R)
    kept = part_of(record, R.gates, gates) + (position % R.ring * R.group + head % R.group) * 2
    gate = tl.where(is_new, gates + ((position + shift).to(tl.int64) * HEADS + head) * 2, kept)
    follow_previous(CHAINED)

    query = tl.load(queries + lane, (present & is_new)[:, None], 0.0)
    key = tl.load(keys + lane, present[:, None], 0.0)
    log_decay, beta = tl.load(gate, present, 0.0), tl.load(gate + 1, present, 0.0)
    i, j = index[:, None], index[None, :]
    # Gi - Gj is summed on its own: as a difference, it would lose its digits to a steep decay before j.
    between = tl.cumsum(tl.where(i > j, log_decay[:, None], 0.0), 0)
    decay = tl.where(i >= j, tl.exp(between), 0.0)
    a = tl.where(i > j, tl.dot(key, key.T, input_precision="ieee") * decay * beta[:, None], 0.0)
    scores = tl.dot(query, key.T, input_precision="ieee") * decay

    # The inverses of diagonal blocks are joined in pairs, from blocks of 1 to blocks of 8.
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -a, 0.0))
    for level in tl.static_range(1, 4):
        corner = tl.where((i >> level) ^ (j >> level) == 1, a, 0.0)
        joined = tl.dot(inverse, corner, input_precision=PRECISION)
        inverse -= tl.dot(joined, inverse, input_precision=PRECISION)

    at = tl.program_id(0).to(tl.int64) * 2 * CHUNK
    tl.store(squares + (at + i) * CHUNK + j, inverse * beta[None, :])
    tl.store(squares + (at + CHUNK + i) * CHUNK + j, scores)
    tl.store(decays + at + index, tl.exp(tl.cumsum(log_decay, 0)))
    tl.store(decays + at + CHUNK + index, tl.sum(tl.where(i == CHUNK - 1, decay, 0.0), 0))


@triton.jit
def _advance(
    matrix: tl.tensor,
    out: tl.tensor,
    mixed: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    record: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    chunk: tl.tensor,
    chunk_start: tl.tensor,
    shift: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    R: tl.constexpr,
) -> tl.tensor:
    """Write a chunk's outputs, and return the matrix after it.

    Everything is transposed, which makes each result the next product's left operand, in registers.
    """
    HEADS: tl.constexpr = R.key_heads * R.group
    index, lane = tl.arange(0, CHUNK), tl.arange(0, R.key_size)[None, :]
    position = chunk_start + index
    present, wanted = (position < end)[:, None], ((position >= start) & (position < end))[:, None]
    queries, keys = _chunk_rows(mixed, record, head // R.group, position, shift, start, R)
    query, key = tl.load(queries + lane, wanted, 0.0), tl.load(keys + lane, present, 0.0)
    value = tl.load(keys + R.key_size + head % R.group * R.value_size + column[None, :], present, 0.0)
    at = (chunk.to(tl.int64) * HEADS + head) * 2 * CHUNK
    square = squares + (at + index[:, None]) * CHUNK + index[None, :]
    inverse, scores = tl.load(square), tl.load(square + CHUNK * CHUNK)
    since, until = tl.load(decays + at + index)[None, :], tl.load(decays + at + CHUNK + index)[None, :]
    whole = tl.load(decays + at + CHUNK - 1)

    narrow = matrix.to(key.dtype)
    recalled = tl.dot(narrow, key.T, input_precision="ieee")
    read = tl.dot(narrow, query.T, input_precision="ieee")
    error = tl.fma(recalled, -since, value.T.to(tl.float32))
    update = tl.dot(error.to(key.dtype), inverse.T, input_precision="ieee")
    read = tl.dot(update.to(key.dtype), scores.T, read * since, "ieee")
    target = out + ((position + shift).to(tl.int64)[:, None] * HEADS + head) * R.value_size
    tl.store(target + column[None, :], read.to(key.dtype).T, wanted)
    return tl.dot((update * until).to(key.dtype), key, matrix * whole, "ieee")


@triton.jit(do_not_specialize=["first"])
def walk(
    out: tl.tensor,
    mixed: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    scans: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    R: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes some value columns of one head's matrix through one scan."""
    head, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    slot, shift, origin, start, settled, end, chunk = load_scan(scans, tl.program_id(2))
    if end == 0:
        follow_previous(CHAINED)
        return
    record = find_record(blocks, table, slot, first + head // R.group, TABLE_WIDTH, BLOCK_BYTES, R)
    first_column = head % R.group * R.value_size + tl.program_id(0) * COLUMNS
    SIZE: tl.constexpr = R.key_size
    line, lane = tl.arange(0, SIZE // 8)[:, None], tl.arange(0, COLUMNS * 8)[None, :]
    stored = part_of(record, 0, decays) + first_column * SIZE + (lane // 128 * (SIZE // 8) + line) * 128
    stored += lane % 128
    # Each 16 columns are stored in the order in which a warp's threads hold them, so this moves no data.
    matrix = tl.load(stored, tl.full([1, 1], origin, tl.int32) > 0, 0.0)
    matrix = matrix.reshape(SIZE // 16, 2, COLUMNS // 16, 8, 4, 2, 2).permute(2, 1, 3, 0, 5, 4, 6)
    matrix = matrix.reshape(COLUMNS, SIZE)
    follow_previous(CHAINED)

    if origin < settled:
        for at in tl.range(origin, settled, CHUNK, num_stages=3):
            matrix = _advance(
                matrix, out, mixed, squares, decays, record, head, column,
                chunk + (at - origin) // CHUNK, at, shift, start, end, R,
            )  # fmt: skip
        threaded = matrix.reshape(COLUMNS // 16, 2, 8, SIZE // 16, 2, 4, 2).permute(3, 1, 0, 2, 5, 4, 6)
        tl.store(stored, threaded.reshape(SIZE // 8, COLUMNS * 8))
    # Only drafts reach beyond the open chunk. Without them, the compiler drops that chunk's new matrix.
    OPEN: tl.constexpr = (R.ring + CHUNK - 1) // CHUNK
    for index in tl.static_range(OPEN):
        if settled + index * CHUNK < end:
            matrix = _advance(
                matrix, out, mixed, squares, decays, record, head, column,
                chunk + (settled - origin) // CHUNK + index, settled + index * CHUNK, shift, start, end, R,
            )  # fmt: skip
