"""Rounding to FP8, and the product of FP8 by FP8, against their references."""

import pytest
import torch

from tests.kernels.test_layers import assert_close
from tokenbus.kernels.gemm.fp8 import dequantize
from tokenbus.kernels.gemm.matmul import Epilogue
from tokenbus.kernels.gemm.rounding import as_rounded, norm_and_round, round_rows
from tokenbus.kernels.gemm.scaled_matmul import BlockFp8, scaled_matmul
from tokenbus.kernels.norm import rms_norm


def random_parts(rows, depth, device):
    """Codes, and scales that differ from block to block and between even and odd rows."""
    codes = (100 * torch.randn(rows, depth, device=device)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.25 + torch.rand(rows // 128, 1, 2, depth // 128, device=device)) / (100 * depth**0.5)
    return codes.view(torch.int8), scales.expand(-1, 64, -1, -1).flatten(0, 2)


def random_blocks(rows, depth, device):
    return BlockFp8.of(*random_parts(rows, depth, device))


def uneven(rows, depth, device, dtype):
    """Each block of each row has a size of its own, so that a scale in the wrong place shows."""
    sizes = 0.1 + torch.rand(rows, depth // 128, device=device)
    return (torch.randn(rows, depth, device=device) * sizes.repeat_interleave(128, 1)).to(dtype)


def assert_same(ours, exact):
    """The interpreter errs where a value rounds up to a power of two, as a few in a hundred do."""
    assert torch.equal(ours.scales, exact.scales)
    differ = ours.codes.view(torch.int8) != exact.codes.view(torch.int8)
    assert differ.float().mean() <= (0 if ours.is_cuda else 0.05)


def test_rounding_keeps_zeros_and_errs_by_half_a_step_at_most():
    x = torch.randn(5, 300) * torch.logspace(-6, 3, 300)
    x[2, 128:256] = 0
    rounded = round_rows(x)
    smallest_step = rounded.scales.T.repeat_interleave(128, 1)[:, :300] * 2.0**-9
    assert ((rounded.widen(x.dtype) - x).abs() <= torch.maximum(x.abs() / 16, smallest_step / 2)).all()
    assert not rounded.widen(x.dtype)[2, 128:256].any()


def test_the_rounding_kernel_gives_its_references_bits(fp8_device, half):
    x = uneven(37, 384, fp8_device, half)
    x[2, 128:256] = 0
    assert_same(round_rows.kernel(x), round_rows.reference(x))


def test_the_norm_that_rounds_does_what_the_two_would(fp8_device, half):
    x, weight = uneven(5, 384, fp8_device, half), 1 + torch.rand(384, device=fp8_device)
    ours = norm_and_round.kernel(x, weight, 1e-6)
    assert_close(ours, rms_norm.reference(x.double(), weight.double(), 1e-6))
    assert as_rounded(ours) is ours.rounded
    assert_same(ours.rounded, round_rows.reference(ours))
    assert_same(as_rounded(ours * 2), round_rows.reference(ours * 2))


def test_only_whole_blocks_with_shared_scales_take_this_form():
    codes, scales = random_parts(384, 256, "cpu")
    assert torch.equal(
        BlockFp8.of(codes, scales).widen(torch.float32), dequantize(codes, scales, torch.float32)
    )
    assert BlockFp8.of(codes[:, :128], scales[:, :1]).scales.stride() == (12, 1)  # as a descriptor needs
    assert BlockFp8.of(codes[:320], scales[:320]) is None
    assert BlockFp8.of(codes[:, :192], scales) is None
    assert BlockFp8.of(codes, scales, experts=2) is None
    assert BlockFp8.of(codes, scales.roll(64, 0)) is None


@pytest.mark.parametrize("epilogue", Epilogue)
@pytest.mark.parametrize(("rows", "has_bias"), [(1, False), (21, True), (150, False), (4100, True)])
def test_it_matches_its_reference(rows, has_bias, epilogue, hopper, half):
    columns, depth = 1024, 640
    x, weight = round_rows(uneven(rows, depth, hopper, half)), random_blocks(columns, depth, hopper)
    bias = torch.randn(columns, device=hopper, dtype=half) if has_bias else None
    out = torch.randn(rows + 1, epilogue.columns(columns), device=hopper, dtype=half)
    exact = out.double()
    scaled_matmul.kernel(x, weight, out[:rows], bias, epilogue)
    scaled_matmul.reference(x, weight, exact[:rows], bias, epilogue)
    assert_close(out, exact)


@pytest.mark.parametrize("epilogue", Epilogue)
@pytest.mark.parametrize("columns", [1024, 12288])
def test_a_row_has_the_same_bits_in_any_batch(columns, epilogue, hopper, half):
    x, weight = uneven(4096, 2304, hopper, half), random_blocks(columns, 2304, hopper)
    batches = [x[-rows:] for rows in (4096, 1, 16, 32, 64, 128, 192, 256, 1024, 2048)]
    outs = [x.new_ones(len(batch), epilogue.columns(columns)) for batch in batches]
    for batch, out in zip(batches, outs, strict=True):
        scaled_matmul(round_rows(batch), weight, out, None, epilogue)
        assert torch.equal(out, outs[0][-len(out) :]), len(out)
