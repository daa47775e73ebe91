"""The gated delta rule against a plain recurrence, and its bits however a sequence is cut into steps."""

import pytest
import torch
from torch.nn import functional

from tokenbus.kernels.delta.rule import gated_delta_rule
from tokenbus.kernels.delta.scans import Scan, most_chunks, place_scans
from tokenbus.kernels.delta.state import DeltaWeights, Record, StateCache
from tokenbus.kernels.layout import Layout, Scans

DRAFTS = 3


class Rig:
    """Random inputs for each slot's positions, and states in shuffled blocks that are full of NaN."""

    def __init__(self, sizes, device, dtype, slots=3, length=80, drafts=DRAFTS, side="kernel"):
        key_heads, self.heads, _, value_size, taps = sizes
        self.record = record = Record.of(*sizes, drafts, dtype.itemsize)
        self.device, self.drafts, self.side = device, drafts, side
        channels, each, first = key_heads * record.width, 3, 2
        width = -(-(first + key_heads) // each)
        blocks = torch.full((slots * width, each * record.size + 256), 255, dtype=torch.uint8, device=device)
        table = torch.randperm(len(blocks), device=device).int().view(slots, width)
        self.cache = StateCache(blocks, table, first, record)
        self.settled = torch.full([slots], 999, dtype=torch.int32, device=device)

        def draw(*shape):
            return torch.randn(shape, device=device)

        rate = -(2 * draw(self.heads) - 2).exp()
        convolution, norm = (draw(taps, channels) / 2).to(dtype), (1 + draw(value_size) / 4).to(dtype)
        self.weights = DeltaWeights(convolution, rate, draw(self.heads), norm, 1e-6)
        self.projected = draw(slots, length, channels + self.heads * value_size).to(dtype)
        self.strengths = (2 * draw(slots, length, 2 * self.heads)).to(dtype)

    def stage(self, decodes=(), prefills=(), padding=0):
        """Each is (slot, start, length). Returns the arguments of `gated_delta_rule`."""
        rows, sequences, of_rows = [], [], []
        for index, (slot, start, length) in enumerate([*decodes, *prefills]):
            sequences.append((len(rows), length))
            rows += [(slot, start + step) for step in range(length)]
            of_rows += [index] * length

        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=self.device)

        slots, positions = ints(rows + [(-1, 0)] * padding).T.contiguous()
        count = min(len(slots), len(self.settled))
        scans = Scans(
            ints(sequences + [(0, 0)] * (count - len(sequences))),
            ints(of_rows + [-1] * padding),
            ints([[77] * len(Scan._fields)] * count),
            ints([77] * most_chunks(len(slots), count, self.drafts)),
        )
        sizes = ints([sum(length for _, _, length in decodes), 0, 0])
        layout = Layout(slots, positions, sizes, None, sizes if prefills else None, None, None, scans)
        getattr(place_scans, self.side)(self.settled, scans, layout, self.drafts)
        at = slots.long(), positions.long()
        return self.projected[at], self.strengths[at], self.weights, self.cache, layout

    def run(self, steps):
        """The outputs by slot and position. A decode's fourth number is how many of its drafts are wrong."""
        outputs = torch.zeros(
            *self.projected.shape[:2], self.heads * self.record.value_size, device=self.device
        )
        for decodes, prefills in steps:
            projected, strengths, *others = self.stage([one[:3] for one in decodes], prefills, padding=2)
            end = 0
            for _, _, length, wrong in decodes:
                end += length
                projected[end - wrong : end].normal_()
                strengths[end - wrong : end].normal_()
            out = getattr(gated_delta_rule, self.side)(projected, strengths, *others)
            layout = others[-1]
            outputs[layout.slots[:-2].long(), layout.positions[:-2].long()] = out[:-2].float()
        return outputs

    def recur(self, slot):
        """The rule as its paper has it, a token at a time and in float64."""
        record, weights, length = self.record, self.weights, self.projected.shape[1]
        keys, channels = record.key_heads * record.key_size, record.key_heads * record.width
        inputs, z = self.projected[slot].double().tensor_split([channels], 1)
        padded = functional.pad(inputs.T, (record.taps - 1, 0))
        mixed = functional.conv1d(padded, weights.convolution.double().T[:, None], groups=channels).T
        q, k, v = functional.silu(mixed).tensor_split([keys, 2 * keys], 1)
        q, k = (x.reshape(length, -1, record.key_size).repeat_interleave(record.group, 1) for x in (q, k))
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        v, (b, a) = v.reshape(length, self.heads, -1), self.strengths[slot].double().chunk(2, 1)
        decay = (weights.rate * functional.softplus(a + weights.bias)).exp()
        matrix, out = v.new_zeros(self.heads, record.key_size, record.value_size), []
        for at in range(length):
            matrix = matrix * decay[at, :, None, None]
            error = v[at] - torch.einsum("hk,hkv->hv", k[at], matrix)
            matrix = matrix + torch.einsum("h,hk,hv->hkv", b[at].sigmoid(), k[at], error)
            out.append(torch.einsum("hk,hkv->hv", q[at], matrix) / record.key_size**0.5)
        normed = functional.rms_norm(torch.stack(out), [record.value_size], weights.norm.double(), 1e-6)
        return normed.flatten(1) * functional.silu(z)


def mixed_steps(length):
    """Slot 0 is prefilled in ragged pieces, 1 decodes, and 2 decodes with drafts, of which some are wrong."""
    steps, at = [([], [(0, 0, 1), (1, 0, length - 19), (2, 0, 5)])], [1, length - 19, 5]
    while min(at) < length:
        turn, left = len(steps), [length - position for position in at]
        decodes, prefills = [], []
        if left[1]:
            decodes.append((1, at[1], 1, 0))
            at[1] += 1
        if rows := min(left[2], 21 if turn == 6 else 1 + DRAFTS):  # once, a forced phrase
            wrong = min([0, 0, 3, 0, 1, 2, 0][turn % 7], rows - 1)
            decodes.append((2, at[2], rows, wrong))
            at[2] += rows - wrong
        if rows := min(left[0], [2, 1, 14, 35][turn % 4]):
            prefills.append((0, at[0], rows))
            at[0] += rows
        steps.append((decodes, prefills))
    return steps


@pytest.mark.parametrize("side", ["kernel", "reference"])
def test_any_steps_give_what_the_recurrence_gives(side, device, dtype):
    is_interpreted = side == "kernel" and device.type == "cpu"
    if is_interpreted and dtype != torch.float32:
        pytest.skip("the interpreter takes as long again, and rounds as no GPU does")
    sizes = (1, 2, 16, 32, 4) if is_interpreted else (2, 6, 32, 64, 4)
    rig = Rig(sizes, device, dtype, length=52, side=side)
    outputs = rig.run(mixed_steps(52))
    expected = torch.stack([rig.recur(slot) for slot in range(3)])
    errors = (outputs - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.max() < {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}[dtype]


@pytest.mark.parametrize("sizes", [(16, 48, 128, 128, 4), (2, 4, 16, 32, 4)])
def test_decode_drafts_and_any_prefill_give_the_same_bits(sizes, gpu):
    rig = Rig(sizes, gpu, torch.bfloat16, length=400)
    whole = rig.run([([], [(slot, 0, 400) for slot in range(3)])])
    assert torch.equal(rig.run(mixed_steps(400)), whole)
