"""How a model is split among ranks, so that its results keep the bits that one device gives.

No sum is ever split. A rank multiplies by some of a matrix's rows, attends with some of the heads, or runs
some of the experts, and then the ranks exchange finished values. So each has the whole residual stream.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch.nn import functional

from tokenbus.kernels.gemm.fp8 import BLOCK
from tokenbus.stages.executor.parallel.ranks import Ranks
from tokenbus.stages.executor.quantized.config import Quantization
from tokenbus.stages.executor.quantized.formats import Float8

_LEAST_ROWS = 16
"""4-bit formats pack eight rows in a word, and their product on a CPU takes sixteen at a time."""


class Shares:
    """Which columns each rank computes, of some results that lie side by side."""

    def __init__(self, ranks: Ranks, edges: Sequence[Sequence[int]]) -> None:
        """`edges` cut each result into parts. With fewer parts than ranks, neighbours compute the same."""
        self._ranks, parts = ranks, len(edges[0]) - 1
        part = ranks.rank * parts // ranks.size
        self.own = [slice(cuts[part], cuts[part + 1]) for cuts in edges]
        """This rank's columns of each result."""
        self.width = sum(span.stop - span.start for span in self.own)
        self._pieces: list[tuple[int, slice]] = []
        """In the order of the whole: a rank, and columns of what it computes."""
        widths = [0] * parts
        for cuts in edges:
            for part, (start, end) in enumerate(pairwise(cuts)):
                self._pieces.append(
                    (part * ranks.size // parts, slice(widths[part], widths[part] + end - start))
                )
                widths[part] += end - start
        self._padding = max(widths) - self.width

    def gather(self, own: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        gathered = self._ranks.all_gather(functional.pad(own, (0, self._padding)) if self._padding else own)
        return torch.cat([gathered[rank][:, columns] for rank, columns in self._pieces], 1, out=out)


@dataclass(frozen=True)
class Sharding:
    ranks: Ranks
    quantization: Quantization | None

    @property
    def _unit(self) -> int:
        """A share is a multiple of this many rows, so that it has the form and the kernel of the whole."""
        formats = self.quantization.formats if self.quantization else []
        return BLOCK if any(isinstance(one, Float8) for one in formats) else _LEAST_ROWS

    def apply(self, owner: object) -> None:
        """Split all the parts of a layer or a model. None may be loaded yet."""
        for part in {id(part): part for part in vars(owner).values()}.values():
            if hasattr(part, "shard"):
                part.shard(self)
            elif hasattr(part, "load"):
                self.apply(part)

    def of_columns(self, widths: Sequence[int]) -> Shares | None:
        """None if a width is too small or too odd. Every rank then computes the whole."""
        size = self.ranks.size
        for unit in (BLOCK, self._unit):  # The fastest kernels need whole blocks.
            if all(width % unit == 0 and width >= unit * size for width in widths):
                edges = [
                    [width // unit * rank // size * unit for rank in range(size + 1)] for width in widths
                ]
                return Shares(self.ranks, edges)
        return None

    def head_groups(self, kv_heads: int, head_size: int) -> int:
        """Into how many equal parts attention is split. A KV head stays with all of its query heads."""
        most = math.gcd(kv_heads, self.ranks.size)
        counts = (count for count in range(most, 1, -1) if most % count == 0)
        return next((count for count in counts if kv_heads // count * head_size % self._unit == 0), 1)

    def of_heads(self, widths: Sequence[int], groups: int) -> Shares:
        return Shares(self.ranks, [range(0, width + 1, width // groups) for width in widths])

    def of_experts(self, count: int) -> slice | None:
        rank, size = self.ranks.rank, self.ranks.size
        return slice(count * rank // size, count * (rank + 1) // size) if count >= size else None
