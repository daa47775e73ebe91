"""The thinking budget on the device: the automaton of `schemas.thinking`, run from a `RuleTable`.

Each slot caches how far its tokens have been read, and the state there. `scan_history` fills the cache when
a sequence arrives. It runs every span of the history from every state at once, and then follows the true
state from span to span, so no arrangement of markers is slower than another. After that, `force_phrase`
reads only the tokens that are new, so a decode step costs the same at any length.
"""

import torch

from tokenbus.kernels.backend import tl, triton, with_reference
from tokenbus.kernels.layout import SampleRows
from tokenbus.kernels.sampling import thinking_budget_ref as ref
from tokenbus.kernels.sampling.thinking_budget_table import FORCED_LOGIT, Field, RuleTable

SCAN_SPAN = 256

_FIELDS = tl.constexpr(len(Field))
_STATE, _POSITION, _SPENT, _BUDGET, _CLOSE_AT = (tl.constexpr(field.value) for field in Field)
_FORCED_LOGIT = tl.constexpr(FORCED_LOGIT)


@triton.jit
def _read(
    state: tl.tensor,
    spent: tl.tensor,
    tokens: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    symbols: tl.tensor,
    steps: tl.tensor,
    SYMBOLS: tl.constexpr,
) -> tl.tensor:
    """Run the automaton on the tokens from `start` to `stop`, from one state or from a block of them."""
    while start < stop:
        step = steps + 2 * (state * SYMBOLS + tl.load(symbols + tl.load(tokens + start)))
        state, spent, start = tl.load(step), spent + tl.load(step + 1), start + 1
    return state, spent


@triton.jit
def _save(scan: tl.tensor, state: tl.tensor, position: tl.tensor, spent: tl.tensor) -> None:
    tl.debug_barrier()  # every thread has read the old values
    tl.store(scan + _STATE, state)
    tl.store(scan + _POSITION, position)
    tl.store(scan + _SPENT, spent)


@triton.jit
def _run_spans(
    outcomes: tl.tensor,
    scans: tl.tensor,
    histories: tl.tensor,
    tokens: tl.tensor,
    tokens_width: tl.tensor,
    symbols: tl.tensor,
    steps: tl.tensor,
    SPAN: tl.constexpr,
    STATES: tl.constexpr,
    SYMBOLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For each state that a span could start in, store the state that it ends in and what it spends."""
    history, span = tl.program_id(0), tl.program_id(1)
    slot, length = tl.load(histories + 2 * history).to(tl.int64), tl.load(histories + 2 * history + 1)
    start, lanes = tl.load(scans + slot * _FIELDS + _POSITION) + span * SPAN, tl.arange(0, BLOCK)
    state, spent = _read(
        tl.minimum(lanes, STATES - 1),
        tl.zeros([BLOCK], tl.int32),
        tokens + slot * tokens_width,
        start,
        tl.minimum(start + SPAN, length),
        symbols,
        steps,
        SYMBOLS,
    )
    outcome = outcomes + 2 * ((history * tl.num_programs(1) + span).to(tl.int64) * STATES + lanes)
    tl.store(outcome, state, lanes < STATES)
    tl.store(outcome + 1, spent, lanes < STATES)


@triton.jit(do_not_specialize=["spans"])
def _join_spans(
    outcomes: tl.tensor, scans: tl.tensor, histories: tl.tensor, spans: tl.tensor, STATES: tl.constexpr
) -> None:
    history = tl.program_id(0)
    scan = scans + tl.load(histories + 2 * history) * _FIELDS
    state, spent, span = tl.load(scan + _STATE), tl.load(scan + _SPENT), history * spans
    while span < (history + 1) * spans:
        outcome = outcomes + 2 * (span.to(tl.int64) * STATES + state)
        state, spent, span = tl.load(outcome), spent + tl.load(outcome + 1), span + 1
    _save(scan, state, tl.load(histories + 2 * history + 1), spent)


@triton.jit
def _force_phrase(
    logits: tl.tensor,
    vocab: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    drafts: tl.tensor,
    scans: tl.tensor,
    all_tokens: tl.tensor,
    tokens_width: tl.tensor,
    symbols: tl.tensor,
    steps: tl.tensor,
    forced: tl.tensor,
    SYMBOLS: tl.constexpr,
) -> None:
    """The program of a sequence's first row takes all of its rows, so the cache has one writer."""
    row = tl.program_id(0)
    slot, length = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    scan, tokens = scans + tl.maximum(slot, 0) * _FIELDS, all_tokens + slot * tokens_width
    state, position, spent = tl.load(scan + _STATE), tl.load(scan + _POSITION), tl.load(scan + _SPENT)
    budget, close_at = tl.load(scan + _BUDGET), tl.load(scan + _CLOSE_AT)
    more = (slot >= 0) & (state >= 0) & (tl.load(drafts + row) == 0)
    while more:
        more = tl.load(drafts + row + 1, row + 1 < tl.num_programs(0), 0) > 0
        state, spent = _read(state, spent, tokens, position, length, symbols, steps, SYMBOLS)
        position = tl.maximum(position, length)
        token, delay = tl.load(forced + 2 * state), tl.load(forced + 2 * state + 1)
        if row == tl.program_id(0):
            _save(scan, state, position, spent)
        overdue = tl.maximum(spent - budget, position - close_at)
        tl.store(logits + row.to(tl.int64) * vocab + token, _FORCED_LOGIT, overdue >= delay)
        row += 1
        length += 1


@triton.jit
def _draft_phrase(
    certain: tl.tensor,
    slots: tl.tensor,
    drafts: tl.tensor,
    scans: tl.tensor,
    all_tokens: tl.tensor,
    tokens_width: tl.tensor,
    lengths: tl.tensor,
    symbols: tl.tensor,
    steps: tl.tensor,
    forced: tl.tensor,
    SYMBOLS: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    slot, count = tl.load(slots + row).to(tl.int64), tl.zeros([], tl.int32)
    scan, tokens = scans + tl.maximum(slot, 0) * _FIELDS, all_tokens + slot * tokens_width
    state, position, spent = tl.load(scan + _STATE), tl.load(scan + _POSITION), tl.load(scan + _SPENT)
    budget, close_at = tl.load(scan + _BUDGET), tl.load(scan + _CLOSE_AT)
    if (slot >= 0) & (state >= 0) & (tl.load(drafts + row) == 0):
        length = tl.load(lengths + slot)
        state, spent = _read(state, spent, tokens, position, length, symbols, steps, SYMBOLS)
        overdue = tl.maximum(spent - budget, length - close_at)
        while (overdue >= tl.load(forced + 2 * state + 1)) & (count <= 2 * MOST):
            token = tl.load(forced + 2 * state)
            tl.store(tokens + length + count, token, count < MOST)
            step = steps + 2 * (state * SYMBOLS + tl.load(symbols + token))
            state, spent, count = tl.load(step), spent + tl.load(step + 1), count + 1
            overdue = tl.maximum(spent - budget, length + count - close_at)
    tl.store(certain + row, count)


@with_reference(ref.scan_history)
def scan_history(
    scans: torch.Tensor, histories: torch.Tensor, longest: int, tokens: torch.Tensor, rule: RuleTable
) -> None:
    """Advance some scans. A row of `histories` is a slot and a length, at most `longest` tokens ahead."""
    (states, symbols, _), spans = rule.steps.shape, max(triton.cdiv(longest, SCAN_SPAN), 1)
    outcomes = scans.new_empty(len(histories), spans, states, 2)
    sizes = (SCAN_SPAN, states, symbols, triton.next_power_of_2(states))
    _run_spans[(len(histories), spans)](
        outcomes, scans, histories, tokens, tokens.stride(0), rule.symbols, rule.steps, *sizes
    )
    _join_spans[(len(histories),)](outcomes, scans, histories, spans, states, num_warps=1)


@with_reference(ref.force_phrase)
def force_phrase(
    logits: torch.Tensor, rows: SampleRows, scans: torch.Tensor, tokens: torch.Tensor, rule: RuleTable
) -> None:
    """Bring the scans up to the committed tokens, and raise one logit in each row that is overdue.

    Drafts follow the committed tokens in `tokens`. A row is judged on those before it, but they never
    reach the cache.
    """
    tables = (rule.symbols, rule.steps, rule.forced, rule.steps.shape[1])
    _force_phrase[(len(logits),)](
        logits, logits.shape[1], *rows, scans, tokens, tokens.stride(0), *tables, num_warps=1
    )


@with_reference(ref.draft_phrase)
def draft_phrase(
    certain: torch.Tensor,
    rows: SampleRows,
    scans: torch.Tensor,
    tokens: torch.Tensor,
    lengths: torch.Tensor,
    rule: RuleTable,
    most: int,
) -> None:
    """Write up to `most` of the tokens that will be forced next, as each sequence's drafts.

    `certain` gets their number at the sequence's first row. It counts as far as two steps could draft.
    """
    tables = (rule.symbols, rule.steps, rule.forced, rule.steps.shape[1])
    _draft_phrase[(len(rows.slots),)](
        certain, rows.slots, rows.drafts, scans, tokens, tokens.stride(0), lengths, *tables, most, num_warps=1
    )
