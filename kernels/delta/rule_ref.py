"""The PyTorch reference of `rule.gated_delta_rule`. `chunks` has the formulas.

Scans with equally many rows and chunks run together.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch.nn import functional

from tokenbus.kernels.delta.scans import Scan
from tokenbus.kernels.delta.state import CHUNK, DeltaWeights, Record, StateCache
from tokenbus.kernels.layout import Layout


class Batch(NamedTuple):
    """Each tensor's first dimension is the scan."""

    slots: torch.Tensor
    rows: torch.Tensor
    positions: torch.Tensor
    """Of `rows`."""
    walked: torch.Tensor
    """The positions of all of its chunks."""
    settled: torch.Tensor


def _batches(layout: Layout) -> list[Batch]:
    assert layout.scans is not None
    alike: dict[tuple[int, int], list[Scan]] = defaultdict(list)
    for scan in map(Scan._make, layout.scans.table.tolist()):
        if scan.end:
            alike[scan.end - scan.start, len(range(scan.origin, scan.end, CHUNK))].append(scan)
    batches, device = [], layout.slots.device
    for (rows, chunks), scans in alike.items():
        slots, shift, origin, start, settled, _, _ = torch.tensor(scans, device=device).T[:, :, None]
        positions = start + torch.arange(rows, device=device)
        walked = origin + torch.arange(chunks * CHUNK, device=device)
        batches.append(Batch(slots, positions + shift, positions, walked, settled[:, 0]))
    return batches


class Part:
    """One part of a batch's records, as [scans, key heads, ...]."""

    def __init__(self, cache: StateCache, batch: Batch, offset: int, dtype: torch.dtype, *shape: int) -> None:
        record, each = cache.record, cache.blocks.shape[1] // cache.record.size
        records = cache.blocks[:, : each * record.size].view(-1, each, record.size)
        size = torch.Size(shape).numel() * dtype.itemsize
        self.all = records[:, :, offset : offset + size].view(dtype).view(-1, each, *shape)
        index = cache.first + torch.arange(record.key_heads, device=batch.slots.device)
        self.blocks, self.within = cache.table[batch.slots, index // each].long(), index % each

    def _ring_rows(self, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.blocks[:, None], self.within, positions[:, :, None] % self.all.shape[2]

    def join(self, new: torch.Tensor, positions: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        """For a ring: the `wanted` positions, or zeros for those that do not exist. It then takes in `new`.

        `new` and the result are [scans, positions, key heads, width].
        """
        step = wanted - positions[:, :1]
        scan = torch.arange(len(new), device=new.device)[:, None]
        fresh = new[scan, step.clamp(0, new.shape[1] - 1)]
        rows = torch.where((step < 0)[:, :, None, None], self.all[self._ring_rows(wanted)], fresh)
        last = slice(-self.all.shape[2], None)
        self.all[self._ring_rows(positions[:, last])] = new[:, last]
        return rows.masked_fill_(((wanted < 0) | (step >= new.shape[1]))[:, :, None, None], 0)


def gated_delta_rule(
    projected: torch.Tensor, strengths: torch.Tensor, weights: DeltaWeights, cache: StateCache, layout: Layout
) -> torch.Tensor:
    record, wide = cache.record, weights.rate.dtype
    channels = record.key_heads * record.width
    b, a = strengths.to(wide).chunk(2, 1)
    gates = torch.stack([weights.rate * functional.softplus(a + weights.bias), b.sigmoid()], 2)
    gates = gates.view(len(gates), record.key_heads, -1)
    raw, taps = _by_key_head(projected[:, :channels], record), _by_key_head(weights.convolution, record)
    z = projected[:, channels:].to(wide).view(len(projected), -1, record.value_size)
    out = torch.zeros_like(z)
    for batch in layout.once(_batches):
        mixed = _convolve(raw[batch.rows], taps.to(wide), cache, batch)
        out[batch.rows] = _walk(mixed, gates[batch.rows], cache, batch)
    normed = functional.rms_norm(out, [record.value_size], weights.norm.to(wide), weights.eps)
    return normed.mul_(functional.silu(z)).flatten(1).to(projected.dtype)


def _by_key_head(channels: torch.Tensor, record: Record) -> torch.Tensor:
    """[rows, key heads, width]"""
    keys = record.key_heads * record.key_size
    parts = channels.split_with_sizes([keys, keys, channels.shape[1] - 2 * keys], 1)
    return torch.cat([part.view(len(part), record.key_heads, -1) for part in parts], 2)


def _convolve(raw: torch.Tensor, taps: torch.Tensor, cache: StateCache, batch: Batch) -> torch.Tensor:
    record, rows = cache.record, raw.shape[1]
    wanted = batch.positions[:, :1] + torch.arange(1 - record.taps, rows, device=raw.device)
    ring = Part(cache, batch, record.raw, raw.dtype, record.raw_ring, record.width)
    inputs = ring.join(raw, batch.positions, wanted).to(taps.dtype)
    total = inputs[:, :rows] * taps[0]
    for index in range(1, record.taps):
        total.addcmul_(inputs[:, index : index + rows], taps[index])
    functional.silu(total, inplace=True)
    both = total[..., : 2 * record.key_size].view(*total.shape[:3], 2, record.key_size)
    both *= both.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()
    both[..., 0, :] *= record.key_size**-0.5
    return total.to(raw.dtype)


def _walk(mixed: torch.Tensor, gates: torch.Tensor, cache: StateCache, batch: Batch) -> torch.Tensor:
    """Returns [scans, rows, value heads, value size]."""
    record, wide, size = cache.record, gates.dtype, cache.record.key_size
    ring = Part(cache, batch, record.mixed, mixed.dtype, record.ring, record.width - size)
    kept = ring.join(mixed[..., size:], batch.positions, batch.walked).to(wide)
    ring = Part(cache, batch, record.gates, wide, record.ring, 2 * record.group)
    gates = ring.join(gates, batch.positions, batch.walked)

    def by_head(rows: torch.Tensor, width: int) -> torch.Tensor:
        """[scans, key heads, 1 or the group, positions, width]"""
        return rows.view(*rows.shape[:3], -1, width).permute(0, 2, 3, 1, 4)

    keys, values = by_head(kept[..., :size], size), by_head(kept[..., size:], record.value_size)
    queries, gates = by_head(mixed[..., :size].to(wide), size), by_head(gates, 2)
    stored = Part(cache, batch, 0, wide, record.group, record.value_size, size)
    matrices = stored.all[stored.blocks, stored.within]
    matrices[(batch.walked[:, 0] == 0).nonzero()[:, 0]] = 0
    identity = torch.eye(CHUNK, dtype=wide, device=mixed.device)
    out = values.new_zeros(*values.shape[:3], mixed.shape[1], record.value_size)
    for first in range(0, keys.shape[3], CHUNK):
        k, v = (part[:, :, :, first : first + CHUNK].contiguous() for part in (keys, values))
        log_decay, beta = gates[:, :, :, first : first + CHUNK].chunk(2, -1)
        decay = log_decay.expand(-1, -1, -1, -1, CHUNK).tril(-1).cumsum(-2).exp_().tril_()
        since, a = log_decay.cumsum(-2).exp_(), (k @ k.mT) * decay * beta
        inverse = torch.linalg.solve_triangular(a, identity, upper=False, unitriangular=True) * beta.mT

        # With U put into O, only the step's own rows meet the matrices. `picks` finds them in the chunk.
        matches = batch.positions[:, :, None] == batch.walked[:, None, first : first + CHUNK]
        rows = matches.any(2).any(0).nonzero()[:, 0]
        q, picks = queries.index_select(3, rows), matches[:, None, None, rows].to(wide)
        shares = ((q @ k.mT) * (picks @ decay)) @ inverse
        read = (q * (picks @ since) - (shares * since.mT) @ k) @ matrices.mT
        out.index_add_(3, rows, read.add_(shares @ v))

        settles = (batch.walked[:, first] + CHUNK == batch.settled).nonzero()[:, 0]
        if (goes_on := first + CHUNK < keys.shape[3]) or len(settles):
            at = slice(None) if goes_on else settles
            update = inverse[at] @ (v[at] - k[at] @ matrices[at].mT * since[at])
            written = (update * decay[at][..., -1, :, None]).mT @ k[at]
            matrices[at] = written.addcmul_(matrices[at], since[at][..., -1:, :])
            stored.all[stored.blocks[settles], stored.within] = matrices[settles]
    return out.permute(0, 3, 1, 2, 4).flatten(2, 3)
