"""The LoRA kernels and their references against each row's own dense update."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.activations import ACT2FN

from tests.kernels.test_layers import assert_close
from tokenbus.kernels.gemm import lora
from tokenbus.kernels.gemm.lora import BASE, Groups, Update, add_update, gated_update, group_rows
from tokenbus.kernels.gemm.matmul import Epilogue, matmul

PLACES = 3


def make_update(sizes, rank, depth, device, dtype):
    """The second layer of two, as the places of a real one are not adjacent either."""
    a = torch.randn(PLACES, 2, len(sizes), rank, depth, device=device) / depth**0.5
    b = torch.randn(PLACES, 2, sum(sizes), rank, device=device) / rank**0.5 / 2
    return Update(a.to(dtype)[:, 1], b.to(dtype)[:, 1], sizes)


def make_places(rows):
    return np.random.default_rng(rows).integers(BASE, PLACES, rows, np.int32)


def groups_of(places, device):
    return Groups(torch.from_numpy(group_rows(places, PLACES)).to(device))


def exact_update(x, update, places, part_of):
    dense = torch.einsum("pcr,pcrk->pck", update.b.double(), update.a.double()[:, part_of])
    return torch.stack(
        [dense[at] @ row * (at != BASE) for row, at in zip(x.double(), places.tolist(), strict=True)]
    )


@given(st.integers(1, 600), st.integers(1, 9), st.integers(0, 99))
def test_tiles_hold_every_row_once_under_its_place(rows, count, seed):
    places = np.random.default_rng(seed).integers(BASE, count, rows, np.int32)
    tiles = group_rows(places, count)
    held = sorted((row, tile[0]) for tile in tiles.tolist() for row in tile[1:] if row != BASE)
    assert held == list(enumerate(places.tolist()))
    assert all(tile[1] != BASE or set(tile) == {BASE} for tile in tiles.tolist())


@pytest.mark.parametrize(
    ("rows", "sizes", "rank", "depth"),
    [(1, (40,), 16, 72), (37, (200, 40, 40), 32, 1096), (270, (72,), 16, 1096)],
)
def test_each_row_gets_its_own_update(rows, sizes, rank, depth, device, dtype, monkeypatch):
    monkeypatch.setattr(lora, "MANY_ROWS", 256)
    update, places = make_update(sizes, rank, depth, device, dtype), make_places(rows)
    x, before = (torch.randn(rows, width, device=device, dtype=dtype) for width in (depth, sum(sizes)))
    exact = before + exact_update(x, update, places, np.repeat(range(len(sizes)), sizes))
    for apply in (add_update.kernel, add_update.reference):
        out = before.clone()
        apply(x, update, groups_of(places, device), out)
        assert_close(out, exact)
        assert torch.equal(out[places == BASE], before[places == BASE])


@pytest.mark.parametrize("rows", [37, 270])
@pytest.mark.parametrize(
    ("end", "function"), [(Epilogue.SWIGLU, "silu"), (Epilogue.GEGLU, "gelu_pytorch_tanh")]
)
def test_gate_and_up_are_updated_before_the_activation(rows, end, function, device, dtype):
    wide, depth = 136, 72
    update, places = make_update((wide, wide), 16, depth, device, dtype), make_places(rows)
    x = torch.randn(rows, depth, device=device, dtype=dtype)
    weight = torch.randn(2 * wide, depth, device=device, dtype=dtype) / depth**0.5
    product, fused = x.new_empty(rows, 2 * wide, dtype=torch.float32), x.new_empty(rows, wide)
    matmul.kernel(x, weight, product, None, Epilogue.STORE)
    matmul.kernel(x, weight, fused, None, end)
    exact = product + exact_update(x, update, places, np.arange(2 * wide) % 2)
    exact = ACT2FN[function](exact[:, 0::2]) * exact[:, 1::2]
    assert_close(gated_update.reference(x, update, groups_of(places, device), product.clone(), end), exact)
    out = gated_update.kernel(x, update, groups_of(places, device), product, end)
    assert_close(out, exact)
    assert torch.equal(out[places == BASE], fused[places == BASE])


@pytest.mark.parametrize("sizes", [(4096, 1024, 1024), (3072, 3072), (4096,)])
def test_a_row_has_the_same_bits_in_any_batch(sizes, gpu):
    update, places = make_update(sizes, 16, 4096, gpu, torch.bfloat16), make_places(4096)
    x = torch.randn(4096, 4096, device=gpu, dtype=torch.bfloat16)
    before = torch.randn(4096, sum(sizes), device=gpu)

    def result(rows):
        groups = groups_of(places[-rows:], gpu)
        if len(sizes) == 2:
            return gated_update(x[-rows:], update, groups, before[-rows:].clone(), Epilogue.SWIGLU)
        add_update(x[-rows:], update, groups, out := before[-rows:].bfloat16())
        return out

    whole = result(len(x))
    for rows in (1, 16, 64, 256, 384, 2048):
        assert torch.equal(result(rows), whole[-rows:]), rows
