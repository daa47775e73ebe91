"""Weights of four bits each, with a scale for every group of inputs, and how a kernel reads them.

A code is an integer, from which its group's zero point is taken, or in MXFP4 an E2M1 value. A tile is widened
in registers, to the very values that `FourBit.widen` gives. In bfloat16 they come out 2**16 times too small,
which saves instructions and loses nothing, and `restore` makes up for it in the sums.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from tokenbus.kernels.backend import INTERPRETED, tl, triton
from tokenbus.kernels.tiles import open_tiles, tiles_of

RUN = 32
"""The inputs whose codes are shuffled among four words. A group is a whole number of runs."""
MAX_GROUP = 128
"""A larger group is kept as several, with the same scale."""
MIDDLE = 8
"""The zero point of symmetric integers."""
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The values of MXFP4's codes. The fourth bit is the sign."""
MAX_EXPONENT = 144
"""Of an MXFP4 scale, with its bias. A kernel's factor for a greater one would overflow."""

_SHRINK = 16
"""Weights in bfloat16 are this power of 2 too small, so that the factors for subnormals stay finite."""
_RESTORE = tl.constexpr(2.0**_SHRINK)

# An E2M1 code becomes a bfloat16, 2**126 times too small, when its bits go where exponent and mantissa meet,
# and under the sign. Codes are packed so that few instructions take them there, two at a time.
_E2M1_BITS = tl.constexpr(0x81C081C0 - 2**32)
_E2M1_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (-2, -6, -5, -3))
"""For each of a half's four codes, where its bits lie. Rotating the word by 0, 3, 6 and 6 bits gets them."""
_LAST_BITS, _LAST_SHIFTS = tl.constexpr(0x001B001B), tl.constexpr(1 << 2 | 1 << 7 | 1 << 12)
"""The fourth code has the bits that were left over. One product moves them by three distances."""


def _twice(bits: int) -> int:
    return bits * 0x10001


def _bfloat16_power(exponent: int) -> int:
    return _twice((exponent + 127) << 7)


def _assembly(kind: str, prepare: str, steps: Iterable[str]) -> Any:
    """PTX that widens the word $8 into $0 to $7, two at a time, with the scale $9 and the zero point $10.

    Each of the four `steps` puts two weights in `pair`. What `prepare` computes is the same for a whole
    group, so the assembler does it once. Ampere has only FMA for pairs, so products add `nothing`, which is
    minus zero.
    """
    pairs = (f"{step} mov.b32 {{${2 * i}, ${2 * i + 1}}}, pair;" for i, step in enumerate(steps))
    code = (
        "{ .reg .b32 rest, pair, nothing, one, scale, low_scale, high_scale, low_zero, high_zero;"
        f"mov.b32 nothing, 0x80008000; mov.b32 scale, {{$9, $9}}; {prepare} {''.join(pairs)} }}"
    )
    return tl.constexpr(code.replace("FMA", f"fma.rn.{kind}x2"))


def _by_nibble(low: str, high: str) -> list[str]:
    """The steps for integers. `low` widens the lowest nibble in each half of `rest`, and `high` the next."""
    return [f"mov.b32 rest, $8; {low}", high, f"shr.u32 rest, $8, 8; {low}", high]


def _scale_by(name: str, power: int) -> str:
    return f"mov.b32 {name}, {power}; FMA {name}, scale, {name}, nothing;"


def _with_zero_points(kind: str, one: int, bases: tuple[int, int], scales: str) -> Any:
    """A nibble's bits are set in a base, a float in which they count units, and so are the zero point's."""
    zeros = (
        f"mov.b32 one, {_twice(one)}; mov.b32 low_zero, {{$10, $10}}; shl.b32 high_zero, low_zero, 4;"
        f"or.b32 low_zero, low_zero, {_twice(bases[0] | 0x8000)};"
        f"or.b32 high_zero, high_zero, {_twice(bases[1] | 0x8000)};"
    )
    low, high = (
        f"lop3.b32 pair, rest, {_twice(mask)}, {_twice(base)}, 0xEA;"  # (rest & mask) | base
        f"FMA pair, pair, one, {name}_zero; FMA pair, pair, {name}_scale, nothing;"
        for name, mask, base in zip(("low", "high"), (0x0F, 0xF0), bases, strict=True)
    )
    return _assembly(kind, zeros + scales, _by_nibble(low, high))


_INT4_FLOAT16 = _with_zero_points(
    "f16", 0x3C00, (0x6400, 0x5400), "mov.b32 low_scale, scale; mov.b32 high_scale, scale;"
)
# Read as bfloat16, a low nibble counts units of 2**-133, and a high one units of 2**-129.
_UNITS = _scale_by("low_scale", _bfloat16_power(133 - _SHRINK)) + _scale_by(
    "high_scale", _bfloat16_power(129 - _SHRINK)
)
_INT4_BFLOAT16 = _with_zero_points("bf16", 0x3F80, (0, 0), _UNITS)
# MIDDLE times a scale is exact, so one FMA rounds as a difference and a product would.
_SYMMETRIC_BFLOAT16 = _assembly(
    "bf16",
    _UNITS + _scale_by("low_zero", _bfloat16_power(3 - _SHRINK) | 0x80008000),
    _by_nibble(
        "and.b32 pair, rest, 0x000F000F; FMA pair, pair, low_scale, low_zero;",
        "and.b32 pair, rest, 0x00F000F0; FMA pair, pair, high_scale, low_zero;",
    ),
)
_MXFP4_BFLOAT16 = _assembly(
    "bf16",
    "",
    (
        f"{move} and.b32 pair, pair, {_E2M1_BITS.value}; FMA pair, pair, scale, nothing;"
        for move in (
            "mov.b32 pair, $8;",
            "shl.b32 pair, $8, 3;",
            "shf.l.wrap.b32 rest, $8, $8, 6; mov.b32 pair, rest;",
            f"and.b32 pair, rest, {_LAST_BITS.value}; mul.lo.u32 pair, pair, {_LAST_SHIFTS.value};",
        )
    ),
)
_MXFP4_GAIN = tl.constexpr(126 - _SHRINK)
"""What a kernel adds to an exponent, since its codes come out too small."""
_OPERANDS = tl.constexpr("=h," * 8 + "r,h,h")
_MIDDLE = tl.constexpr(MIDDLE)


class FourBit(NamedTuple):
    """A matrix."""

    words: torch.Tensor
    """int32 [rows, depth / 8], from `pack_codes`, or in MXFP4 from `pack_e2m1`."""
    scales: torch.Tensor
    """[groups, rows], of the activations' type. In MXFP4 they are uint8: exponents, biased by 127."""
    zeros: torch.Tensor | None
    """int16 [groups, rows]. None if all are MIDDLE, and in MXFP4."""
    depth: int
    group: int
    """The inputs that share a scale: 32, 64 or 128."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self.depth

    def widen(self, dtype: torch.dtype, rows: slice = slice(None)) -> torch.Tensor:
        is_mxfp4, scales = self.scales.dtype == torch.uint8, self.scales[:, rows].T
        codes = (_unpack_e2m1 if is_mxfp4 else unpack_codes)(self.words[rows])
        codes = functional.pad(codes, (0, -codes.shape[1] % self.group)).view(len(codes), -1, self.group)
        if is_mxfp4:
            values = torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)[codes.int()]
            scales = (scales.int() << 23).view(torch.float32)
        else:
            values = codes.to(scales.dtype).sub_(
                MIDDLE if self.zeros is None else self.zeros.T[rows, :, None]
            )
        return values.mul_(scales[:, :, None]).flatten(1)[:, : self.depth].to(dtype).contiguous()

    def describe(self, n: int, k: int) -> tuple[Any, Any, Any]:
        """What `load_four_bit` takes, for tiles of `n` rows and `k` inputs."""
        block = max(k // self.group, 1), n
        zeros = None if self.zeros is None else tiles_of(self.zeros, *block)
        scales = tiles_of(self.scales, *block)
        return tiles_of(self.words, n, k // 8), scales, zeros


def split_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """uint8, with each element of the last dimension replaced by its nibbles, the lowest first."""
    octets = packed.contiguous().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def pack_codes(codes: torch.Tensor) -> torch.Tensor:
    """From uint8 [rows, depth], which is padded to whole runs.

    A run's word i has its inputs 2i + 8j in the low half, and 2i + 8j + 1 in the high half, for j from 0
    to 3: what one thread gives a tensor core.
    """
    runs = functional.pad(codes, (0, -codes.shape[1] % RUN)).reshape(len(codes), -1, 2, 2, 8)
    octets = runs[:, :, :, 0] | runs[:, :, :, 1] << 4
    return octets.transpose(2, 3).reshape(len(codes), -1).view(torch.int32)


def unpack_codes(words: torch.Tensor) -> torch.Tensor:
    octets = words.view(torch.uint8).view(len(words), -1, 8, 2).transpose(2, 3)
    return torch.stack([octets & 15, octets >> 4], 3).flatten(1)


def pack_e2m1(codes: torch.Tensor) -> torch.Tensor:
    """Like `pack_codes`, but the bits of a half's code j lie at `_E2M1_PLACES[j]`."""
    places = (torch.tensor(_E2M1_PLACES)[:, None] + torch.tensor([[0], [16]])) % 32
    bits = torch.arange(16)[:, None] >> torch.arange(4) & 1
    spread = (bits << places[:, :, None]).sum(3).int().flatten().to(codes.device)  # by j, half and code
    firsts = torch.arange(0, len(spread), 16, dtype=torch.int32, device=codes.device).view(4, 1, 2)
    runs = functional.pad(codes, (0, -codes.shape[1] % RUN)).reshape(len(codes), -1, 4, 4, 2)
    return spread[firsts + runs].sum((2, 4), dtype=torch.int32).flatten(1)


def _unpack_e2m1(words: torch.Tensor) -> torch.Tensor:
    words = words.view(len(words), -1, 4)
    rotated = words << 6 | words >> 26 & 63
    pairs = torch.stack([words, words << 3, rotated, (rotated & _LAST_BITS.value) * _LAST_SHIFTS.value], 2)
    halves = pairs.view(torch.int16).flatten(1)
    return halves >> 6 & 7 | halves >> 12 & 8


@triton.jit
def _by_word(of_groups: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """From [groups, rows] to [rows, WORDS]."""
    GROUPS: tl.constexpr = of_groups.shape[0]
    N: tl.constexpr = of_groups.shape[1]
    return tl.reshape(tl.broadcast_to(of_groups.T[:, :, None], [N, GROUPS, WORDS // GROUPS]), [N, WORDS])


@triton.jit
def _widen_nibble(
    words: tl.tensor, scale: tl.tensor, zero: tl.tensor, AT: tl.constexpr, MXFP4: tl.constexpr
) -> tl.tensor:
    """What the PTX does, for one weight of each word and in float32."""
    if MXFP4:
        pair = words << (AT // 2 * 3) if AT < 4 else words << 6 | words >> 26 & 63
        if AT >= 6:
            pair = (pair & _LAST_BITS) * _LAST_SHIFTS
        value = ((pair & _E2M1_BITS) >> (AT % 2 * 16) << 16).to(tl.float32, bitcast=True) * 2.0**126
    else:
        value = ((words >> (AT // 2 * 4 + AT % 2 * 16) & 15) - zero).to(tl.float32)
    return value * scale.to(tl.float32)


@triton.jit
def widen_words(words: tl.tensor, scale: tl.tensor, zero: tl.tensor, MXFP4: tl.constexpr) -> tl.tensor:
    """A tile of weights of `scale`'s type, given a scale for each word, and a zero point or None."""
    point = words * 0 + _MIDDLE if zero is None else zero
    if scale.dtype == tl.float32 or INTERPRETED:
        w: tl.tensor = ()
        for at in tl.static_range(8):
            w += (_widen_nibble(words, scale, point, at, MXFP4),)
    else:
        INT4: tl.constexpr = _SYMMETRIC_BFLOAT16 if zero is None else _INT4_BFLOAT16
        BFLOAT16: tl.constexpr = _MXFP4_BFLOAT16 if MXFP4 else INT4
        CODE: tl.constexpr = BFLOAT16 if scale.dtype == tl.bfloat16 else _INT4_FLOAT16
        operands = [words, scale, point.to(tl.int16)]
        w = tl.inline_asm_elementwise(CODE, _OPERANDS, operands, (scale.dtype,) * 8, True, 1)
    # This moves no data: the words were packed so that each weight is already in its thread.
    even = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
    odd = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    tile = tl.reshape(tl.join(even, odd), [words.shape[0], words.shape[1] // 4, 4, 4, 2])
    return tl.reshape(tl.permute(tile, [0, 1, 3, 2, 4]), [words.shape[0], words.shape[1] * 8])


@triton.jit
def restore(sums: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The true sums, from those with weights that were widened to `dtype`."""
    if dtype == tl.bfloat16 and not INTERPRETED:
        sums *= _RESTORE
    return sums


@triton.jit
def load_four_bit(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first_row: tl.tensor,
    first_input: tl.tensor,
    dtype: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    MXFP4: tl.constexpr = scales.dtype == tl.uint8
    words = weight.load([first_row, first_input // 8])
    scale = scales.load([first_input // GROUP, first_row])
    if MXFP4 and dtype == tl.bfloat16:
        scale = (scale.to(tl.int32) * 128 + _MXFP4_GAIN * 128).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif MXFP4:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    zero = None
    if zeros is not None:
        zero = _by_word(open_tiles(zeros).load([first_input // GROUP, first_row]), words.shape[1])
    return widen_words(words, _by_word(scale, words.shape[1]), zero, MXFP4).to(dtype)
