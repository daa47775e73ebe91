"""Products with weights in four bits, against their references and against the codes' definitions."""

import pytest
import torch

from tests.kernels.test_layers import assert_close
from tokenbus.kernels.backend import gpu_of
from tokenbus.kernels.gemm.four_bit import FourBit, pack_codes, pack_e2m1
from tokenbus.kernels.gemm.int4_matmul import int4_matmul
from tokenbus.kernels.gemm.matmul import Epilogue, matmul
from tokenbus.kernels.gemm.widening_matmul import widening_matmul

KINDS = {"symmetric": 128, "with zero points": 64, "in small groups": 32, "mxfp4": 32}
"""And the size of each one's groups."""
INTEGERS = list(KINDS)[:3]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_four_bit(kind, rows, depth, device, dtype):
    """A matrix, and its weights in float32."""
    group, size = KINDS[kind], 0.2 * depth**-0.5
    codes, owners = (
        torch.randint(16, (rows, depth), dtype=torch.int16, device=device),
        torch.arange(depth) // group,
    )
    shape, zeros = (int(owners[-1]) + 1, rows), None
    if kind == "mxfp4":
        scales = torch.randint(120, 123, shape, dtype=torch.uint8, device=device)
        values = E2M1.to(device)[codes.int()] * 2.0 ** (scales[owners].T - 127.0)
    else:
        scales = (size * (0.25 + torch.rand(shape, device=device))).to(dtype)
        zeros = None if kind == "symmetric" else torch.randint(16, shape, dtype=torch.int16, device=device)
        values = (codes - (8 if zeros is None else zeros[owners].T)) * scales[owners].T
    pack = pack_e2m1 if kind == "mxfp4" else pack_codes
    return FourBit(pack(codes.byte()), scales, zeros, depth, group), values.float()


def check_every_weight(multiply, kind, device, dtype):
    weight, values = random_four_bit(kind, 64, 328, device, dtype)
    for inputs in torch.eye(328, device=device, dtype=dtype).split(128):
        out = torch.empty(len(inputs), 64, device=device)
        multiply(inputs, weight, out, None, Epilogue.STORE)
        assert torch.equal(out, values.T[inputs.argmax(1)])
    assert torch.equal(weight.widen(torch.float32), values)


@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_is_read_exactly(kind, device, dtype):
    check_every_weight(widening_matmul.kernel, kind, device, dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu_it_is_also_exact_in_float16(kind, gpu):
    check_every_weight(widening_matmul if kind == "mxfp4" else int4_matmul, kind, gpu, torch.float16)


@pytest.mark.parametrize("epilogue", [Epilogue.ADD, Epilogue.SWIGLU])
@pytest.mark.parametrize(
    ("rows", "columns", "kind"), [(1, 192, INTEGERS[0]), (37, 128, INTEGERS[1]), (150, 136, INTEGERS[2])]
)
def test_it_matches_its_reference_on_ragged_shapes(rows, columns, kind, epilogue, device, dtype):
    x, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in [(rows, 584), columns])
    weight = random_four_bit(kind, columns, 584, device, dtype)[0]
    out = torch.randn(rows, epilogue.columns(columns), device=device, dtype=dtype)
    exact = out.to(torch.float64, copy=True)
    int4_matmul.kernel(x, weight, out, bias, epilogue)
    int4_matmul.reference(x.double(), weight, exact, bias.double(), epilogue)
    assert_close(out, exact)


@pytest.mark.parametrize("kind", INTEGERS)
@pytest.mark.parametrize(("columns", "epilogue"), [(1024, Epilogue.ADD), (24576, Epilogue.SWIGLU)])
def test_a_row_has_the_same_bits_in_any_batch(columns, epilogue, kind, gpu):
    """On Hopper they are the dense product's. Before it, Triton adds the inputs in another order."""
    x = torch.randn(2048, 4096, device=gpu, dtype=torch.bfloat16)
    weight, values = random_four_bit(kind, columns, 4096, gpu, x.dtype)
    expected = x.new_ones(len(x), epilogue.columns(columns))
    if gpu_of(gpu).chains_launches:
        matmul(x, values.to(x.dtype), expected, None, epilogue)
    else:
        int4_matmul(x, weight, expected, None, epilogue)
    for rows in (1, 32, 64, 100, 256, 2048):
        out = torch.ones_like(expected[-rows:])
        int4_matmul(x[-rows:], weight, out, None, epilogue)
        assert torch.equal(out, expected[-rows:]), rows
