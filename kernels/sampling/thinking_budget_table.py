"""The tables that the budget kernels and their references work on."""

import enum
from dataclasses import dataclass
from itertools import product
from typing import Self, get_args

import torch

from tokenbus.schemas.params import INT32_MAX, Phrase
from tokenbus.schemas.thinking import Forced, Rule, State

FORCED_LOGIT = 1e9
_NEVER = Forced(token=0, delay=INT32_MAX, is_wording=False)


class Field(enum.IntEnum):
    """The columns of the int32 table of scans, which has a row for each slot."""

    STATE = 0  # -1: this slot's thinking has no limit
    POSITION = 1  # of the next token to read
    SPENT = 2
    BUDGET = 3
    CLOSE_AT = 4


@dataclass(frozen=True)
class RuleTable:
    """Every state and transition of a `Rule`, as int32 tensors."""

    symbols: torch.Tensor
    """[token]: its symbol."""
    steps: torch.Tensor
    """[state, symbol]: the next state, and the tokens spent."""
    forced: torch.Tensor
    """[state]: the token to force, and its delay."""
    numbers: dict[State, int]

    @classmethod
    def build(cls, rule: Rule, device: torch.device) -> Self:
        symbols = [rule.symbol(token) for token in range(len(rule.pieces))]
        examples = [token for _, token in sorted({symbol: at for at, symbol in enumerate(symbols)}.items())]
        states = [State(tools, phrase) for tools, phrase in product((False, True), get_args(Phrase))]
        numbers, steps = {state: number for number, state in enumerate(states)}, []
        for state in states:  # The list grows as states are reached.
            row = [rule.step(state, token) for token in examples]
            for step in row:
                if numbers.setdefault(step.state, len(states)) == len(states):
                    states.append(step.state)
            steps.append([(numbers[step.state], step.cost) for step in row])
        forced = [(rule.forced(state) or _NEVER)[:2] for state in states]

        def upload(values: object) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        return cls(upload(symbols), upload(steps), upload(forced), numbers)
