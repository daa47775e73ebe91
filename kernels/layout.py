"""How a step's tokens and the paged KV cache are laid out, as the kernels see them.

A step is a flat list of rows, one a token: first those that decode, then the prefill chunks. Its sizes
are read from device memory, so one captured graph serves every step that fits in it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")

SEGMENT = 1024
"""Attention's softmax restarts at every multiple of this position. Changing it changes results' bits."""
TILE_ROWS = 128
"""A piece of a prefill chunk has at most this many tokens times query heads of one KV head, in the layer
that has the fewest of those."""


class KVCache(NamedTuple):
    """One layer's view of the cache."""

    keys: torch.Tensor
    values: torch.Tensor
    """Each is [blocks, KV heads, block size, head size], and always finite. They may be unscaled E4M3."""
    block_table: torch.Tensor
    """int32 [slots, blocks a sequence]. Columns that have left the layer's window name any block."""


class LatentCache(NamedTuple):
    """The same for a layer of latent attention, whose heads all share what a token leaves."""

    latents: torch.Tensor
    """[blocks, block size, rank + rotated lanes]: the latent, and then the rotary key."""
    index_keys: torch.Tensor
    """[blocks, block size, size]. The size is 0 in a layer without an indexer."""
    block_table: torch.Tensor


class Scans(NamedTuple):
    """A step as recurrent layers see it: a scan for each sequence. `place_scans` fills in the last two."""

    sequences: torch.Tensor
    """[scans, 2]: a first row and a number of rows, the longest first. Padding has no rows."""
    of_rows: torch.Tensor
    """[rows]: each row's scan, or -1."""
    table: torch.Tensor
    """[scans, fields of `Scan`]"""
    chunks: torch.Tensor
    """For each chunk of each scan in turn, that scan. Then -1."""


@dataclass(frozen=True)
class Layout:
    """All tensors are int32 unless they say otherwise."""

    slots: torch.Tensor
    """[rows], -1 for a row that is padding."""
    positions: torch.Tensor
    """[rows]"""
    sizes: torch.Tensor
    """How many decode rows, spans and tiles there are."""
    spans: torch.Tensor
    """[spans, 2]: a decode row, and one segment of its context. A row's spans are adjacent and in order."""
    tiles: torch.Tensor | None
    """[tiles, 2]: the first row and the length of a piece of a prefill chunk. None without prefill."""
    partials: torch.Tensor
    """Scratch, float32 [spans, heads, head size + 4]: a span's weighted values, maximum and weight."""
    arrivals: torch.Tensor
    """Scratch, [decode rows, 2, the most KV heads of any layer]: spans done so far. Zero between kernels."""
    scans: Scans | None = None
    """None without recurrent layers."""
    handed_on: dict[str, torch.Tensor] = field(default_factory=dict)
    """What a layer leaves for the step's later layers, by name."""
    wanted: torch.Tensor | None = None
    """The only rows whose last states will be read, perhaps with repeats. None if any may be."""
    tile_tokens: int = TILE_ROWS
    """No tile has more."""
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, derive: Callable[..., T], *arguments: Hashable) -> T:
        """`derive(self, *arguments)`, for indices that a reference would else work out in every layer."""
        key = (derive, *arguments)
        if key not in self._derived:
            self._derived[key] = derive(self, *arguments)
        derived: T = self._derived[key]
        return derived


class SampleRows(NamedTuple):
    """The rows that a token is sampled for, each tensor int32 [rows]. A sequence's rows are adjacent."""

    slots: torch.Tensor
    """-1 for padding."""
    positions: torch.Tensor
    """Of the token that the row's logits follow."""
    drafts: torch.Tensor
    """How many of the tokens up to there are drafts: 0 in a sequence's first row, then 1, 2, ..."""
