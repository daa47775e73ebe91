"""The PyTorch twins of the kernels in `budget`."""

from collections.abc import Sequence

import torch

from tokenbus.kernels.budget_state import CHARACTER_WAIT, FORCED_LOGIT, Field, MarkerTable
from tokenbus.kernels.layout import SampleRows


def scan_history(
    states: torch.Tensor, slots: torch.Tensor, tokens: torch.Tensor, markers: MarkerTable
) -> None:
    for slot in slots.tolist():
        state = states[slot].tolist()
        prompt_len, length = state[Field.PROMPT_LEN], state[Field.SCANNED]
        found = _find_markers(tokens[slot], state[Field.SCAN_FROM], 0, prompt_len, markers)
        closed_at = max((at for at, kind in found if kind != "start"), default=-1)
        opened_at = min((at for at, _ in found if at > closed_at), default=-1)
        state[Field.SCANNED :] = prompt_len, opened_at, prompt_len - opened_at if opened_at >= 0 else 0, 0
        _advance(state, tokens[slot], length, markers)
        states[slot] = states.new_tensor(state)


def force_phrase(
    logits: torch.Tensor, rows: SampleRows, states: torch.Tensor, tokens: torch.Tensor, markers: MarkerTable
) -> None:
    for row, (slot, position, drafts) in enumerate(zip(*(column.tolist() for column in rows), strict=True)):
        state = states[slot].tolist()
        if slot < 0 or state[Field.SCAN_FROM] < 0:
            continue
        _advance(state, tokens[slot], position + 1, markers)
        if drafts == 0:
            states[slot] = states.new_tensor(state)
        if (token := _forced_token(state, tokens[slot], markers)) is not None:
            logits[row, token] = FORCED_LOGIT


def _find_markers(
    tokens: torch.Tensor, scan_from: int, after: int, to: int, markers: MarkerTable
) -> list[tuple[int, str]]:
    """In order, each position in (after, to] that a marker fills up to, and which marker it is."""

    def ends(marker: Sequence[int]) -> list[int]:
        first = max(scan_from, after + 1 - len(marker))
        if not marker or to - first < len(marker):
            return []
        matches = (tokens[first:to].unfold(0, len(marker), 1) == tokens.new_tensor(marker)).all(1)
        return [first + index + len(marker) for index in matches.nonzero()[:, 0].tolist()]

    weakest_first = {"start": markers.start, "end": markers.end, "tool": markers.tool}
    return sorted({at: kind for kind, marker in weakest_first.items() for at in ends(marker)}.items())


def _advance(state: list[int], tokens: torch.Tensor, to: int, markers: MarkerTable) -> None:
    position, opened_at, spent, in_tool_call = state[Field.SCANNED :]
    for at, kind in [*_find_markers(tokens, state[Field.SCAN_FROM], position, to, markers), (to, "")]:
        if opened_at >= 0:
            spent += at - position - (len(markers.end) if kind == "end" else 0)
        if kind in ("end", "tool"):
            opened_at, in_tool_call = -1, in_tool_call or int(kind == "tool")
        elif kind == "start" and opened_at < 0 and not in_tool_call:
            opened_at = at
        position = at
    state[Field.SCANNED :] = to, opened_at, spent, in_tool_call


def _forced_token(state: list[int], tokens: torch.Tensor, markers: MarkerTable) -> int | None:
    position, opened_at, spent, _ = state[Field.SCANNED :]
    overdue = max(spent - state[Field.BUDGET], position - state[Field.CLOSE_AT])
    if opened_at < 0 or overdue < 0:
        return None
    block, phrase = tokens[opened_at:position], list(markers.force)
    latest = block[-len(phrase) :].tolist()
    written = max((n for n in range(1, len(phrase)) if latest[-n:] == phrase[:n]), default=0)
    missing = 0
    for ending in markers.endings[block[-CHARACTER_WAIT:]].tolist():
        missing = ending if ending >= 0 else missing + ending + 1
    return None if written == 0 and missing > 0 and overdue < CHARACTER_WAIT else phrase[written]
