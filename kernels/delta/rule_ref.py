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
    scan = torch.arange(len(mixed), device=mixed.device)[:, None]
    new_rows = batch.positions - batch.walked[:, :1]
    ring = Part(cache, batch, record.mixed, mixed.dtype, record.ring, record.width - size)
    kept = ring.join(mixed[..., size:], batch.positions, batch.walked).to(wide)
    queries = torch.zeros_like(kept[..., :size]).index_put_((scan, new_rows), mixed[..., :size].to(wide))
    ring = Part(cache, batch, record.gates, wide, record.ring, 2 * record.group)
    gates = ring.join(gates, batch.positions, batch.walked)

    def by_chunk(rows: torch.Tensor, width: int) -> torch.Tensor:
        """[chunks, scans, key heads, 1 or the group, positions, width]"""
        return rows.view(len(rows), -1, CHUNK, record.key_heads, rows.shape[3] // width, width).permute(
            1, 0, 3, 4, 2, 5
        )

    q, k, v = by_chunk(queries, size), by_chunk(kept[..., :size], size), kept[..., size:]
    v, (log_decay, beta) = by_chunk(v, record.value_size), by_chunk(gates, 2).chunk(2, -1)
    decay = log_decay.expand(*log_decay.shape[:-1], CHUNK).tril(-1).cumsum(-2).exp_().tril_()
    since, until = log_decay.cumsum(-2).exp_(), decay[..., -1, :, None]
    identity = torch.eye(CHUNK, dtype=wide, device=k.device)
    a = (k @ k.mT) * decay * beta
    inverse = torch.linalg.solve_triangular(a, identity, upper=False, unitriangular=True) * beta.mT
    scores = (q @ k.mT) * decay

    stored = Part(cache, batch, 0, wide, record.group, record.value_size, size)
    matrices = stored.all[stored.blocks, stored.within]
    matrices[(batch.walked[:, 0] == 0).nonzero()[:, 0]] = 0
    out = torch.empty_like(v)
    for chunk in range(len(k)):
        recalled, read = (torch.cat([k[chunk], q[chunk]], -2) @ matrices.mT * since[chunk].tile(2, 1)).chunk(
            2, -2
        )
        update = inverse[chunk] @ (v[chunk] - recalled)
        out[chunk] = read + scores[chunk] @ update
        settles = (batch.walked[:, chunk * CHUNK] + CHUNK == batch.settled).nonzero()[:, 0]
        if len(settles) or chunk + 1 < len(k):
            matrices = matrices.mul_(since[chunk, ..., -1:, :]).add_((update * until[chunk]).mT @ k[chunk])
            stored.all[stored.blocks[settles], stored.within] = matrices[settles]
    return out.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)[scan, new_rows]
