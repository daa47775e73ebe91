"""Kernels run on the GPU where there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from tokenbus.kernels.backend import gpu_of

pytest.importorskip("triton")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def half(device):
    """The interpreter has no bfloat16, so float16 stands in for it."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16


@pytest.fixture(params=["float32", "half"])
def dtype(request, half):
    return torch.float32 if request.param == "float32" else half


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("only a GPU promises equal bits")
    return device


@pytest.fixture
def fp8_device(device):
    if device.type == "cuda" and not gpu_of(device).runs_gluon:
        pytest.skip("this GPU widens FP8 weights")
    return device


@pytest.fixture
def hopper(device):
    if not gpu_of(device).runs_gluon:
        pytest.skip("Gluon has no interpreter, and these kernels need Hopper")
    return device
