"""RoPE, the cache write and paged attention against their references, and decode against prefill."""

import pytest
import torch

from tests.kernels.test_layers import assert_close
from tokenbus.kernels.attention.paged import attention, tokens_per_tile
from tokenbus.kernels.attention.rope import HeadNorm, rope_and_store
from tokenbus.kernels.layout import SEGMENT, KVCache, Layout

SLOTS, LONGEST = 3, 2304


class Rig:
    """A cache of random keys and values, in shuffled blocks."""

    def __init__(self, heads, kv_heads, size, page, device, dtype):
        self.heads, self.kv_heads, self.size, self.page = heads, kv_heads, size, page
        self.device, self.dtype = device, dtype
        blocks = SLOTS * LONGEST // page
        self.table = torch.randperm(blocks, device=device).int().view(SLOTS, -1)
        self.cache = KVCache(
            *torch.randn(2, blocks, kv_heads, page, size, device=device, dtype=dtype), self.table
        )

    def qkv(self, rows):
        return torch.randn(
            rows, (self.heads + 2 * self.kv_heads) * self.size, device=self.device, dtype=self.dtype
        )

    def exact_cache(self):
        return KVCache(self.cache.keys.double(), self.cache.values.double(), self.table)

    def layout(self, decodes=(), chunks=(), padding=0):
        """`decodes` are (slot, position), and `chunks` (slot, start, length)."""
        rows, tiles, most = (
            list(decodes),
            [],
            tokens_per_tile(self.heads // self.kv_heads, self.size, self.dtype),
        )
        spans = [(row, part) for row, (_, at) in enumerate(decodes) for part in range(at // SEGMENT + 1)]
        for slot, start, length in chunks:
            tiles += [(len(rows) + done, min(most, length - done)) for done in range(0, length, most)]
            rows += [(slot, start + index) for index in range(length)]

        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=self.device)

        slots, positions = zip(*rows + [(-1, 0)] * padding, strict=True)
        return Layout(
            slots=ints(slots),
            positions=ints(positions),
            sizes=ints([len(decodes), len(spans), len(tiles)]),
            spans=ints([*spans, (0, 0)]),
            tiles=ints([*tiles, (0, 0)]) if tiles else None,
            partials=torch.full((len(spans) + 1, self.heads, self.size + 4), torch.nan, device=self.device),
            arrivals=ints([[0] * self.kv_heads] * (len(decodes) + 1)),
        )


@pytest.mark.parametrize(
    ("size", "rotates", "normalizes"), [(64, True, True), (24, True, False), (32, False, False)]
)
def test_rope_and_the_cache_write_match_their_reference(size, rotates, normalizes, device, dtype):
    rig = Rig(9, 3, size, 16, device, dtype)
    layout, qkv = rig.layout([(2, 1500)], [(0, 14, 5)], padding=2), rig.qkv(8)
    qkv[0, -1] = torch.inf
    angles = torch.rand(LONGEST, size, device=device) if rotates else None
    scales = torch.rand(2, size, device=device, dtype=dtype)
    exact_qkv, exact_cache = qkv.double(), rig.exact_cache()
    rope_and_store.kernel(qkv, rig.cache, layout, angles, HeadNorm(*scales, 1e-6) if normalizes else None)
    rope_and_store.reference(
        exact_qkv, exact_cache, layout, angles, HeadNorm(*scales.double(), 1e-6) if normalizes else None
    )
    assert_close(qkv[:6, : 9 * size], exact_qkv[:6, : 9 * size])
    assert_close(rig.cache.keys, exact_cache.keys)
    assert_close(rig.cache.values, exact_cache.values)
    assert rig.cache.values.isfinite().all()


def test_gated_heads_are_parted_from_their_gates_and_partly_rotated(device, dtype):
    rig = Rig(6, 3, 64, 16, device, dtype)
    layout, qkv = rig.layout([(2, 1500)], [(0, 14, 5)], padding=2), rig.qkv(8)
    gated = torch.randn(8, (2 * 6 + 2 * 3) * 64, device=device, dtype=dtype)
    angles, scales = torch.rand(LONGEST, 16, device=device), torch.rand(2, 64, device=device)
    exact_qkv, exact_cache = qkv.double(), rig.exact_cache()
    rope_and_store.kernel(qkv, rig.cache, layout, angles, HeadNorm(*scales, 1e-6), gated)
    rope_and_store.reference(
        exact_qkv, exact_cache, layout, angles, HeadNorm(*scales.double(), 1e-6), gated.double()
    )
    assert_close(qkv[:6, : 6 * 64], exact_qkv[:6, : 6 * 64])
    assert_close(rig.cache.keys, exact_cache.keys)
    assert_close(rig.cache.values, exact_cache.values)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page", "window"),
    [(4, 1, 128, 64, 0), (6, 2, 24, 128, 0), (1, 1, 32, 16, 100)],
)
def test_attention_matches_its_reference_on_a_mixed_step(heads, kv_heads, size, page, window, device, dtype):
    rig = Rig(heads, kv_heads, size, page, device, dtype)
    layout = rig.layout([(0, 0), (0, 1023), (0, 1024), (0, 2100)], [(1, 0, 70), (2, 1010, 45)], padding=3)
    qkv = rig.qkv(len(layout.slots))
    ours = attention.kernel(qkv, rig.cache, layout, window)
    assert_close(ours[:-3], attention.reference(qkv.double(), rig.exact_cache(), layout, window)[:-3])
    assert not layout.arrivals.any()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page", "window"),
    [(32, 8, 128, 64, 0), (16, 8, 128, 128, 0), (9, 3, 64, 16, 0), (28, 4, 128, 64, 1100)],
)
def test_a_token_gets_the_same_bits_by_decode_and_in_any_chunk(heads, kv_heads, size, page, window, gpu):
    rig = Rig(heads, kv_heads, size, page, gpu, torch.bfloat16)
    qkv = rig.qkv(LONGEST)
    whole = attention(qkv, rig.cache, rig.layout(chunks=[(1, 0, LONGEST)]), window)
    decoded = attention(qkv, rig.cache, rig.layout([(1, at) for at in range(LONGEST)]), window)
    assert torch.equal(decoded, whole)
    for start, length in [(7, 1500), (1019, 9), (2047, 200)]:
        chunk = attention(
            qkv[start : start + length], rig.cache, rig.layout(chunks=[(1, start, length)]), window
        )
        assert torch.equal(chunk, whole[start : start + length])
