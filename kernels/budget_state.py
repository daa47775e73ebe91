"""The tables that the budget kernels and their twins work on."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

FORCED_LOGIT = 1e9
CHARACTER_WAIT = 3


class Field(enum.IntEnum):
    """The columns of the int32 state table, which has a row for each slot."""

    SCAN_FROM = 0  # -1: this slot's thinking has no limit
    PROMPT_LEN = 1
    BUDGET = 2
    CLOSE_AT = 3
    SCANNED = 4  # the length of the tokens that the fields below describe
    OPENED_AT = 5  # -1: no block is open
    SPENT = 6
    IN_TOOL_CALL = 7


@dataclass(frozen=True)
class MarkerTable:
    start: Sequence[int]
    end: Sequence[int]
    tool: Sequence[int]
    force: Sequence[int]
    packed: torch.Tensor
    """The four above, one after another."""
    endings: torch.Tensor
    """For each token, how many bytes its last character lacks; or -1 - n if it is just n continuations."""

    @classmethod
    def build(
        cls,
        start: Sequence[int],
        end: Sequence[int],
        tool: Sequence[int],
        force: Sequence[int],
        pieces: Sequence[bytes],
        device: torch.device,
    ) -> Self:
        packed = torch.tensor([*start, *end, *tool, *force], dtype=torch.int32, device=device)
        endings = torch.tensor([_ending(piece) for piece in pieces], dtype=torch.int32, device=device)
        return cls(start, end, tool, force, packed, endings)


def _ending(piece: bytes) -> int:
    head = piece.rstrip(_CONTINUATIONS)
    following = len(piece) - len(head)
    if not head:
        return -1 - following
    return max(sum(head[-1] >= lead for lead in (0xC0, 0xE0, 0xF0)) - following, 0)


_CONTINUATIONS = bytes(range(0x80, 0xC0))
