"""The sigmoid gates against their references."""

import pytest
import torch

from tests.kernels.test_layers import assert_close
from tokenbus.kernels.gates import add_gated, cap_logits, gate_heads, geglu


def test_each_head_is_scaled_by_its_own_gate(device, dtype):
    heads, projected = (torch.randn(3, width * 192, device=device, dtype=dtype) for width in (6, 16))
    exact = heads.double()
    gate_heads.kernel(heads, projected, 192)
    gate_heads.reference(exact, projected.double(), 192)
    assert_close(heads, exact)


def test_each_row_is_added_by_its_own_gate(device, dtype):
    residual, *others = (torch.randn(rows, 40, device=device, dtype=dtype) for rows in (3, 3, 3, 1))
    exact = residual.double()
    add_gated.kernel(residual, *others)
    add_gated.reference(exact, *(one.double() for one in others))
    assert_close(residual, exact)


@pytest.mark.filterwarnings("ignore:overflow")
def test_logits_are_capped_by_a_tanh(device):
    logits = torch.randn(3, 5000, device=device) * torch.tensor([[0.01], [30], [1e5]], device=device)
    exact = (logits.double() / 30).tanh() * 30
    cap_logits.kernel(logits, 30.0)
    assert_close(logits, exact)


def test_a_gelu_gate_matches_its_reference(device, dtype):
    gates, values = (3 * torch.randn(5, width, device=device, dtype=dtype) for width in (24, 72))
    exact = gates.double()
    geglu.kernel(gates, values[:, 24:48])
    geglu.reference(exact, values[:, 24:48].double())
    assert_close(gates, exact)
