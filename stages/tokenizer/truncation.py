"""Cuts an encoded text or pair to a length, and keeps the special tokens that the model adds around it.

It gives what the tokenizers library gives. That library also builds every combination of the parts that
it drops, which takes seconds for one long pair and a small limit.
"""

from collections import Counter
from typing import Literal

from tokenizers import Encoding


def kept_positions(encoding: Encoding, limit: int, side: Literal["left", "right"]) -> list[int]:
    """`limit` must be more than the number of added tokens."""
    owners: list[int | None] = encoding.sequence_ids  # None for an added token
    counts = Counter(owners)
    room = limit - counts[None]
    shorter, longer = sorted((0, 1), key=counts.__getitem__)
    left: dict[int | None, int] = {None: counts[None], shorter: min(counts[shorter], room // 2)}
    left[longer] = room - left[shorter]
    kept = []
    for position in range(len(owners))[:: 1 if side == "right" else -1]:
        if left[owners[position]]:
            left[owners[position]] -= 1
            kept.append(position)
    return sorted(kept)
