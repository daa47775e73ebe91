"""Latent attention and its indexer against their references, and decode against prefill."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.test_attention import LONGEST, SLOTS, Rig
from tests.kernels.test_layers import assert_close
from tokenbus.kernels.backend import gpu_of
from tokenbus.kernels.gemm.lora import Groups, group_rows
from tokenbus.kernels.latent import attention, indexer
from tokenbus.kernels.latent.attention import Queries, latent_attention
from tokenbus.kernels.latent.head_matmul import add_head_update, head_matmul
from tokenbus.kernels.latent.indexer import choose_keys
from tokenbus.kernels.latent.rope import Rope
from tokenbus.kernels.latent.store import LayerNorm, store_index_keys, store_latents
from tokenbus.kernels.layout import LatentCache

FP8 = torch.float8_e4m3fn


class LatentRig(Rig):
    def __init__(
        self,
        heads,
        rank,
        rotary,
        page,
        device,
        dtype,
        cache_dtype=None,
        index_size=0,
        slots=SLOTS,
        longest=LONGEST,
    ):
        self.heads, self.kv_heads, self.size, self.rotary = heads, 1, rank, rotary
        self.most_kv_heads = 1
        self.device, self.dtype, blocks = device, dtype, slots * longest // page
        self.table = torch.randperm(blocks, device=device).int().view(slots, -1)
        pages = (
            self.random(blocks, page, size).to(cache_dtype or dtype) for size in (rank + rotary, index_size)
        )
        self.cache = LatentCache(*pages, self.table)
        turns = 7 * torch.rand(longest, rotary // 2, device=device)
        self.rope = Rope(torch.cat([turns.cos(), turns.sin()], 1), interleaved=True)
        self.scale = 2 / (rank + rotary) ** 0.5

    def random(self, *shape):
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def queries(self, rows):
        return Queries(
            self.random(rows, self.heads, self.size),
            self.random(rows, self.heads, 16 + self.rotary)[..., 16:],
        )

    def exact_cache(self):
        return LatentCache(self.cache.latents.double(), self.cache.index_keys.double(), self.table)

    def attend(self, queries, layout, chosen=None):
        return latent_attention.kernel(queries, self.cache, layout, self.rope, self.scale, chosen)


@pytest.mark.parametrize("rows", [3, 70, 300])
def test_each_head_is_multiplied_by_its_own_matrix(rows, device, dtype):
    x = torch.randn(rows, 3, 200, device=device, dtype=dtype)[..., :136]
    weight = torch.randn(3, 40, 136, device=device, dtype=dtype) / 12
    assert_close(head_matmul.kernel(x, weight), torch.einsum("rhk,hnk->rhn", x.double(), weight.double()))


def test_each_row_gets_its_own_adapters_update_by_head(device, dtype):
    x, out = (torch.randn(300, 2, size, device=device, dtype=dtype) for size in (40, 72))
    a = torch.randn(2, 2, 40, 16, device=device, dtype=dtype).mT / 6
    b = (torch.randn(2, 1, 72, 16, device=device, dtype=dtype) / 4).expand(-1, 2, -1, -1)
    places, exact, few = torch.randint(-1, 2, [300], dtype=torch.int32), out.double(), out[:9].clone()
    groups, few_groups = (
        Groups(torch.from_numpy(group_rows(places[:rows].numpy(), 2)).to(device)) for rows in (300, 9)
    )
    add_head_update.kernel(x, a, b, groups, out)
    add_head_update.kernel(x[:9], a, b, few_groups, few)
    add_head_update.reference(x.double(), a.double(), b.double(), groups, exact)
    assert_close(out, exact)
    assert device.type == "cpu" or torch.equal(few, out[:9])


@pytest.mark.parametrize(("interleaved", "normed"), [(True, True), (False, False)])
def test_the_cache_writes_match_their_references(interleaved, normed, device, dtype):
    rig = LatentRig(1, 48, 12, 16, device, dtype, index_size=24)
    layout, rope = rig.layout([(2, 1500)], [(0, 14, 5)], padding=2), Rope(rig.rope.angles, interleaved)
    projected, keys, exact = rig.random(8, 72 + 48 + 12), rig.random(8, 30)[:, :24], rig.exact_cache()
    projected[0, -1] = torch.inf
    norms, key_norm = (rig.random(48), rig.random(72) if normed else None), rig.random(2, 24)
    query = store_latents.kernel(projected, rig.cache, layout, rope, *norms)
    store_index_keys.kernel(keys, rig.cache, layout, rope, LayerNorm(*key_norm))
    wide_norms = (norm if norm is None else norm.double() for norm in norms)
    assert_close(query, store_latents.reference(projected.double(), exact, layout, rope, *wide_norms))
    store_index_keys.reference(keys.double(), exact, layout, rope, LayerNorm(*key_norm.double()))
    assert_close(rig.cache.latents, exact.latents)
    assert_close(rig.cache.index_keys, exact.index_keys)
    assert rig.cache.latents.isfinite().all()


@pytest.mark.parametrize(
    ("heads", "page", "count", "cache_dtype"), [(20, 64, 0, None), (3, 16, 0, FP8), (3, 64, 1040, None)]
)
def test_attention_matches_its_reference_on_a_mixed_step(heads, page, count, cache_dtype, device, half):
    rig = LatentRig(heads, 48, 16, page, device, half, cache_dtype)
    layout = rig.layout([(0, 0), (1, 1023), (2, 2100)], [(0, 5, 7), (1, 1023, 2)], padding=2)
    queries, chosen = rig.queries(len(layout.slots)), None
    if count:
        chosen = torch.randint(SLOTS * LONGEST, (len(layout.slots), count), device=device, dtype=torch.int32)
        chosen[0, 1:] = -(2**30)
    wide = Queries(*(part.double() for part in queries))
    exact = latent_attention.reference(wide, rig.exact_cache(), layout, rig.rope, rig.scale, chosen)
    assert_close(rig.attend(queries, layout, chosen)[:-2], exact[:-2])


@pytest.mark.parametrize(("count", "page", "room"), [(24, 16, 2**25), (1100, 128, 1)])
def test_the_indexer_chooses_as_its_reference_does_ties_included(
    count, page, room, device, half, monkeypatch
):
    monkeypatch.setattr(indexer, "PREFILL_SCORES", room)
    rig = LatentRig(1, 16, 8, page, device, half, index_size=24)
    # Small whole numbers and quarter turns, so that every score is exact and many are equal.
    rig.cache.index_keys.round_()
    rope = Rope(torch.eye(2, device=device)[torch.randint(2, (LONGEST, 4))].mT.flatten(1), interleaved=True)
    layout = rig.layout([(0, 3), (1, count), (2, 2100)], [(0, count - 2, 4), (1, 1500, 2)], padding=2)
    queries, weights = rig.random(11, 3, 24).round(), rig.random(11, 8).round()[:, 5:]
    weights[-3] = -0.0
    ours = choose_keys.kernel(queries, weights, rig.cache, layout, rope, count)
    exact = choose_keys.reference(queries.double(), weights.double(), rig.exact_cache(), layout, rope, count)
    for row, position in enumerate(layout.positions[:-2].tolist()):
        assert torch.equal(ours[row, : position + 1], exact[row, : position + 1]), row
    assert not layout.arrivals.any()


def test_a_row_of_nan_still_chooses_its_own_positions(device, half):
    rig = LatentRig(1, 16, 8, 16, device, half, index_size=16)
    queries = rig.random(1, 2, 16)
    [chosen] = choose_keys.kernel(
        queries, queries[:, 0, :2] * torch.nan, rig.cache, rig.layout([(1, 99)]), rig.rope, 20
    )
    assert len(chosen.unique()) == 20
    assert torch.isin(chosen // 16, rig.table[1, :7]).all()


@pytest.mark.parametrize(
    ("heads", "count", "page", "cache_dtype"),
    [(20, 0, 64, None), (20, 0, 16, FP8), (128, 0, 64, None), (64, 2048, 64, None), (64, 2048, 64, FP8)],
)
@pytest.mark.parametrize("portable", [False, True], ids=["native", "portable"])
def test_a_token_gets_the_same_bits_from_decode_and_from_any_chunk(
    portable, heads, count, page, cache_dtype, gpu, monkeypatch
):
    if portable:
        monkeypatch.setattr(attention, "gpu_of", lambda device: replace(gpu_of(device), runs_gluon=False))
    length = 3200
    rig = LatentRig(heads, 512, 64, page, gpu, torch.bfloat16, cache_dtype, index_size=128, longest=length)
    queries, index_queries, weights = rig.queries(length), rig.random(length, 32, 128), rig.random(length, 32)

    def attend(positions, layout, op="kernel"):
        chosen = None
        if count:
            chosen = choose_keys(
                index_queries[positions], weights[positions], rig.cache, layout, rig.rope, count
            )
        some = Queries(*(part[positions] for part in queries))
        return getattr(latent_attention, op)(some, rig.cache, layout, rig.rope, rig.scale, chosen)

    whole = attend(slice(None), rig.layout(chunks=[(1, 0, length)]))
    decodes = [0, 1, 63, 64, 1023, 1024, 2047, 2048, 2049, 3071, 3199]
    positions, layout = (
        [*decodes, *range(2037, 2300)],
        rig.layout([(1, at) for at in decodes], [(1, 2037, 263)]),
    )
    assert torch.equal(attend(positions, layout), whole[positions])
    assert_close(whole[positions], attend(positions, layout, "reference").double())
