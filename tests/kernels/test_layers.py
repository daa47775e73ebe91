"""The matmul and norm kernels against their references."""

import pytest
import torch

from tokenbus.kernels.gemm.cpu import Halves, cpu_has_bfloat16, pack
from tokenbus.kernels.gemm.matmul import Epilogue, matmul
from tokenbus.kernels.norm import add_normed, rms_norm

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_close(ours, exact):
    tolerance = TOLERANCE[ours.dtype]
    if (ours.shape, exact.dtype) == (exact.shape, torch.float64) and ours.numel() > 2**20:
        differing = ours != exact  # Of a whole cache, a step changes very little.
        ours, exact = ours[differing], exact[differing]
    torch.testing.assert_close(ours.double(), exact, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("epilogue", Epilogue)
@pytest.mark.parametrize(("rows", "has_bias"), [(1, False), (37, True), (1100, False)])
def test_matmul_matches_its_reference_on_ragged_shapes(rows, has_bias, epilogue, device, dtype):
    columns, depth = 272, 328 if rows < 1000 else 136
    x = torch.randn(rows, depth, device=device, dtype=dtype)
    weight = torch.randn(columns, depth, device=device, dtype=dtype) / depth**0.5
    bias = torch.randn(columns, device=device, dtype=dtype) if has_bias else None
    out = torch.randn(rows, epilogue.columns(columns), device=device, dtype=dtype)
    exact = out.to(torch.float64, copy=True)
    matmul.kernel(x, weight, out, bias, epilogue)
    matmul.reference(x.double(), weight.double(), exact, bias.double() if has_bias else None, epilogue)
    assert_close(out, exact)


@pytest.mark.parametrize("epilogue", Epilogue)
@pytest.mark.parametrize("columns", [1024, 4096, 6144, 24576])
def test_a_matmul_row_has_the_same_bits_in_any_batch(columns, epilogue, gpu):
    x = torch.randn(4096, 1024, device=gpu, dtype=torch.bfloat16)
    weight = torch.randn(columns, 1024, device=gpu, dtype=torch.bfloat16) / 32

    def product(rows):
        out = x.new_ones(rows, epilogue.columns(columns))
        matmul(x[-rows:], weight, out, None, epilogue)
        return out

    whole = product(len(x))
    for rows in (1, 16, 32, 64, 128, 256, 512, 1024):
        assert torch.equal(product(rows), whole[-rows:]), rows


@pytest.mark.parametrize("epilogue", Epilogue)
@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float32])
def test_a_weight_packed_for_the_cpu_gives_the_same_product(kind, rows, epilogue):
    x, bias = torch.randn(rows, 328, dtype=kind), torch.randn(272, dtype=kind)
    weight = (torch.randn(272, 328) / 32).bfloat16().to(kind)
    out = x.new_ones(rows, epilogue.columns(272))
    exact = out.double()
    matmul(x, pack(weight), out, bias, epilogue)
    matmul(x.double(), weight.double(), exact, bias.double(), epilogue)
    assert_close(out, exact)


@pytest.mark.parametrize("native", [False, True])
def test_avx512_alone_does_not_count_as_bfloat16(native, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert cpu_has_bfloat16() == native


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="needs FBGEMM")
@pytest.mark.parametrize(("value", "fits"), [(0.5, True), (1e-9, True), (0.1, False), (2.0**17, False)])
def test_float32_weights_are_halved_only_if_that_changes_none(value, fits):
    weight = torch.randn(300, 16).bfloat16().float()
    weight[0, 0] = 1 + 2**-10  # from float16, and too fine for our own kernel's bfloat16
    weight[-1, -1] = value
    assert isinstance(pack(weight), Halves) == fits


@pytest.mark.parametrize("scale", [0, 1e-4, 30])
def test_the_norm_reference_is_pytorchs_norm(scale):
    x, weight = scale * torch.randn(5, 576, dtype=torch.float64), torch.randn(576, dtype=torch.float64)
    torch.testing.assert_close(rms_norm(x, weight, 1e-5), torch.rms_norm(x, [576], weight, 1e-5))


@pytest.mark.parametrize("width", [64, 576, 4096])
def test_norm_matches_its_reference(width, device, dtype):
    x, weight = (
        3 * torch.randn(5, width, device=device, dtype=dtype),
        torch.randn(width, device=device, dtype=dtype),
    )
    assert_close(rms_norm.kernel(x, weight, 1e-5), rms_norm.reference(x.double(), weight.double(), 1e-5))


def test_adding_a_norm_matches_its_reference(device, dtype):
    (residual, x), weight = (
        3 * torch.randn(2, 5, 576, device=device, dtype=dtype),
        torch.randn(576, device=device),
    )
    exact = residual.double()
    add_normed.kernel(residual, x, weight, 1e-5, 0.6)
    add_normed.reference(exact, x.double(), weight.double(), 1e-5, 0.6)
    assert_close(residual, exact)
