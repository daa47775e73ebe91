"""The thinking budget on the device. `schemas.thinking` states the rule that these kernels follow.

Each slot caches how far its tokens have been scanned and what was found. `scan_history` fills the
cache when a sequence arrives. After that, `force_phrase` reads only the tokens that are new, so a
decode step costs the same at any length.
"""

import torch

from tokenbus.kernels import budget_twin
from tokenbus.kernels.backend import tl, triton, with_twin
from tokenbus.kernels.budget_state import CHARACTER_WAIT, FORCED_LOGIT, Field, MarkerTable
from tokenbus.kernels.layout import SampleRows

SCAN_BLOCK = 1024

_FIELDS = tl.constexpr(len(Field))
_SCAN_FROM, _PROMPT_LEN, _BUDGET, _CLOSE_AT, _SCANNED, _OPENED_AT, _SPENT, _IN_TOOL_CALL = (
    tl.constexpr(field.value) for field in Field
)
_CHARACTER_WAIT, _FORCED_LOGIT = tl.constexpr(CHARACTER_WAIT), tl.constexpr(FORCED_LOGIT)
_NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit
def _ends_at(
    tokens: tl.tensor, at: tl.tensor, scan_from: tl.tensor, marker: tl.tensor, LENGTH: tl.constexpr
) -> tl.tensor:
    """Whether the marker fills the positions just before `at`, which may be one position or a block."""
    fits = (at - LENGTH >= scan_from) & (LENGTH > 0)
    found = fits
    for index in tl.static_range(LENGTH):
        found &= tl.load(tokens + at - LENGTH + index, fits, -1) == tl.load(marker + index)
    return found


@triton.jit
def _markers_at(
    tokens: tl.tensor,
    at: tl.tensor,
    scan_from: tl.tensor,
    markers: tl.tensor,
    START: tl.constexpr,
    END: tl.constexpr,
    TOOL: tl.constexpr,
) -> tl.tensor:
    """Which marker ends at `at`, if any: at most one of start, natural end and tool opener."""
    start = _ends_at(tokens, at, scan_from, markers, START)
    end = _ends_at(tokens, at, scan_from, markers + START, END)
    tool = _ends_at(tokens, at, scan_from, markers + START + END, TOOL)
    return start & ~end & ~tool, end & ~tool, tool


@triton.jit
def _advance(
    opened_at: tl.tensor,
    spent: tl.tensor,
    in_tool_call: tl.tensor,
    position: tl.tensor,
    to: tl.tensor,
    tokens: tl.tensor,
    scan_from: tl.tensor,
    markers: tl.tensor,
    START: tl.constexpr,
    END: tl.constexpr,
    TOOL: tl.constexpr,
) -> tl.tensor:
    """Move from `position` to `to`, given that no marker that matters ends strictly between them."""
    start, end, tool = _markers_at(tokens, to, scan_from, markers, START, END, TOOL)
    is_open = opened_at >= 0
    spent += tl.where(is_open, to - position - tl.where(end, END, 0), 0)
    opened_at = tl.where(end | tool, -1, tl.where(start & ~is_open & (in_tool_call == 0), to, opened_at))
    return opened_at, spent, in_tool_call | tool.to(tl.int32)


@triton.jit
def _save(
    state: tl.tensor, scanned: tl.tensor, opened_at: tl.tensor, spent: tl.tensor, in_tool_call: tl.tensor
) -> None:
    tl.debug_barrier()  # every thread has read the old values
    tl.store(state + _SCANNED, scanned)
    tl.store(state + _OPENED_AT, opened_at)
    tl.store(state + _SPENT, spent)
    tl.store(state + _IN_TOOL_CALL, in_tool_call)


@triton.jit
def _flag_blocks(
    flags: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    all_tokens: tl.tensor,
    tokens_width: tl.tensor,
    markers: tl.tensor,
    START: tl.constexpr,
    END: tl.constexpr,
    TOOL: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Note the blocks of positions at which any marker ends. They are few, and the scan visits no other."""
    slot, block = tl.load(slots + tl.program_id(0)).to(tl.int64), tl.program_id(1)
    state, tokens = states + slot * _FIELDS, all_tokens + slot * tokens_width
    scan_from, length = tl.load(state + _SCAN_FROM), tl.load(state + _SCANNED)
    if block * BLOCK <= length:
        at = tl.minimum(block * BLOCK + tl.arange(0, BLOCK), length)
        start, end, tool = _markers_at(tokens, at, scan_from, markers, START, END, TOOL)
        tl.store(flags + tl.program_id(0) * BLOCKS + block, tl.max((start | end | tool).to(tl.int32)))


@triton.jit
def _scan_history(
    flags: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    all_tokens: tl.tensor,
    tokens_width: tl.tensor,
    markers: tl.tensor,
    START: tl.constexpr,
    END: tl.constexpr,
    TOOL: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    slot, blocks = tl.load(slots + tl.program_id(0)).to(tl.int64), tl.arange(0, BLOCKS)
    state, tokens = states + slot * _FIELDS, all_tokens + slot * tokens_width
    scan_from, prompt_len = tl.load(state + _SCAN_FROM), tl.load(state + _PROMPT_LEN)
    length = tl.load(state + _SCANNED)
    flagged = tl.load(flags + tl.program_id(0) * BLOCKS + blocks, blocks * BLOCK <= length, 0) != 0

    # Only thinking that the prompt leaves open counts, so go back no further than its last closing marker.
    opened_at = tl.full([], _NOWHERE, tl.int32)
    block = tl.max(tl.where(flagged & (blocks * BLOCK <= prompt_len), blocks, -1))
    while block >= 0:
        at = tl.minimum(block * BLOCK + tl.arange(0, BLOCK), prompt_len)
        start, end, tool = _markers_at(tokens, at, scan_from, markers, START, END, TOOL)
        closed_at = tl.max(tl.where(end | tool, at, -1))
        opened_at = tl.minimum(opened_at, tl.min(tl.where(start & (at > closed_at), at, _NOWHERE)))
        block = tl.where(closed_at >= 0, -1, tl.max(tl.where(flagged & (blocks < block), blocks, -1)))
    spent = tl.maximum(prompt_len - opened_at, 0)
    opened_at = tl.where(opened_at == _NOWHERE, -1, opened_at)

    # All thinking in the output counts. Jump from one marker that changes the state to the next.
    in_tool_call, position = tl.zeros([], tl.int32), prompt_len
    while (position < length) & (in_tool_call == 0):
        first = BLOCK * tl.min(
            tl.where(flagged & (blocks >= (position + 1) // BLOCK), blocks, length // BLOCK)
        )
        ahead = tl.minimum(tl.maximum(first + tl.arange(0, BLOCK), position + 1), length)
        opens, closes, calls = _markers_at(tokens, ahead, scan_from, markers, START, END, TOOL)
        matters = calls | tl.where(opened_at >= 0, closes, opens)
        to = tl.min(tl.where(matters, ahead, tl.minimum(first + BLOCK - 1, length)))
        opened_at, spent, in_tool_call = _advance(
            opened_at, spent, in_tool_call, position, to, tokens, scan_from, markers, START, END, TOOL
        )
        position = to
    _save(state, length, opened_at, spent, in_tool_call)


@triton.jit
def _forced_token(
    tokens: tl.tensor,
    position: tl.tensor,
    inside: tl.tensor,
    overdue: tl.tensor,
    phrase: tl.tensor,
    endings: tl.tensor,
    FORCE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The phrase's next token, or -1 while a character is incomplete. The block has `inside` tokens."""
    written = tl.arange(0, BLOCK)
    possible = (written < FORCE) & (written <= inside)
    matches = possible
    for index in range(FORCE - 1):
        token = tl.load(tokens + position - written + index, possible & (index < written), -1)
        matches &= (index >= written) | (token == tl.load(phrase + index))
    longest = tl.max(tl.where(matches, written, 0))

    missing = tl.zeros([], tl.int32)
    for back in tl.static_range(_CHARACTER_WAIT, 0, -1):
        ending = tl.load(endings + tl.load(tokens + position - back, back <= inside, 0), back <= inside, 0)
        missing = tl.where(ending >= 0, ending, missing + ending + 1)
    waits = (longest == 0) & (missing > 0) & (overdue < _CHARACTER_WAIT)
    return tl.where(waits, -1, tl.load(phrase + longest))


@triton.jit
def _force_phrase(
    logits: tl.tensor,
    vocab: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    drafts: tl.tensor,
    states: tl.tensor,
    all_tokens: tl.tensor,
    tokens_width: tl.tensor,
    markers: tl.tensor,
    endings: tl.tensor,
    START: tl.constexpr,
    END: tl.constexpr,
    TOOL: tl.constexpr,
    FORCE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The program of a sequence's first row takes all of its rows, so the cache has one writer."""
    row = tl.program_id(0)
    slot, wanted = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    state, tokens = states + tl.maximum(slot, 0) * _FIELDS, all_tokens + slot * tokens_width
    scan_from, position = tl.load(state + _SCAN_FROM), tl.load(state + _SCANNED)
    budget, close_at = tl.load(state + _BUDGET), tl.load(state + _CLOSE_AT)
    opened_at, spent = tl.load(state + _OPENED_AT), tl.load(state + _SPENT)
    in_tool_call = tl.load(state + _IN_TOOL_CALL)
    more = (slot >= 0) & (scan_from >= 0) & (tl.load(drafts + row) == 0)
    while more:
        while position < wanted:
            opened_at, spent, in_tool_call = _advance(
                opened_at, spent, in_tool_call, position, position + 1, tokens, scan_from, markers,
                START, END, TOOL,
            )  # fmt: skip
            position += 1
        if row == tl.program_id(0):
            _save(state, position, opened_at, spent, in_tool_call)
        overdue = tl.maximum(spent.to(tl.int64) - budget, position - close_at)
        if (opened_at >= 0) & (overdue >= 0):
            phrase = markers + START + END + TOOL
            token = _forced_token(
                tokens, position, position - opened_at, overdue, phrase, endings, FORCE, BLOCK
            )
            tl.store(logits + row.to(tl.int64) * vocab + token, _FORCED_LOGIT, token >= 0)
        row += 1
        wanted += 1
        more = tl.load(drafts + row, row < tl.num_programs(0), 0) > 0


@with_twin(budget_twin.scan_history)
def scan_history(
    states: torch.Tensor, slots: torch.Tensor, tokens: torch.Tensor, markers: MarkerTable
) -> None:
    """Fill the cache of each of `slots` from its tokens, up to the length that `Field.SCANNED` names."""
    lengths = (len(markers.start), len(markers.end), len(markers.tool))
    blocks = triton.cdiv(tokens.shape[1] + 1, SCAN_BLOCK)
    flags = states.new_empty(len(slots), triton.next_power_of_2(blocks))
    tables = (flags, states, slots, tokens, tokens.stride(0), markers.packed)
    _flag_blocks[(len(slots), blocks)](*tables, *lengths, SCAN_BLOCK, flags.shape[1])
    _scan_history[(len(slots),)](*tables, *lengths, SCAN_BLOCK, flags.shape[1])


@with_twin(budget_twin.force_phrase)
def force_phrase(
    logits: torch.Tensor, rows: SampleRows, states: torch.Tensor, tokens: torch.Tensor, markers: MarkerTable
) -> None:
    """Bring the cache up to the committed tokens, and raise one logit in each row that is overdue.

    Drafts follow the committed tokens in `tokens`. A row is judged on those before it, but they never
    reach the cache.
    """
    lengths = (len(markers.start), len(markers.end), len(markers.tool), len(markers.force))
    _force_phrase[(len(logits),)](
        logits,
        logits.shape[1],
        *rows,
        states,
        tokens,
        tokens.stride(0),
        markers.packed,
        markers.endings,
        *lengths,
        triton.next_power_of_2(len(markers.force)),
        num_warps=1,
    )
