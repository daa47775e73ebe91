"""What a sequence keeps for a gated delta layer, and where that lies in the cache's blocks.

Positions are taken in chunks of 16, counted from the sequence's start. A sequence keeps each head's matrix as
it was at the end of a chunk, and the inputs since then. Every step works the open chunk out again from those,
so a token gets the same bits in decode and in any prefill, and rejected drafts need no rolling back.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tokenbus.kernels.backend import tl, triton

CHUNK = 16
"""Changing it changes results' bits."""


class DeltaWeights(NamedTuple):
    convolution: torch.Tensor
    """[taps, channels of Q, K and V], the oldest position's tap first."""
    rate: torch.Tensor
    """[value heads], at least float32: a token's log decay is `rate * softplus(a + bias)`."""
    bias: torch.Tensor
    norm: torch.Tensor
    """[value size]"""
    eps: float


@dataclass(frozen=True)
class Record:
    """The state of one key head and of its `group` of value heads. A record never straddles two blocks.

    Its parts, each with its offset in bytes, are:

    - the matrices, at 0: [group, value size, key size] in float32 or wider, which the kernel shuffles;
    - `gates`, [ring, group, 2], of that type too: the log decay and the strength of each write;
    - `mixed`, [ring, key size + group * value size]: K and V after the convolution;
    - `raw`, [raw ring, width]: Q, K and V before it.

    The last three are rings, in which a position's row is its remainder.
    """

    key_heads: int
    group: int
    key_size: int
    value_size: int
    taps: int
    width: int
    ring: int
    raw_ring: int
    gates: int
    mixed: int
    raw: int
    size: int

    @staticmethod
    def of(
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        taps: int,
        drafts: int,
        itemsize: int,
    ) -> "Record":
        group, wide = value_heads // key_heads, max(itemsize, 4)
        width, ring, raw_ring = 2 * key_size + group * value_size, CHUNK + drafts, max(taps - 1 + drafts, 1)
        gates = _aligned(group * value_size * key_size * wide)
        mixed = _aligned(gates + ring * group * 2 * wide)
        raw = _aligned(mixed + ring * (width - key_size) * itemsize)
        size = _aligned(raw + raw_ring * width * itemsize)
        return Record(
            key_heads, group, key_size, value_size, taps, width, ring, raw_ring, gates, mixed, raw, size
        )


def _aligned(offset: int) -> int:
    return -(-offset // 128) * 128


class StateCache(NamedTuple):
    """One layer's view of the states."""

    blocks: torch.Tensor
    """uint8 [blocks, bytes]: the memory that the KV cache is in too."""
    table: torch.Tensor
    """int32 [slots, blocks a state]. A state's records fill these blocks in order."""
    first: int
    """The index of this layer's first record."""
    record: Record


@triton.jit
def find_record(
    blocks: tl.tensor,
    table: tl.tensor,
    slot: tl.tensor,
    index: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    R: tl.constexpr,
) -> tl.tensor:
    EACH: tl.constexpr = BLOCK_BYTES // R.size
    block = tl.load(table + slot * TABLE_WIDTH + index // EACH).to(tl.int64)
    return blocks + (block * BLOCK_BYTES + index % EACH * R.size)


@triton.jit
def part_of(record: tl.tensor, OFFSET: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """A pointer of the same type as `like`."""
    return (record + OFFSET).to(like.dtype)
