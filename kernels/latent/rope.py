"""Rotary position embedding of the first lanes of a head, for kernels that rotate what they load."""

from typing import NamedTuple

import torch

from tokenbus.kernels.backend import tl, triton


class Rope(NamedTuple):
    angles: torch.Tensor
    """[positions, rotated lanes]: the cosines, then the sines."""
    interleaved: bool
    """Whether a lane turns with its neighbour. If not, the two halves of the rotated lanes turn together."""

    @property
    def constants(self) -> dict[str, int]:
        return {"ROTARY": self.angles.shape[1], "INTERLEAVED": self.interleaved}


@triton.jit
def partner_of(lane: tl.tensor, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    return lane ^ 1 if INTERLEAVED else (lane + ROTARY // 2) % ROTARY


@triton.jit
def rotate(
    own: tl.tensor,
    partner: tl.tensor,
    lane: tl.tensor,
    angles: tl.tensor,
    position: tl.tensor,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """In float32. Lanes from ROTARY on keep their values."""
    HALF: tl.constexpr = ROTARY // 2
    pair, leads = lane // 2 if INTERLEAVED else lane % HALF, lane % 2 == 0 if INTERLEAVED else lane < HALF
    cos = tl.load(angles + position * ROTARY + pair, lane < ROTARY, 1.0)
    sin = tl.load(angles + position * ROTARY + HALF + pair, lane < ROTARY, 0.0)
    return tl.fma(own.to(tl.float32), cos, partner.to(tl.float32) * tl.where(leads, -sin, sin))


@triton.jit
def load_rotated(
    heads: tl.tensor,
    lane: tl.tensor,
    angles: tl.tensor,
    position: tl.tensor,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """`heads` points at the first lanes of heads of SIZE."""
    own = tl.load(heads + lane, lane < SIZE, 0.0)
    partner = tl.load(heads + partner_of(lane, ROTARY, INTERLEAVED), lane < ROTARY, 0.0)
    return rotate(own, partner, lane, angles, position, ROTARY, INTERLEAVED).to(own.dtype)


def rotate_ref(heads: torch.Tensor, positions: torch.Tensor, rope: Rope) -> torch.Tensor:
    """`heads` is [rows, heads, size]."""
    size, out = rope.angles.shape[1], heads.clone()
    cos, sin = rope.angles[positions, None].chunk(2, -1)
    low = slice(0, size, 2) if rope.interleaved else slice(size // 2)
    high = slice(1, size, 2) if rope.interleaved else slice(size // 2, size)
    out[..., low] = heads[..., low] * cos - heads[..., high] * sin
    out[..., high] = heads[..., high] * cos + heads[..., low] * sin
    return out
