"""RoPE, the cache write and paged attention against their references, and decode against prefill."""

import pytest
import torch

from tests.kernels.test_layers import assert_close
from tokenbus.kernels.attention.paged import attention, tokens_per_tile
from tokenbus.kernels.attention.rope import HeadNorm, rope_and_store
from tokenbus.kernels.attention.teams import form_teams
from tokenbus.kernels.gemm.fp8 import saturate
from tokenbus.kernels.layout import SEGMENT, KVCache, Layout

SLOTS, LONGEST = 3, 2304


class Rig:
    """A cache of random keys and values, in shuffled blocks."""

    def __init__(
        self, heads, kv_heads, size, page, device, dtype, cache_dtype=None, slots=SLOTS, longest=LONGEST
    ):
        self.heads, self.kv_heads, self.size, self.page = heads, kv_heads, size, page
        self.device, self.dtype = device, dtype
        self.most_kv_heads = kv_heads
        """Of any layer in the model, for which tiles are cut."""
        blocks = slots * longest // page
        self.table = torch.randperm(blocks, device=device).int().view(slots, -1)
        pages = torch.randn(2, blocks, kv_heads, page, size, device=device, dtype=dtype)
        self.cache = KVCache(*pages.to(cache_dtype or dtype), self.table)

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
            tokens_per_tile(self.heads // self.most_kv_heads),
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
            arrivals=ints([[[0] * self.most_kv_heads] * 2] * (len(decodes) + 1)),
            tile_tokens=most,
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


@pytest.mark.parametrize("heads", [None, 6 + 3, 6], ids=["qkv", "keys as values", "queries alone"])
@pytest.mark.parametrize("size", [64, 512])
def test_values_are_normalized_and_only_some_pairs_of_lanes_turn(heads, size, device, dtype):
    rig = Rig(6, 3, size, 16, device, dtype)
    layout, qkv = rig.layout([(2, 1500)], [(0, 14, 5)], padding=2), rig.qkv(8)
    projected = torch.randn(8, heads * size, device=device, dtype=dtype) if heads else None
    angles, scales = torch.rand(LONGEST, 16, device=device), torch.rand(2, size, device=device)
    exact_qkv, exact_cache = qkv.double(), rig.exact_cache()
    rope_and_store.kernel(qkv, rig.cache, layout, angles, HeadNorm(*scales, 1e-6, True), projected)
    exact_norm = HeadNorm(*scales.double(), 1e-6, True)
    rope_and_store.reference(
        exact_qkv, exact_cache, layout, angles, exact_norm, projected.double() if heads else None
    )
    assert_close(qkv[:6, : 6 * size], exact_qkv[:6, : 6 * size])
    assert_close(rig.cache.keys, exact_cache.keys)
    assert_close(rig.cache.values, exact_cache.values)


@pytest.mark.parametrize(("size", "gated"), [(64, False), (128, False), (512, False), (256, True)])
def test_a_head_gets_the_same_bits_however_many_a_rank_has(size, gated, device, half):
    """A sum in another order changes few values once they are rounded, so a GPU is given many rows."""
    rows = 2048 if device.type == "cuda" else 1
    given = torch.randn(rows, 3 + gated, 8, size, device=device, dtype=half)
    angles = torch.rand(LONGEST, size // 4 if gated else size, device=device)
    norm = HeadNorm(*torch.rand(2, size, device=device), 1e-6, not gated)

    def prepared(heads):
        rig = Rig(heads, heads, size, 64, device, half, slots=1)
        queries = given[:, :-2].flatten(1, 2)[:, : (1 + gated) * heads]
        projected, qkv = torch.cat([queries, given[:, -2:, :heads].flatten(1, 2)], 1), rig.qkv(rows)
        layout = rig.layout(chunks=[(0, 0, rows)])
        rope_and_store.kernel(qkv, rig.cache, layout, angles, norm, projected.flatten(1))
        cached = (part[rig.table[0]].transpose(1, 2).flatten(0, 1)[:rows] for part in rig.cache[:2])
        return torch.stack([qkv.view(rows, -1, size)[:, :heads], *cached])

    whole = prepared(8)
    for heads in (1, 2, 4):
        assert torch.equal(prepared(heads), whole[:, :, :heads])


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("window", [0, 128])
def test_a_sink_takes_its_share_once(window, device, dtype):
    rig = Rig(6, 2, 32, 64, device, dtype)
    layout = rig.layout([(0, 0), (0, 1030), (0, 2100), (0, 2250)], [(1, 0, 5), (2, 1020, 9)])
    qkv, sinks = rig.qkv(18), torch.tensor([-200, 0, 3, 6, 9, 200], device=device, dtype=dtype)
    exact = attention.reference(qkv.double(), rig.exact_cache(), layout, window, sinks.double())
    assert_close(attention.kernel(qkv, rig.cache, layout, window, sinks), exact)
    assert not layout.arrivals.any()


@pytest.mark.parametrize(("size", "page"), [(512, 64), (320, 16), (64, 64)])
def test_wide_heads_attend_in_tiles_that_were_cut_for_a_layer_with_more_kv_heads(size, page, device, half):
    rig = Rig(8, 2, size, page, device, half)
    rig.most_kv_heads = 4
    layout = rig.layout([(0, 40), (0, 1030)], [(1, 30, 70)])
    qkv = rig.qkv(72)
    exact = attention.reference(qkv.double(), rig.exact_cache(), layout, 0)
    assert_close(attention.kernel(qkv, rig.cache, layout, 0), exact)
    assert not layout.arrivals.any()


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


def test_an_fp8_cache_saturates_and_is_read_as_its_reference_reads_it(fp8_device, half):
    rig = Rig(4, 2, 32, 64, fp8_device, half, torch.float8_e4m3fn)
    layout, qkv = rig.layout([(0, 1100)], [(1, 60, 9)]), rig.qkv(10)
    qkv.copy_(saturate(qkv))  # the interpreter's rounding errs
    qkv[0, -3:] = (
        torch.tensor([1000, -1000, torch.inf]) if qkv.is_cuda else torch.tensor([448, -448, torch.inf])
    )
    exact = KVCache(rig.cache.keys.clone(), rig.cache.values.clone(), rig.table)
    rope_and_store.kernel(qkv, rig.cache, layout, None, None)
    rope_and_store.reference(qkv, exact, layout, None, None)
    assert all(torch.equal(ours.float(), one.float()) for ours, one in zip(rig.cache, exact, strict=True))
    ours = attention.kernel(qkv, rig.cache, layout, 0)
    assert_close(ours, attention.reference(qkv.double(), exact, layout, 0))


SHARING = [(0, 1023), (0, 1500), (1, 2100), (2, 2200), (2, 2201), (0, 1024)]
DRAFTS = [(slot, at) for slot, first in enumerate((61, 1022, 2109)) for at in range(first, first + 5)]
"""They cross the end of a page, of a segment, and of a page in a later segment."""


def sharing_rig(heads, kv_heads, size, device, dtype):
    """All three sequences share the first segment, and two also the second."""
    rig = Rig(heads, kv_heads, size, 64, device, dtype)
    rig.table[1:, :16], rig.table[2, 16:32] = rig.table[0, :16], rig.table[1, 16:32]
    return rig


@pytest.mark.parametrize(
    ("decodes", "whole", "last"),
    [
        (
            SHARING,
            [(0, [1, 2, 3, 4]), (0, [5]), (1, [2, 3, 4])],
            [(0, [0]), (1, [1, 5]), (2, [2]), (2, [3, 4])],
        ),
        (
            DRAFTS,
            [(0, [7, 8, 9, 10]), (0, [11, 12, 13, 14]), (1, [10, 11, 12, 13]), (1, [14])],
            [(0, [0, 1, 2, 3]), (0, [4]), (0, [5, 6]), (1, [7, 8, 9]), (2, [10, 11, 12, 13]), (2, [14])],
        ),
    ],
)
def test_spans_that_attend_the_same_pages_form_teams(decodes, whole, last, device, half):
    rig = sharing_rig(8, 2, 32, device, half)
    layout = rig.layout(decodes, padding=2)
    teams, found = form_teams(layout, rig.table, 64, 8, 4), []
    for (segment, size, slot), reach, *members in teams.table[slice(*teams.bounds)].tolist():
        rows, spans, positions = map(list, zip(*members[:size], strict=True))
        assert layout.spans[spans].tolist() == [[row, segment] for row in rows]
        assert positions == [decodes[row][1] for row in rows]
        assert (slot, reach[:2]) == (decodes[rows[0]][0], [min(positions), max(positions)])
        found.append((segment, rows))
    assert (sorted(found[: len(whole)]), sorted(found[len(whole) :])) == (whole, last)


@pytest.mark.parametrize("decodes", [SHARING, DRAFTS])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 8, 128), (24, 4, 256), (24, 1, 64)])
def test_a_row_has_the_same_bits_in_a_team_as_alone(heads, kv_heads, size, decodes, hopper, half):
    rig, count = sharing_rig(heads, kv_heads, size, hopper, half), len(decodes)
    layout, qkv = rig.layout(decodes, padding=2), rig.qkv(count + 2)
    together, again = (attention(qkv, rig.cache, layout, 0)[:count] for _ in range(2))
    assert_close(together, attention.reference(qkv.double(), rig.exact_cache(), layout, 0)[:count])
    alone = [
        attention(qkv[row : row + 1], rig.cache, rig.layout([one]), 0) for row, one in enumerate(decodes)
    ]
    assert torch.equal(together, torch.cat(alone))
    assert torch.equal(together, again)


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(8, 2, 128), (6, 1, 256), (1, 1, 64)])
def test_long_rows_that_share_a_prefix_decode_to_the_bits_of_a_prefill(heads, kv_heads, size, count, hopper):
    """They have more segments than a merge reads at once, and 20 fill several of its groups of rows."""
    rig = Rig(heads, kv_heads, size, 64, hopper, torch.bfloat16, slots=count, longest=18 * SEGMENT)
    rig.table[1:, :144] = rig.table[0, :144]
    decodes, qkv = [(slot, 18 * SEGMENT - 1 - 450 * slot) for slot in range(count)], rig.qkv(count)
    prefilled = attention(qkv, rig.cache, rig.layout(chunks=[(*one, 1) for one in decodes]), 0)
    assert torch.equal(attention(qkv, rig.cache, rig.layout(decodes), 0), prefilled)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page", "window"),
    [
        (32, 8, 128, 64, 0),
        (24, 4, 256, 64, 0),
        (24, 4, 256, 32, 0),
        (24, 1, 64, 64, 0),
        (16, 8, 128, 128, 0),
        (9, 3, 64, 16, 0),
        (28, 4, 128, 64, 1100),
        (16, 8, 256, 64, 1024),
        (16, 2, 512, 64, 0),
    ],
)
def test_a_token_gets_the_same_bits_by_decode_and_in_any_chunk(heads, kv_heads, size, page, window, gpu):
    assert_the_same_bits(Rig(heads, kv_heads, size, page, gpu, torch.bfloat16), window)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 8, 128), (24, 4, 256)])
def test_so_it_does_from_an_fp8_cache(heads, kv_heads, size, hopper):
    assert_the_same_bits(Rig(heads, kv_heads, size, 64, hopper, torch.bfloat16, torch.float8_e4m3fn), 0)


@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), [(16, 8, 256, 1024), (16, 2, 512, 0)])
def test_so_it_does_from_an_fp8_cache_of_gemmas_shapes(heads, kv_heads, size, window, hopper):
    assert_the_same_bits(Rig(heads, kv_heads, size, 64, hopper, torch.bfloat16, torch.float8_e4m3fn), window)


@pytest.mark.parametrize("window", [0, 128])
def test_so_it_does_with_sinks(window, gpu):
    rig = Rig(64, 8, 64, 64, gpu, torch.bfloat16)
    assert_the_same_bits(rig, window, 4 * torch.randn(64, device=gpu, dtype=rig.dtype))


def assert_the_same_bits(rig, window, sinks=None):
    qkv = rig.qkv(LONGEST)
    whole = attention(qkv, rig.cache, rig.layout(chunks=[(1, 0, LONGEST)]), window, sinks)
    decoded = attention(qkv, rig.cache, rig.layout([(1, at) for at in range(LONGEST)]), window, sinks)
    assert torch.equal(decoded, whole)
    for start, length in [(7, 1500), (1019, 9), (2047, 200)]:
        chunk = attention(
            qkv[start : start + length], rig.cache, rig.layout(chunks=[(1, start, length)]), window, sinks
        )
        assert torch.equal(chunk, whole[start : start + length])
