"""The sigmoid gates against their references."""

import torch

from tests.kernels.test_layers import assert_close
from tokenbus.kernels.gates import gate_heads, gate_rows


def test_each_head_is_scaled_by_its_own_gate(device, dtype):
    heads, projected = (torch.randn(3, width * 192, device=device, dtype=dtype) for width in (6, 16))
    exact = heads.double()
    gate_heads.kernel(heads, projected, 192)
    gate_heads.reference(exact, projected.double(), 192)
    assert_close(heads, exact)


def test_each_row_is_scaled_by_its_own_gate(device, dtype):
    values, x, weight = (
        torch.randn(size, device=device, dtype=dtype) for size in [(3, 72), (3, 40), (1, 40)]
    )
    exact = values.double()
    gate_rows.kernel(values, x, weight)
    gate_rows.reference(exact, x.double(), weight.double())
    assert_close(values, exact)
