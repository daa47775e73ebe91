"""Kernels run on the GPU where there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(params=["float32", "half"])
def dtype(request, device):
    """The interpreter has no bfloat16, so float16 stands in for it."""
    half = torch.bfloat16 if device.type == "cuda" else torch.float16
    return torch.float32 if request.param == "float32" else half


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("only a GPU promises equal bits")
    return device
