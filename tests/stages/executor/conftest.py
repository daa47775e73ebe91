"""Fixtures that several of the executor's test files share."""

import pytest
import torch

from tests.stages.executor.harness import DEVICE
from tokenbus.stages.executor.layers import quantization


@pytest.fixture(params=["widened at load", "kept"])
def either_form(request, monkeypatch):
    """The first is the CPU's. The second is the GPU's, and works on a CPU too."""
    if DEVICE == "cuda" and request.param != "kept":
        pytest.skip("a GPU keeps quantized weights")
    monkeypatch.setattr(quantization, "keeps_quantized", lambda _: request.param == "kept")
    return request.param


@pytest.fixture
def rounded_activations(monkeypatch):
    """FP8 by FP8 in every dtype, and on the CPU through the references."""
    if DEVICE == "cuda" and not quantization.rounds_activations(torch.device(DEVICE), torch.bfloat16):
        pytest.skip("this GPU widens FP8 weights")
    monkeypatch.setattr(quantization, "rounds_activations", lambda *_: True)
    monkeypatch.setattr(quantization, "keeps_quantized", lambda _: True)
