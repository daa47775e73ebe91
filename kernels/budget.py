"""The thinking budget on the device. `schemas.thinking` states the rule that these kernels follow.

Each slot caches how far its tokens have been scanned and what was found. `scan_history` fills the
cache when a sequence arrives: it summarizes all spans of the history at once and joins the summaries, so
no arrangement of markers is slower than another. After that, `force_phrase` reads only the tokens that are
new, so a decode step costs the same at any length.
"""

import torch

from tokenbus.kernels import budget_twin
from tokenbus.kernels.backend import tl, triton, with_twin
from tokenbus.kernels.budget_state import CHARACTER_WAIT, FORCED_LOGIT, Field, MarkerTable
from tokenbus.kernels.layout import SampleRows

SCAN_SPAN = 1024

_FIELDS = tl.constexpr(len(Field))
_SCAN_FROM, _PROMPT_LEN, _BUDGET, _CLOSE_AT, _SCANNED, _OPENED_AT, _SPENT, _IN_TOOL_CALL = (
    tl.constexpr(field.value) for field in Field
)
_CHARACTER_WAIT, _FORCED_LOGIT = tl.constexpr(CHARACTER_WAIT), tl.constexpr(FORCED_LOGIT)
_NOWHERE = tl.constexpr(2**31 - 1)
# The rows of a span's summary.
_FACTS = tl.constexpr(7)
_CLOSED, _OPENED, _PROMPT_CLOSED, _PROMPT_OPENED, _CALLED, _SPENT_ANYWAY, _SPENT_IF_OPEN = (
    tl.constexpr(row) for row in range(_FACTS.value)
)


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
    to: tl.tensor,
    tokens: tl.tensor,
    scan_from: tl.tensor,
    markers: tl.tensor,
    START: tl.constexpr,
    END: tl.constexpr,
    TOOL: tl.constexpr,
) -> tl.tensor:
    """Take in the token before position `to`."""
    start, end, tool = _markers_at(tokens, to, scan_from, markers, START, END, TOOL)
    is_open = opened_at >= 0
    spent += tl.where(is_open, tl.where(end, 1 - END, 1), 0)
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
def _later(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(one, other)


@triton.jit
def _latest_marker(at: tl.tensor, opens: tl.tensor, closes: tl.tensor) -> tl.tensor:
    """For each lane, whether any marker has come up to it, and whether the last of them opens."""
    latest = tl.associative_scan(tl.where(opens | closes, 2 * at + 2 + opens.to(tl.int32), 0), 0, _later)
    return latest > 0, latest % 2 == 1


@triton.jit
def _left_open(closes: tl.tensor, opens: tl.tensor) -> tl.tensor:
    """The last of the positions in `closes` or -1, and the first of `opens` after it or _NOWHERE."""
    closed_at = tl.max(closes)
    return closed_at, tl.min(tl.where(opens > closed_at, opens, _NOWHERE))


@triton.jit
def _summarize_spans(
    summaries: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    all_tokens: tl.tensor,
    tokens_width: tl.tensor,
    markers: tl.tensor,
    START: tl.constexpr,
    END: tl.constexpr,
    TOOL: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """Say what a span of positions does to the state, without knowing the state that it starts in."""
    slot, span = tl.load(slots + tl.program_id(0)).to(tl.int64), tl.program_id(1)
    state, tokens = states + slot * _FIELDS, all_tokens + slot * tokens_width
    scan_from, prompt_len = tl.load(state + _SCAN_FROM), tl.load(state + _PROMPT_LEN)
    length = tl.load(state + _SCANNED)
    summary = summaries + tl.program_id(0) * _FACTS * SPANS + span
    if span * SPAN <= length:
        lanes = span * SPAN + tl.arange(0, SPAN)
        at = tl.minimum(lanes, length)
        start, end, tool = _markers_at(tokens, at, scan_from, markers, START, END, TOOL)
        closes, opens, in_prompt = tl.where(end | tool, at, -1), tl.where(start, at, -1), at <= prompt_len
        closed_at, opened_at = _left_open(closes, opens)
        tl.store(summary + _CLOSED * SPANS, closed_at)
        tl.store(summary + _OPENED * SPANS, opened_at)
        closed_at, opened_at = _left_open(tl.where(in_prompt, closes, -1), tl.where(in_prompt, opens, -1))
        tl.store(summary + _PROMPT_CLOSED * SPANS, closed_at)
        tl.store(summary + _PROMPT_OPENED * SPANS, opened_at)

        # A token of output is thinking if the last marker before it opens, up to the first tool call.
        called_at = tl.min(tl.where(tool & ~in_prompt, at, _NOWHERE))
        cost = tl.where(in_prompt | (lanes > tl.minimum(length, called_at)), 0, tl.where(end, 1 - END, 1))
        start, end, tool = _markers_at(tokens, at - 1, scan_from, markers, START, END, TOOL)
        known, is_open = _latest_marker(at, start, end | tool)
        tl.store(summary + _CALLED * SPANS, called_at)
        tl.store(summary + _SPENT_ANYWAY * SPANS, tl.sum(tl.where(is_open, cost, 0)))
        tl.store(summary + _SPENT_IF_OPEN * SPANS, tl.sum(tl.where(known, 0, cost)))


@triton.jit
def _join_spans(
    summaries: tl.tensor, states: tl.tensor, slots: tl.tensor, SPAN: tl.constexpr, SPANS: tl.constexpr
) -> None:
    state, spans = states + tl.load(slots + tl.program_id(0)).to(tl.int64) * _FIELDS, tl.arange(0, SPANS)
    prompt_len, length = tl.load(state + _PROMPT_LEN), tl.load(state + _SCANNED)
    summary, used = summaries + tl.program_id(0) * _FACTS * SPANS + spans, spans * SPAN <= length
    called_at = tl.min(tl.load(summary + _CALLED * SPANS, used, _NOWHERE))
    _, opened_at = _left_open(
        tl.load(summary + _CLOSED * SPANS, used, -1), tl.load(summary + _OPENED * SPANS, used, -1)
    )

    # Of the prompt, only thinking that it leaves open counts.
    _, prompt_opened_at = _left_open(
        tl.load(summary + _PROMPT_CLOSED * SPANS, used, -1),
        tl.load(summary + _PROMPT_OPENED * SPANS, used, -1),
    )
    counts, follows = used & (spans * SPAN <= called_at), used & (spans > 0)
    _, starts_open = _latest_marker(
        spans,
        tl.load(summary + _OPENED * SPANS - 1, follows, _NOWHERE) != _NOWHERE,
        tl.load(summary + _CLOSED * SPANS - 1, follows, -1) >= 0,
    )
    spent = tl.load(summary + _SPENT_ANYWAY * SPANS, counts, 0)
    spent += tl.load(summary + _SPENT_IF_OPEN * SPANS, counts & starts_open, 0)
    total = tl.maximum(prompt_len - prompt_opened_at, 0) + tl.sum(spent)
    called = called_at != _NOWHERE
    _save(
        state, length, tl.where(called | (opened_at == _NOWHERE), -1, opened_at), total, called.to(tl.int32)
    )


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
            position += 1
            opened_at, spent, in_tool_call = _advance(
                opened_at, spent, in_tool_call, position, tokens, scan_from, markers, START, END, TOOL
            )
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
    spans = triton.cdiv(tokens.shape[1] + 1, SCAN_SPAN)
    summaries = states.new_empty(len(slots), _FACTS.value, triton.next_power_of_2(spans))
    tables, sizes = (summaries, states, slots), (SCAN_SPAN, summaries.shape[2])
    _summarize_spans[(len(slots), spans)](*tables, tokens, tokens.stride(0), markers.packed, *lengths, *sizes)
    _join_spans[(len(slots),)](*tables, *sizes, num_warps=1)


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
