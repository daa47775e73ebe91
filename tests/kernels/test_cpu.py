"""The kernels in C against their references in float64, and how they are built."""

import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import tokenbus.kernels.cpu.ops  # noqa: F401 (switches the kernels on)
from tests.kernels.test_attention import LONGEST, Rig
from tests.kernels.test_layers import assert_close
from tests.kernels.test_sampling import draw
from tokenbus.kernels.attention.paged import attention
from tokenbus.kernels.attention.rope import HeadNorm, rope_and_store
from tokenbus.kernels.cpu.library import library_for, start_build
from tokenbus.kernels.gemm.cpu import Panels, pack, swiglu
from tokenbus.kernels.gemm.matmul import Epilogue, matmul
from tokenbus.kernels.norm import rms_norm
from tokenbus.kernels.sampling.gumbel import sample

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

CPU = torch.device("cpu")
COMPILERS = ["gcc", *(["gcc -mno-avx512f", "gcc -mno-avx"] if platform.machine() == "x86_64" else [])]


def forget_builds():
    start_build.cache_clear()
    library_for.cache_clear()


@pytest.fixture
def fresh(monkeypatch):
    """The test's environment decides which library is loaded."""
    forget_builds()
    yield monkeypatch
    forget_builds()


@pytest.fixture(scope="module", params=COMPILERS)
def instructions(request):
    """This processor's vectors, and the narrower ones of others, on several threads."""
    with mock.patch.dict("os.environ", CC=request.param), mock.patch("torch.get_num_threads", return_value=4):
        forget_builds()
        yield
    forget_builds()


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request, instructions):
    return request.param


def in_c(op, *arguments):
    with mock.patch.object(op, "reference", side_effect=AssertionError("the kernel declined")):
        return op(*arguments)


@pytest.mark.parametrize("epilogue", [Epilogue.STORE, Epilogue.ADD])
def test_a_product_matches_its_reference_on_ragged_shapes(epilogue, dtype):
    weight, bias = (torch.randn(138, 74) / 8).bfloat16().to(dtype), torch.randn(138, dtype=dtype)
    panels = Panels.of(weight, library_for(dtype))
    for rows in (*range(1, 8), 203):
        x = torch.randn(rows, 74, dtype=dtype)
        out = torch.randn(rows + 1, 138, dtype=dtype)
        exact = out.double()
        in_c(matmul, x, panels, out[:rows], bias, epilogue)
        matmul.reference(x.double(), weight.double(), exact[:rows], bias.double(), epilogue)
        assert_close(out, exact)


def test_loops_from_several_threads_each_do_every_item_once(instructions):
    """Sums of ones are exact, so a panel that was lost, repeated or late would show."""
    panels = Panels.of(torch.ones(1000, 256), library_for(torch.float32))

    def count(rows):
        x, out = torch.ones(rows, 256), torch.zeros(rows, 1000)
        for done in range(1, 300):
            matmul(x, panels, out, None, Epilogue.ADD)
            assert (out == 256 * done).all()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(count, [1, 2, 100, 7]))


def test_logits_are_not_rounded_to_16_bits(dtype):
    x, weight = torch.randn(3, 64, dtype=dtype), torch.randn(50, 64).bfloat16().to(dtype)
    in_c(matmul, x, Panels.of(weight, library_for(dtype)), out := torch.empty(3, 50), None, Epilogue.STORE)
    assert_close(out, x.double() @ weight.double().T)


def test_the_gate_is_right_over_the_whole_range_of_floats(dtype):
    gates = torch.cat([torch.linspace(-100, 100, 2001), torch.tensor([-1e9, 1e30, torch.nan])])
    product = torch.stack([gates, torch.randn_like(gates)], 1).view(12, -1).to(dtype)
    exact = torch.nn.functional.silu(product[:, ::2].double()) * product[:, 1::2]
    ours, tolerance = swiglu(product, torch.empty_like(exact, dtype=dtype)), 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours.double(), exact, rtol=tolerance, atol=1e-25, equal_nan=True)


@pytest.mark.parametrize(
    ("value", "depth", "fits"), [(2.0**-100, 16, True), (0.1, 16, False), (1, 15, False)]
)
def test_weights_go_in_panels_only_if_that_changes_none(value, depth, fits):
    weight = torch.randn(300, depth).bfloat16().float()
    weight[-1, -1] = value
    assert isinstance(pack(weight), Panels) == fits


@pytest.mark.parametrize(("rows", "scale"), [(1, 0), (5, 1e-4), (70, 30)])
def test_the_norm_matches_its_reference(rows, scale, dtype):
    x, weight = scale * torch.randn(rows, 203, dtype=dtype), torch.randn(203, dtype=dtype)
    assert_close(in_c(rms_norm, x, weight, 1e-5), rms_norm.reference(x.double(), weight.double(), 1e-5))


@pytest.mark.parametrize(
    ("size", "rotates", "normalizes"), [(64, True, True), (22, True, False), (32, False, False)]
)
def test_rope_and_the_cache_write_match_their_reference(size, rotates, normalizes, dtype):
    rig = Rig(9, 3, size, 16, CPU, dtype)
    layout, qkv = rig.layout([(2, 1500)], [(0, 14, 40)], padding=2), rig.qkv(43)
    qkv[0, -1] = torch.inf
    angles, scales = torch.rand(LONGEST, size) if rotates else None, torch.rand(2, size, dtype=dtype)
    exact_qkv, exact_cache = qkv.double(), rig.exact_cache()
    in_c(rope_and_store, qkv, rig.cache, layout, angles, HeadNorm(*scales, 1e-6) if normalizes else None)
    rope_and_store.reference(
        exact_qkv, exact_cache, layout, angles, HeadNorm(*scales.double(), 1e-6) if normalizes else None
    )
    assert_close(qkv[:-2, : 9 * size], exact_qkv[:-2, : 9 * size])
    assert_close(rig.cache.keys, exact_cache.keys)
    assert_close(rig.cache.values, exact_cache.values)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page", "window"),
    [(7, 1, 128, 64, 0), (9, 3, 48, 16, 0), (2, 2, 32, 16, 100), (6, 2, 10, 16, 0)],
)
def test_attention_matches_its_reference(heads, kv_heads, size, page, window, dtype):
    rig, decodes = Rig(heads, kv_heads, size, page, CPU, dtype), [(0, 0), (1, 15), (1, 16), (2, 2100)]
    for chunks in ([], [(1, 17, 70), (0, 1010, 45)]):
        layout = rig.layout(decodes, chunks, padding=len(chunks))
        qkv, real = 4 * rig.qkv(len(layout.slots)), layout.slots >= 0
        declines = chunks or size % library_for(dtype).lanes
        ours = (
            attention(qkv, rig.cache, layout, window)
            if declines
            else in_c(attention, qkv, rig.cache, layout, window)
        )
        assert_close(ours[real], attention.reference(qkv.double(), rig.exact_cache(), layout, window)[real])


def test_a_sink_takes_its_share(dtype):
    rig, sinks = Rig(6, 1, 32, 16, CPU, dtype), torch.tensor([-200, 0, 3, 6, 9, 200], dtype=dtype)
    for chunks in ([], [(1, 5, 20)]):
        layout = rig.layout([(0, 0), (2, 300)], chunks)
        qkv = rig.qkv(len(layout.slots))
        exact = attention.reference(qkv.double(), rig.exact_cache(), layout, 128, sinks.double())
        assert_close(attention(qkv, rig.cache, layout, 128, sinks), exact)


@pytest.mark.parametrize("filtered", [False, True])
def test_the_draw_gives_the_references_tokens(filtered, instructions):
    count = 400
    logits = 3 * torch.randn(count, 1001)
    logits[0], logits[1], logits[2, ::2], logits[3, 5:7] = -torch.inf, torch.nan, torch.nan, 1e9
    logits[4:24, -1], logits[24:44, 500] = torch.nan, torch.inf
    slots, positions = torch.randperm(count).int(), torch.randint(5000, [count]).int()
    slots[-2:] = -1
    temperatures = torch.tensor([0, 0.6, 1, 50] * (count // 4))
    seeds, cutoffs = torch.randint(-(2**63), 2**63 - 1, [count]), torch.randn(count) if filtered else None
    arguments = logits, slots, positions, temperatures, seeds, cutoffs
    drawn = draw(lambda *given: in_c(sample, *given), *arguments)
    assert torch.equal(drawn[:-2], draw(sample.reference, *arguments)[:-2])


def check_a_layer():
    x, weight, out = torch.randn(3, 16), torch.randn(8, 16).bfloat16().float(), torch.empty(3, 8)
    matmul(rms_norm(x, torch.ones(16), 0.0), pack(weight), out, None, Epilogue.STORE)
    assert_close(out, torch.nn.functional.rms_norm(x.double(), [16], eps=0) @ weight.double().T)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "gcc -Dfloats=", "true", "'"])
def test_the_references_serve_when_the_build_fails(compiler, fresh, tmp_path, caplog):
    fresh.setenv("CC", compiler)
    fresh.setenv("XDG_CACHE_HOME", str(tmp_path))
    fresh.setattr("tokenbus.kernels.cpu.library._failures", [])
    check_a_layer()
    assert library_for(torch.float32) is library_for(torch.bfloat16) is None
    assert caplog.text.count("Cannot build") == 1
    assert not list(tmp_path.glob("tokenbus/kernels/*"))


def test_a_build_is_kept_and_is_redone_if_it_is_damaged(fresh, tmp_path):
    fresh.setenv("XDG_CACHE_HOME", str(tmp_path))
    check_a_layer()
    [kept] = tmp_path.glob("tokenbus/kernels/*")
    built = kept.stat().st_ino

    fresh.setenv("XDG_CACHE_HOME", str(tmp_path / "damaged"))
    (damaged := tmp_path / "damaged" / kept.relative_to(tmp_path)).parent.mkdir(parents=True)
    damaged.write_text("not a library")
    forget_builds()
    check_a_layer()
    assert damaged.read_bytes().startswith(b"\x7fELF")

    fresh.setenv("XDG_CACHE_HOME", str(tmp_path))
    forget_builds()
    check_a_layer()
    assert kept.stat().st_ino == built


def test_the_kernels_are_built_without_a_cache_folder(fresh):
    fresh.setenv("XDG_CACHE_HOME", "/dev/null")
    check_a_layer()
    assert library_for(torch.float32)
