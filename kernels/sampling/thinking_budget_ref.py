"""The PyTorch references of the kernels in `budget`."""

import torch

from tokenbus.kernels.layout import SampleRows
from tokenbus.kernels.sampling.thinking_budget_table import FORCED_LOGIT, Field, RuleTable


def scan_history(
    scans: torch.Tensor, histories: torch.Tensor, longest: int, tokens: torch.Tensor, rule: RuleTable
) -> None:
    for slot, length in histories.tolist():
        scans[slot] = scans.new_tensor(_advance(scans[slot].tolist(), tokens[slot], length, rule))


def force_phrase(
    logits: torch.Tensor, rows: SampleRows, scans: torch.Tensor, tokens: torch.Tensor, rule: RuleTable
) -> None:
    for row, (slot, position, drafts) in enumerate(zip(*(column.tolist() for column in rows), strict=True)):
        if slot < 0 or scans[slot, Field.STATE] < 0:
            continue
        scan = _advance(scans[slot].tolist(), tokens[slot], position + 1, rule)
        if drafts == 0:
            scans[slot] = scans.new_tensor(scan)
        state, length, spent, budget, close_at = scan
        token, delay = rule.forced[state].tolist()
        if max(spent - budget, length - close_at) >= delay:
            logits[row, token] = FORCED_LOGIT


def draft_phrase(
    certain: torch.Tensor,
    rows: SampleRows,
    scans: torch.Tensor,
    tokens: torch.Tensor,
    lengths: torch.Tensor,
    rule: RuleTable,
    most: int,
) -> None:
    for row, (slot, drafts) in enumerate(zip(rows.slots.tolist(), rows.drafts.tolist(), strict=True)):
        phrase: list[int] = []
        if slot >= 0 and scans[slot, Field.STATE] >= 0 and drafts == 0:
            length = int(lengths[slot])
            state, _, spent, budget, close_at = _advance(scans[slot].tolist(), tokens[slot], length, rule)
            while len(phrase) <= 2 * most:
                token, delay = rule.forced[state].tolist()
                if max(spent - budget, length + len(phrase) - close_at) < delay:
                    break
                state, cost = rule.steps[state, rule.symbols[token]].tolist()
                phrase, spent = [*phrase, token], spent + cost
            tokens[slot, length : length + min(len(phrase), most)] = tokens.new_tensor(phrase[:most])
        certain[row] = len(phrase)


def _advance(scan: list[int], tokens: torch.Tensor, to: int, rule: RuleTable) -> list[int]:
    state, position, spent, *limits = scan
    steps = rule.steps.cpu().numpy()
    for symbol in rule.symbols[tokens[position:to]].tolist():
        state, cost = steps[state, symbol].tolist()
        spent += cost
    return [state, max(position, to), spent, *limits]
