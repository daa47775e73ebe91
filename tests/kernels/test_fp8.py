"""The FP8 matmul against its reference, and against PyTorch's own reading of E4M3."""

import pytest
import torch

from tests.kernels.test_layers import assert_close
from tokenbus.kernels.gemm.fp8 import Fp8
from tokenbus.kernels.gemm.matmul import Epilogue, Tiles, matmul
from tokenbus.kernels.gemm.widening_matmul import launch_widening_matmul, widening_matmul


def random_fp8(rows, depth, device, dtype):
    """Every row and block has a scale of its own."""
    codes = (100 * torch.randn(rows, depth)).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.int8)
    scales = (0.25 + torch.rand(rows, -(-depth // 128))) / (100 * depth**0.5)
    return Fp8.of(codes.to(device), scales.to(device), dtype)


@pytest.mark.parametrize("scale", [2.0**-5, 128.0])
def test_every_code_is_read_exactly_in_every_place(scale, device, dtype):
    finite = torch.tensor(
        [code for code in range(-128, 128) if code & 0x7F != 0x7F] + [0, 0], dtype=torch.int8
    )
    codes = torch.stack([finite.roll(7 * shift) for shift in range(32)], 1).to(device)
    weight = Fp8.of(codes, torch.full((len(codes), 1), scale, device=device), dtype)
    out = torch.empty(32, len(codes), device=device)
    widening_matmul.kernel(torch.eye(32, device=device, dtype=dtype), weight, out, None, Epilogue.STORE)
    exact = scale * codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(out.T, exact)
    assert torch.equal(weight.widen(torch.float32), exact)


@pytest.mark.parametrize("epilogue", Epilogue)
@pytest.mark.parametrize(("rows", "has_bias"), [(1, False), (37, True), (150, False)])
def test_it_matches_its_reference_on_ragged_shapes(rows, has_bias, epilogue, device, dtype):
    columns, depth = 144, 328
    x, weight = (
        torch.randn(rows, depth, device=device, dtype=dtype),
        random_fp8(columns, depth, device, dtype),
    )
    bias = torch.randn(columns, device=device, dtype=dtype) if has_bias else None
    out = torch.randn(rows, epilogue.columns(columns), device=device, dtype=dtype)
    exact = out.to(torch.float64, copy=True)
    widening_matmul.kernel(x, weight, out, bias, epilogue)
    widening_matmul.reference(x.double(), weight, exact, bias.double() if has_bias else None, epilogue)
    assert_close(out, exact)


def test_tiles_cover_more_than_one_band(device, dtype):
    x, weight = torch.randn(170, 32, device=device, dtype=dtype), random_fp8(136, 32, device, dtype)
    out = x.new_zeros(170, 136)
    launch_widening_matmul(x, weight, out, None, Epilogue.ADD, Tiles(16, 64, 32, 4, 3))
    assert_close(out, x.double() @ weight.widen(torch.float64).T)


@pytest.mark.parametrize("epilogue", Epilogue)
@pytest.mark.parametrize("columns", [1024, 12288])
def test_a_row_has_the_same_bits_in_any_batch(columns, epilogue, gpu):
    x = torch.randn(4096, 1024, device=gpu, dtype=torch.bfloat16)
    weight = random_fp8(columns, 1024, gpu, x.dtype)
    batches = [x[-rows:] for rows in (4096, 1, 16, 32, 64, 128, 256, 1024, 2048)]
    outs = [x.new_ones(len(batch), epilogue.columns(columns)) for batch in batches]
    for batch, out in zip(batches, outs, strict=True):
        widening_matmul(batch, weight, out, None, epilogue)
        assert torch.equal(out, outs[0][-len(out) :]), len(out)


def test_no_weight_is_overwritten_while_a_busy_tensor_core_waits_to_read_it(gpu):
    """Two programs with these long products share a multiprocessor. Without the wait, every run differs."""
    x = torch.randn(256, 4096, device=gpu, dtype=torch.bfloat16)
    weight = random_fp8(24576, 4096, gpu, x.dtype)
    expected, out = x.new_empty(2, 256, 12288)
    matmul(x, weight.widen(x.dtype), expected, None, Epilogue.SWIGLU)
    launch_widening_matmul(x, weight, out, None, Epilogue.SWIGLU, Tiles(256, 64, 64, 4, 3))
    assert torch.equal(out, expected)
