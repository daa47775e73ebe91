import os
import shutil

import pytest

from tests.rig import MODEL, THINKING_FLAGS, Server, any_broker, own_bus

# Both are read when their libraries are imported, which is after this.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def broker():
    """The URL of a broker that all tests share. A model name of its own gives a test its own streams."""
    with any_broker() as url:
        yield url


@pytest.fixture(scope="session")
def server():
    """SmolLM2-135M with thinking markers, shared by all tests. Leave it idle and whole."""
    with Server("--model", MODEL, "--dtype", "float32", *THINKING_FLAGS) as running:
        yield running


@pytest.fixture
def anyio_backend():
    """Runs the tests that are marked `pytest.mark.anyio` on the loop that the stages use."""
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def bus(broker, anyio_backend):
    async with own_bus(broker) as connection:
        yield connection
